"""A thread that repeats one step on a session of its own."""

import threading
from collections.abc import Callable

from relay.store.session import Session
from relay.telemetry import logs


class Chore:
    """`step` returns the seconds until it should run again. A poke brings that forward, to no less than `least_gap`."""

    def __init__(
        self, name: str, step: Callable[[], float], session: Session, least_gap: float, on_error: Callable[[], None]
    ) -> None:
        self._step = step
        self._session = session
        self._least_gap = least_gap
        self._on_error = on_error
        self._poked = threading.Event()
        self._stopping = threading.Event()
        self._error: Exception | None = None
        self._thread = threading.Thread(target=logs.inheriting(self._run), name=name, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def poke(self) -> None:
        self._poked.set()

    def stop(self) -> None:
        self._stopping.set()
        self._poked.set()

    def check(self) -> None:
        """Raises what ended the thread, if anything did."""
        if self._error:
            raise self._error

    def _run(self) -> None:
        try:
            while not self._stopping.is_set():
                self._poked.clear()
                pause = self._step()
                if not self._stopping.wait(min(pause, self._least_gap)):
                    self._poked.wait(pause - self._least_gap)
        except Exception as error:
            self._error = error
            self._on_error()
        finally:
            self._session.close()
