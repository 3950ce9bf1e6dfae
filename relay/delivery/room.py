"""Divides a process's memory among its databases, by the size of their pages. No I/O.

Nobody waits for room, so a database that is stuck with its rows in hand holds up no other.
"""

_PAGES_TO_SHARE = 4
_FLOODED_FOR = 3  # seconds; one that has gone silent keeps no share
_SMALLEST_PAGE = 1 / 50
_CROWDED_ABOVE = 50  # databases


class Room:
    def __init__(self) -> None:
        self._flooded_at: dict[object, float] = {}
        self.databases = 0

    @property
    def is_crowded(self) -> bool:
        return self.databases > _CROWDED_ABOVE

    def note(self, reader: object, is_flooded: bool, now: float) -> None:
        if is_flooded:
            self._flooded_at[reader] = now
        else:
            self._flooded_at.pop(reader, None)

    def page_size(self, reader: object, now: float) -> float:
        """As a part of a full page. Each starts small, or all that are flooded at once would take a full one."""
        flooded = [each for each, at in list(self._flooded_at.items()) if at > now - _FLOODED_FOR]
        return min(1, max(_SMALLEST_PAGE, _PAGES_TO_SHARE / len(flooded))) if reader in flooded else _SMALLEST_PAGE
