"""Builds the configuration from a file and the environment, and words its mistakes."""

import os
from collections.abc import Callable, Iterator, Mapping
from difflib import get_close_matches
from pathlib import Path

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from relay.config.document import Document, Place
from relay.config.model import (
    Config,
    Database,
    DatabaseConfig,
    Retry,
    Route,
    Section,
    names_the_database,
    topic_problem,
)

_SECTIONS: dict[tuple[str, ...], type[Section]] = {
    (): Config,
    ("database",): Database,
    ("databases",): Database,
    ("routes",): Route,
    ("routes", "retry"): Retry,
}
_VARIABLES = {
    "database": "RELAY_DATABASE_URL",
    "url": "RELAY_DATABASE_URL",
    "kafka": "RELAY_KAFKA_BOOTSTRAP_SERVERS",
    "routes": "RELAY_QUEUES",
}
_MISSING = object()
_EXPECTED = {
    "string_type": 'expected text. A value in braces needs quotes, such as "{queue}"',
    "model_type": "expected keys and values, indented under it",
    "dict_type": "expected keys and values, indented under it",
    "list_type": "expected a list, each item starting with a dash",
    "string_too_short": "must not be empty",
    "too_short": "must not be empty",
}


def load[C: DatabaseConfig](
    kind: type[C],
    path: Path | None,
    environment: Mapping[str, str] = os.environ,
    kafka_problem: Callable[[Mapping[str, str]], tuple[str, str] | None] = lambda _: None,
) -> C:
    """The RELAY_ variables fill in what the file leaves out. `kafka_problem` finds a bad property and says why."""
    document = Document(path, environment)
    data = dict(document.data)
    fillable = {"database": "url", "kafka": "bootstrap.servers"}
    if "databases" in data:
        if "database" in data:
            raise document.error(("databases",), "it takes the place of database: keep one of the two")
        del fillable["database"]
    for section, key in fillable.items():
        given = data.get(section, {})
        if (value := environment.get(_VARIABLES[section], "").strip()) and isinstance(given, dict):
            data[section] = {key: value} | given
    if queues := environment.get("RELAY_QUEUES", "").replace(",", " ").split():
        data.setdefault("routes", [{"queue": queue} for queue in queues])
    if http := environment.get("RELAY_HTTP"):
        data.setdefault("http", http)
    if "database" not in data and "databases" not in data:
        data["database"] = _MISSING
    try:
        config = kind.model_validate(data)
    except ValidationError as error:
        # A misspelt key also leaves a required one missing; the misspelling is the cause.
        first = min(error.errors(), key=lambda detail: detail["type"] != "extra_forbidden")
        raise document.error(tuple(part for part in first["loc"] if part != "[key]"), _explain(first)) from None
    for mistake in (*_twins(config), *_unfillable(config)):
        raise document.error(*mistake)
    if problem := kafka_problem(config.kafka):
        raise document.error(("kafka", problem[0]), problem[1])
    return config


def _twins(config: DatabaseConfig) -> Iterator[tuple[Place, str]]:
    """Two names for one database would split its keys between them."""
    names: dict[tuple[str, ...], str] = {}
    for name, database in config.databases.items():
        if (first := names.setdefault(database.target, name)) != name:
            yield ("databases", name, "url"), f"this is the same database as {first}: give each database one name"


def _unfillable(config: DatabaseConfig) -> Iterator[tuple[Place, str]]:
    for index, route in enumerate(config.routes):
        texts: dict[Place, str] = {("topic",): route.topic}
        texts |= {("headers", name): text for name, text in route.headers.items()}
        for place, text in texts.items():
            if not config.databases and names_the_database(text):
                yield ("routes", index, *place), "{database} is a name under databases, and this file has none"
        for name in config.databases:
            if problem := topic_problem(route.in_database(name).topic_for("queue")):
                yield ("routes", index, "topic"), f"for the database {name}, {problem}"


def _explain(detail: ErrorDetails) -> str:
    *parents, key = detail["loc"]
    is_among_databases = detail["loc"][0] == "databases"
    if detail["type"] == "extra_forbidden":
        section = ("databases",) if is_among_databases else tuple(part for part in parents if isinstance(part, str))
        valid = [field.alias or name for name, field in _SECTIONS[section].model_fields.items()]
        nearest = get_close_matches(str(key).lower(), valid, n=1, cutoff=0.5)
        return f"unknown key. {f'Did you mean {nearest[0]!r}? ' if nearest else ''}Valid keys: {', '.join(valid)}"
    if detail["type"] == "enum":
        return f"{detail['input']!r} is not known: write {detail['ctx']['expected']}"
    if is_among_databases and detail["type"] in ("dict_type", "model_type"):
        return 'expected a name for each database, with its url under it, such as eu: {url: "${EU_URL}"}'
    if detail["type"] == "missing" or detail["input"] is _MISSING:
        variable = None if is_among_databases else _VARIABLES.get(str(key))
        return f"required: set it in a file given with -c, or set {variable}" if variable else "required"
    return _EXPECTED.get(detail["type"], detail["msg"].removeprefix("Value error, "))
