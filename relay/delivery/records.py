"""Turns outbox rows into Kafka records by their route."""

import json
from base64 import b64decode
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from operator import itemgetter
from string import Formatter
from typing import Any

from relay.config.model import Route
from relay.kafka.publisher import Header, Record
from relay.store.reading import CREATED, HEADERS, ID, KEY, SEQ, VALUE, VERSION, Row

_RECORD_OVERHEAD = 80  # Kafka's framing of a record and of the id header, and the id itself
_HEADER_OVERHEAD = 8
_WIDEST: Row = (2**63, None, None, b"0" * 36, None, 0, 1e9, None, 0, None)
_FIELDS: dict[str, Callable[[list[Row]], list[str]]] = {
    "id": lambda rows: [row[ID].decode() for row in rows],
    "seq": lambda rows: [str(row[VERSION] or row[SEQ]) for row in rows],
    "created_at": lambda rows: [
        datetime.fromtimestamp(row[CREATED], UTC).isoformat(timespec="microseconds") for row in rows
    ],
}
_decode = json.JSONDecoder(object_pairs_hook=list, parse_int=str, parse_float=str).decode


class Records:
    def __init__(self, route: Route, queue: str) -> None:
        self._queue = queue
        self.id_header = route.id_header
        self._templates = {name: template for name, template in route.headers.items() if name != route.id_header}
        self.has_route_headers = bool(self._templates)
        self._fields = {
            name: [field for _, field, _, _ in Formatter().parse(template) if field in _FIELDS]
            for name, template in route.headers.items()
        }
        widest = self.route_headers([_WIDEST])[0]
        self.overhead = _RECORD_OVERHEAD + len(route.id_header.encode())
        self.overhead += sum(len(f"{name}{value!s}".encode()) + _HEADER_OVERHEAD for name, value in widest)

    def build(self, rows: list[Row]) -> Iterator[Record]:
        """Headers are the route's, then the message's, then the id. Each record is made just before it is used.

        Consumers drop duplicates by the id's header, so any other of that name is left out.
        """
        name, own = self.id_header, parse_headers(rows, without=self.id_header)
        if self._templates:
            return (
                (row[KEY], row[VALUE], [*first, *own[row[HEADERS]], (name, row[ID])])
                for row, first in zip(rows, self.route_headers(rows), strict=True)
            )
        return ((row[KEY], row[VALUE], [*own[row[HEADERS]], (name, row[ID])]) for row in rows)

    def route_headers(self, rows: list[Row]) -> list[tuple[Header, ...]]:
        columns: list[list[Header]] = []
        for name, template in self._templates.items():
            if fields := self._fields[name]:
                pattern = template.replace("%", "%%").format(
                    queue=self._queue.replace("%", "%%"), **dict.fromkeys(fields, "%s")
                )
                values = zip(*(_FIELDS[field](rows) for field in fields), strict=True)
                columns.append([(name, pattern % value) for value in values])
            else:
                columns.append([(name, template.format(queue=self._queue))] * len(rows))
        return list(zip(*columns, strict=True)) or [()] * len(rows)


def parse_headers(rows: list[Row], without: str | None = None) -> dict[bytes | None, list[Header]]:
    """By their text, each distinct one once. Numbers and booleans become their JSON text, and null a null header."""
    distinct = [text for text in set(map(itemgetter(HEADERS), rows)) if text is not None]
    joined = b",".join(distinct).decode()
    parsed: list[list[Any]] = _decode(f"[{joined}]")
    if ": true" in joined or ": false" in joined or ': {"base64": ' in joined:
        parsed = [[(name, _header_value(value)) for name, value in pairs] for pairs in parsed]
    if without is not None and f"{json.dumps(without, ensure_ascii=False)}: " in joined:
        parsed = [[(name, value) for name, value in pairs if name != without] for pairs in parsed]
    return {None: [], **dict(zip(distinct, parsed, strict=True))}


def _header_value(parsed: str | bool | list[tuple[str, str]] | None) -> str | bytes | None:
    if isinstance(parsed, list):
        return b64decode(dict(parsed)["base64"])
    return json.dumps(parsed) if isinstance(parsed, bool) else parsed
