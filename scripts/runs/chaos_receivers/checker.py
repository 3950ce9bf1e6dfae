"""Compares what was sent with the handlers' effects and the dead messages."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

GUILTY = ("crashes", "hangs", "raises")


def check(sent: Mapping[int, str], effects: Sequence[tuple[int, str]], dead: Collection[int]) -> dict[str, list[int]]:
    """`sent` has each number's behaviour, and `effects` the numbers and keys in the order written."""
    guilty = {number for number, behaviour in sent.items() if behaviour in GUILTY}
    counts = Counter(number for number, _ in effects)
    latest: dict[str, int] = {}
    out_of_order = []
    for number, key in effects:
        if number < latest.get(key, number):
            out_of_order.append(number)
        latest[key] = max(number, latest.get(key, number))
    return {
        "lost": sorted(sent.keys() - guilty - counts.keys() - set(dead)),
        "repeated": [number for number, count in counts.items() if count > 1],
        "phantom": [number for number in counts if number in guilty or number not in sent],
        "out_of_order": out_of_order,
        "innocent_dead": sorted(set(dead) - guilty),
        "guilty_not_dead": sorted(guilty - set(dead)),
    }
