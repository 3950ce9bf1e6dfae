"""Divides a process's memory among its databases, by the size of their pages. No I/O.

Nobody waits for room, so a database that is stuck with its rows in hand holds up no other.
"""

_PAGES_TO_SHARE = 2
_SMALLEST_PAGE = 1 / 50
_CROWDED_ABOVE = 50  # databases


class Room:
    def __init__(self) -> None:
        self._flooded: set[object] = set()
        self.databases = 0

    @property
    def is_crowded(self) -> bool:
        return self.databases > _CROWDED_ABOVE

    def note(self, reader: object, is_flooded: bool) -> None:
        if is_flooded:
            self._flooded.add(reader)
        else:
            self._flooded.discard(reader)

    def page_size(self, reader: object) -> float:
        """As a part of a full page. Each starts small, or all that are flooded at once would take a full one."""
        if reader not in self._flooded:
            return _SMALLEST_PAGE
        return min(1, max(_SMALLEST_PAGE, _PAGES_TO_SHARE / len(self._flooded)))
