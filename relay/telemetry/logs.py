"""Logs as events with stable names and fields, in text or JSON."""

import json
import logging
import re
import time
import traceback
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from datetime import UTC, datetime
from functools import partial

logger = logging.getLogger("relay")

_REPEAT_SECONDS = 30
_MOST_FRAMES = 8
_repeats: dict[tuple[str, str, object], tuple[float, int]] = {}

database = ContextVar("database", default="")  # the name of the one that this thread works for, if it has a name


def inheriting[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """For another thread to call, whose events then name the same database as this one's."""
    return partial(copy_context().run, function)


def printable(text: str) -> str:
    """Escapes whatever could start a new line or drive a terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def event(name: str, level: int = logging.INFO, /, **fields: object) -> None:
    if logger.isEnabledFor(level):
        if database.get():
            fields = {"database": database.get(), **fields}
        words = (f"{key}={_quoted(value)}" for key, value in fields.items())
        logger.log(level, "%s", " ".join([name, *words]), extra={"event": name, "fields": fields})


def trouble(name: str, about: object = None, level: int = logging.WARNING, /, **fields: object) -> None:
    """A warning that may recur for hours: for each subject it is written twice a minute, with a count."""
    now, subject = time.monotonic(), (database.get(), name, about)
    last, skipped = _repeats.get(subject, (-_REPEAT_SECONDS, 0))
    if now - last < _REPEAT_SECONDS:
        _repeats[subject] = (last, skipped + 1)
    else:
        _repeats[subject] = (now, 0)
        event(name, level, **fields, **({"repeats": skipped} if skipped else {}))


def _quoted(value: object) -> str:
    text = str(value)
    return text if re.fullmatch(r"[\w.,:*/-]+", text) else printable(json.dumps(text, ensure_ascii=False))


def _origin(record: logging.LogRecord) -> str:
    """Of an exception that a library has logged: its type and where it came from. Its text may quote a payload."""
    kind, _, trace = record.exc_info or (None, None, None)
    frames = [f"{frame.filename}:{frame.lineno}" for frame in traceback.extract_tb(trace)[-_MOST_FRAMES:]]
    return f" {kind.__qualname__} at {' < '.join(reversed(frames))}" if kind else ""


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        message = record.getMessage() + _origin(record)
        if not self._as_json:
            return f"{moment} {record.levelname:<7} {printable(message)}"
        head = {"time": moment, "level": record.levelname.lower(), "event": getattr(record, "event", record.name)}
        return json.dumps(head | getattr(record, "fields", {"message": message}), default=str)


def configure(as_json: bool) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(as_json))
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logger.setLevel(logging.INFO)
