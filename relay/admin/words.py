"""Counts and times, as people say them."""

from datetime import datetime


def moment(time: datetime) -> str:
    return time.astimezone().isoformat(" ", "seconds")


def span(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f}{unit}"
    return f"{seconds:.1f}s"


def count(number: int, noun: str = "message") -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def size(byte_count: float | None) -> str:
    if byte_count is None:
        return "-"
    for unit, factor in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if byte_count >= factor:
            return f"{byte_count / factor:,.1f}".removesuffix(".0") + f" {unit}"
    return count(int(byte_count), "byte")
