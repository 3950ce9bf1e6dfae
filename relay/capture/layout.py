"""Finds a capture's columns in a row of the log. No I/O.

A capture knows its columns by their numbers, since a name can pass from one column to another. The log lists a table's
columns in the order of their numbers, but gives only their names. So a column's place is certain unless one before it
has been dropped. Then it depends on whether that was before the row was written, which the names usually tell.
"""

from collections.abc import Mapping, Sequence

Layout = Mapping[int, str]  # a table's columns at one time: each one's name by its number


def find_places(wanted: Sequence[int], names: Sequence[str], before: Layout, now: Layout) -> dict[int, int]:
    """The place among `names` of each wanted column for which it is certain. The row is from between the layouts."""
    numbers = sorted(number for number in before.keys() | now.keys() if number <= max(wanted))
    lasting = before.keys() & now.keys()
    if lasting.issuperset(numbers):
        return {number: numbers.index(number) for number in wanted if number in numbers[: len(names)]}

    def steps(number: int, place: int) -> set[int]:
        """Where the next column can be, if this one would be at that place."""
        if number not in lasting:
            return {place, place + 1} if place < len(names) else {place}
        return {place + 1} if place < len(names) and names[place] in (before[number], now[number]) else set()

    reachable = [{0}]
    for number in numbers:
        reachable.append({after for place in reachable[-1] for after in steps(number, place)})
    places, viable = {}, reachable.pop()
    for number in reversed(numbers):
        moves = {(place, after) for place in reachable.pop() for after in steps(number, place) & viable}
        viable = {place for place, _ in moves}
        if len(moves) == 1 and number in wanted:
            [(place, after)] = moves
            # A dropped column may have had any name by then, but under another it is not worth the risk.
            if after > place and (number in lasting or names[place] == before.get(number)):
                places[number] = place
    return places
