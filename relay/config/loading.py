"""Builds the configuration from a file and the environment, and words its mistakes."""

import os
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from relay.config.document import Document
from relay.config.model import Config, Database, DatabaseConfig, Retry, Route, Section

C = TypeVar("C", bound=DatabaseConfig)

_SECTIONS: dict[tuple[str, ...], type[Section]] = {
    (): Config,
    ("database",): Database,
    ("routes",): Route,
    ("routes", "retry"): Retry,
}
_VARIABLES = {
    "database": "RELAY_DATABASE_URL",
    "url": "RELAY_DATABASE_URL",
    "kafka": "RELAY_KAFKA_BOOTSTRAP_SERVERS",
    "routes": "RELAY_QUEUES",
}
_EXPECTED = {
    "string_type": 'expected text. A value in braces needs quotes, such as "{queue}"',
    "model_type": "expected keys and values, indented under it",
    "dict_type": "expected keys and values, indented under it",
    "list_type": "expected a list, each item starting with a dash",
    "string_too_short": "must not be empty",
    "too_short": "must not be empty",
}


def load(
    kind: type[C],
    path: Path | None,
    environment: Mapping[str, str] = os.environ,
    kafka_problem: Callable[[Mapping[str, str]], tuple[str, str] | None] = lambda _: None,
) -> C:
    """The RELAY_ variables fill in what the file leaves out. `kafka_problem` finds a bad property and says why."""
    document = Document(path, environment)
    data = dict(document.data)
    for section, key in (("database", "url"), ("kafka", "bootstrap.servers")):
        given = data.get(section, {})
        if (value := environment.get(_VARIABLES[section], "").strip()) and isinstance(given, dict):
            data[section] = {key: value} | given
    if queues := environment.get("RELAY_QUEUES", "").replace(",", " ").split():
        data.setdefault("routes", [{"queue": queue} for queue in queues])
    if http := environment.get("RELAY_HTTP"):
        data.setdefault("http", http)
    try:
        config = kind.model_validate(data)
    except ValidationError as error:
        # A misspelt key also leaves a required one missing; the misspelling is the cause.
        first = min(error.errors(), key=lambda detail: detail["type"] != "extra_forbidden")
        raise document.error(first["loc"], _explain(first)) from None
    if problem := kafka_problem(config.kafka):
        raise document.error(("kafka", problem[0]), problem[1])
    return config


def _explain(detail: ErrorDetails) -> str:
    *parents, key = detail["loc"]
    if detail["type"] == "extra_forbidden":
        valid = list(_SECTIONS[tuple(part for part in parents if isinstance(part, str))].model_fields)
        nearest = get_close_matches(str(key).lower(), valid, n=1, cutoff=0.5)
        return f"unknown key. {f'Did you mean {nearest[0]!r}? ' if nearest else ''}Valid keys: {', '.join(valid)}"
    if detail["type"] == "enum":
        return f"{detail['input']!r} is not known: write {detail['ctx']['expected']}"
    if detail["type"] == "missing":
        variable = _VARIABLES.get(str(key))
        return f"required: set it in a file given with -c, or set {variable}" if variable else "required"
    return _EXPECTED.get(detail["type"], detail["msg"].removeprefix("Value error, "))
