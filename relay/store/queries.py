"""The named queries in relay/sql/queries. A line `-- name: x` starts each, and `{x}` includes one."""

import json
import re
from collections.abc import Iterable
from functools import cache
from importlib.resources import files
from typing import Any, Protocol

PLACEHOLDER = re.compile(r"%\((\w+)\)s")


class Caller(Protocol):
    """Runs a named query, for the typed functions of this package."""

    def call(self, name: str, /, **parameters: object) -> Any: ...


@cache
def _all() -> dict[str, str]:
    text = "\n".join(file.read_text("utf-8") for file in files("relay").joinpath("sql/queries").iterdir())
    _, *parts = re.split(r"^-- name: (\w+)\n", text, flags=re.MULTILINE)
    bodies = (re.sub(r"^--.*\n", "", body, flags=re.MULTILINE).strip() for body in parts[1::2])
    named = dict(zip(parts[::2], bodies, strict=True))
    return {name: re.sub(r"^\{(\w+)\}", lambda included: named[included[1]], body) for name, body in named.items()}


def query(name: str) -> str:
    return _all()[name]


@cache
def numbered(sql: str) -> tuple[str, list[str]]:
    """The statement with $1, $2 and so on, and the name that each stands for."""
    names = list(dict.fromkeys(PLACEHOLDER.findall(sql)))
    return PLACEHOLDER.sub(lambda match: f"${names.index(match[1]) + 1}", sql), names


def as_json(value: object) -> str:
    """With no \\u escapes, which a database in SQL_ASCII refuses."""
    return json.dumps(value, ensure_ascii=False)


def array(numbers: Iterable[float]) -> str:
    """An array literal. psycopg takes ten times as long to dump a list, looking for its widest integer."""
    return f"{{{str(list(numbers))[1:-1]}}}"
