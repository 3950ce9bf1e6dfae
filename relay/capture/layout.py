"""Finds a capture's columns in a row of the log. No I/O.

A capture knows its columns by their numbers, since a name can pass from one column to another. The log lists a table's
columns in the order of their numbers, but gives only their names. So a column's place is certain unless one before it
has been dropped. Then it depends on whether that was before the row was written, which the names usually tell.
"""

from collections.abc import Callable, Mapping, Sequence, Set

Layout = Mapping[int, str]  # a table's columns at one time: each one's name by its number


def find_places(wanted: Sequence[int], names: Sequence[str], before: Layout, now: Layout) -> dict[int, int]:
    """The place among `names` of each wanted column for which it is certain. The row is from between the layouts."""
    if not now and list(names) == [before[number] for number in sorted(before)]:  # the table has been dropped since
        now = before
    numbers, lasting = sorted(before.keys() | now.keys()), before.keys() & now.keys()
    if all(number in lasting for number in numbers if number <= max(wanted)):
        return {number: numbers.index(number) for number in wanted if number in numbers[: len(names)]}

    def has_its_name(number: int, place: int) -> bool:
        return names[place] in (before.get(number), now.get(number))

    # A dropped column may have had any name. That makes a reading doubtful, and is never enough to go by.
    numbers = [number for number in numbers if number <= max(before)]
    by_names = _read(numbers, len(names), lasting, has_its_name)
    possible = _read(
        numbers, len(names), lasting, lambda number, place: number not in lasting or has_its_name(number, place)
    )
    certain = {number: places for number, places in by_names.items() if len(possible[number]) == 1 and number in wanted}
    return {number: place for number, places in certain.items() for place in places if place is not None}


def _read(
    numbers: Sequence[int], width: int, lasting: Set[int], fits: Callable[[int, int], bool]
) -> dict[int, set[int | None]]:
    """Each column's places over all the ways of laying the columns onto a row, with None where it is not in the row."""

    def steps(number: int, place: int) -> set[int]:
        """Where the next column can be, if this one would be at that place."""
        present = {place + 1} if place < width and fits(number, place) else set()
        return present if number in lasting else present | {place}

    reachable = [{0}]
    for number in numbers:
        reachable.append({after for place in reachable[-1] for after in steps(number, place)})
    places: dict[int, set[int | None]] = {}
    viable = reachable.pop()
    for number in reversed(numbers):
        moves = {(place, after) for place in reachable.pop() for after in steps(number, place) & viable}
        viable = {place for place, _ in moves}
        places[number] = {place if after > place else None for place, after in moves}
    return places
