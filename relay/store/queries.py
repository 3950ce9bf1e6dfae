"""The named queries in relay/sql/queries. A line `-- name: x` starts each."""

import re
from collections.abc import Iterable
from functools import cache
from importlib.resources import files
from typing import Any, Protocol

PLACEHOLDER = re.compile(r"%\((\w+)\)s")


class Caller(Protocol):
    """Runs a named query. Only the typed functions of this package call it."""

    def call(self, name: str, /, **parameters: object) -> Any: ...


@cache
def _all() -> dict[str, str]:
    text = "\n".join(file.read_text("utf-8") for file in files("relay").joinpath("sql/queries").iterdir())
    _, *parts = re.split(r"^-- name: (\w+)\n", text, flags=re.MULTILINE)
    bodies = (re.sub(r"^--.*\n", "", body, flags=re.MULTILINE).strip() for body in parts[1::2])
    return dict(zip(parts[::2], bodies, strict=True))


def query(name: str) -> str:
    return _all()[name]


@cache
def numbered(sql: str) -> tuple[str, list[str]]:
    """The statement with $1, $2 and so on, and the name that each stands for."""
    names = list(dict.fromkeys(PLACEHOLDER.findall(sql)))
    return PLACEHOLDER.sub(lambda match: f"${names.index(match[1]) + 1}", sql), names


def array(numbers: Iterable[float]) -> str:
    """An array literal. psycopg takes ten times as long to dump a list, looking for its widest integer."""
    return f"{{{str(list(numbers))[1:-1]}}}"
