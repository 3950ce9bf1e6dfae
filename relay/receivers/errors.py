"""Puts a handler's exception into words: few for a log, all of them for the message."""

import sysconfig
import traceback
from pathlib import Path

from relay.errors import RelayError
from relay.store.errors import sqlstate

_LIBRARIES = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), f"{Path(__file__).parents[1]}/")
_LONGEST_ERROR, _LONGEST_TRACEBACK = 1000, 16_000


def loggable(error: BaseException) -> str:
    """A handler's or a driver's own text may quote a payload, so a log gets the type and the place."""
    if isinstance(error, RelayError):
        return str(error)
    frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    own = [frame for frame in frames if not frame[0].startswith(_LIBRARIES)] or frames
    place = " at {}:{}".format(*own[-1]) if own else ""
    return f"{type(error).__name__}{f' (SQLSTATE {code})' if (code := sqlstate(error)) else ''}{place}"


def error_text(error: BaseException) -> str:
    said = traceback.TracebackException(type(error), error, None, compact=True)  # which survives a broken __str__
    return _storable(f"{type(error).__name__}: {said}"[:_LONGEST_ERROR])


def traceback_text(error: BaseException) -> str | None:
    if error.__traceback__ is None and not hasattr(error, "__notes__"):
        return None
    parts = (part[: _LONGEST_TRACEBACK // 2].rstrip("\n") for part in traceback.format_exception(error))
    return _storable("\n".join(parts)[-_LONGEST_TRACEBACK:])


def _storable(text: str) -> str:
    return text.encode(errors="replace").decode().replace("\0", "")
