"""The one place that says which errors of the database pass by themselves, whichever library raised them."""

from collections.abc import Iterator

import psycopg

from relay.errors import SchemaError, SecretError
from relay.trouble import Kind, Trouble

# All that is transient, by SQLSTATE or by its two-letter class. Any other error needs someone to act.
_TRANSIENT = {
    "08": Kind.database_unreachable,  # the connection failed
    "28": Kind.database_unreachable,  # signing in failed, as it does while a password is rotated
    "25006": Kind.database_unreachable,  # a former primary, now read-only
    "57P01": Kind.database_unreachable,  # the server is stopping, or ended this session
    "57P02": Kind.database_unreachable,  # the server crashed
    "57P03": Kind.database_unreachable,  # the server is starting
    "57P05": Kind.database_unreachable,  # idle_session_timeout
    "40001": Kind.database_busy,  # a serialization failure
    "40P01": Kind.database_busy,  # a deadlock
    "53": Kind.database_busy,  # out of connections, memory or disk
    "55P03": Kind.database_busy,  # lock_timeout
    "57014": Kind.database_busy,  # statement_timeout, or cancelled
}
# An error with no SQLSTATE never came from the server. In every supported library, these say that it was not reached.
_CONNECTION_ERRORS = {"OperationalError", "InterfaceError", "OSError", "TimeoutError", SecretError.__name__}
_SUMMARIES = {
    Kind.database_unreachable: "PostgreSQL cannot be reached",
    Kind.database_busy: "PostgreSQL is not getting to the relay's query",
    Kind.database_error: "PostgreSQL refused the relay's query",
}


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()  # a chain can be a circle
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__


def sqlstate(error: BaseException) -> str | None:
    """The PostgreSQL error code, through whatever a framework has wrapped around it."""
    codes = (getattr(cause, "sqlstate", None) or getattr(cause, "pgcode", None) for cause in _causes(error))
    return next(filter(None, codes), None)


def classify(error: BaseException) -> Kind:
    if isinstance(error, SchemaError):
        return Kind.schema
    if code := sqlstate(error):
        return _TRANSIENT.get(code) or _TRANSIENT.get(code[:2], Kind.database_error)
    classes = {base.__name__ for cause in _causes(error) for base in type(cause).__mro__}
    return Kind.database_unreachable if classes & _CONNECTION_ERRORS else Kind.database_error


def is_transient(error: BaseException) -> bool:
    return classify(error) in (Kind.database_unreachable, Kind.database_busy)


def describe(error: BaseException) -> str:
    """The driver's own error on one line, without PostgreSQL's detail and context, which can quote a row."""
    *_, root = _causes(error)
    if isinstance(root, psycopg.Error) and root.diag.message_primary:
        return ". ".join(filter(None, (root.diag.message_primary.removeprefix("relay: "), root.diag.message_hint)))
    text = str(root).partition("\n")[0] if sqlstate(root) else str(root)
    return " ".join(text.removeprefix("relay: ").split())


def as_trouble(error: BaseException) -> Trouble:
    kind, text = classify(error), describe(error)
    if kind is Kind.database_error and (code := sqlstate(error)):
        text += f" (SQLSTATE {code})"
    return Trouble(kind, f"{_SUMMARIES[kind]}: {text}" if kind in _SUMMARIES else text)
