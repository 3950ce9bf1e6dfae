"""How long a transaction may stay open. No I/O."""

import time

# If a relay dies and none takes over, consumers wait for its open transaction this long, and for the broker's next
# look at it. So it is doubled only where Kafka is too slow for that, and only for a while.
SHORTEST, LONGEST = 5, 160
_DOUBLED_FOR = 60


class Timeout:
    def __init__(self) -> None:
        self.seconds: float = SHORTEST
        self._slow_at = 0.0

    def lengthen(self) -> bool:
        """False if it is as long as it gets."""
        self._slow_at = time.monotonic()
        if self.seconds >= LONGEST:
            return False
        self.seconds *= 2
        return True

    def note(self, took: float) -> None:
        if took > SHORTEST / 2:
            self._slow_at = time.monotonic()

    def shorten_if_calm(self) -> None:
        if time.monotonic() > self._slow_at + _DOUBLED_FOR:
            self.seconds = SHORTEST
