"""What a configuration may say, and its defaults."""

import re
from datetime import timedelta
from enum import StrEnum
from functools import cache
from pathlib import Path
from string import Formatter
from typing import Annotated, Self

import psycopg
from psycopg.conninfo import conninfo_to_dict
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from relay.errors import ConfigError

UNNAMED = ""  # in place of a name, for the one `database`

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_DECIDES_THE_TARGET = ("service", "host", "hostaddr", "port", "dbname", "user", "options")
_PART = re.compile(r"(\d+(?:\.\d+)?)\s*(ms|s|m|h|d)\s*")


def duration(text: object) -> timedelta:
    """Reads "250ms", "10s", "1h30m" or "7d"."""
    if isinstance(text, timedelta):
        return text
    if text != "0" and not (isinstance(text, str) and text and not _PART.sub("", text.lower()).strip()):
        raise ValueError(f"{text!r} is not a duration: give a number and a unit, such as 250ms, 10s, 5m, 24h or 7d")
    seconds = sum(float(number) * _SECONDS[unit] for number, unit in _PART.findall(str(text).lower()))
    if seconds > 36500 * _SECONDS["d"]:
        raise ValueError(f"{text!r} is over the limit of 36500d")
    return timedelta(seconds=seconds)


def template(*allowed: str) -> AfterValidator:
    """A check that a text uses only these {placeholders}."""

    def check(text: str) -> str:
        advice = f"use {', '.join('{' + name + '}' for name in allowed)}, and write a literal brace twice"
        try:
            parts = list(Formatter().parse(text))
        except ValueError:
            raise ValueError(f"a brace has no partner: {advice}") from None
        for _, name, spec, conversion in parts:
            if name is not None and (name not in allowed or spec or conversion):
                raise ValueError(f"{{{name}}} is not a placeholder here: {advice}")
        return text

    return AfterValidator(check)


def _fill_in(text: str, database: str) -> str:
    """Replaces {database}, and leaves the rest a template."""
    pieces = []
    for literal, name, _, _ in Formatter().parse(text):
        pieces.append(literal.replace("{", "{{").replace("}", "}}"))
        if name is not None:
            pieces.append(database if name == "database" else f"{{{name}}}")
    return "".join(pieces)


def names_the_database(text: str) -> bool:
    return any(name == "database" for _, name, _, _ in Formatter().parse(text))


def _database_name(name: str) -> str:
    """Such a name is safe in a topic, a header, a label and a shell, and is no glob."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}", name):
        raise ValueError("a name is 1 to 63 letters, digits, dots, dashes and underscores, the first a letter or digit")
    return name


def matches(name: str, glob: str) -> bool:
    """The same globs as relay.matches() in SQL: only * and ? are special."""
    return _pattern(glob).fullmatch(name) is not None


@cache
def _pattern(glob: str) -> re.Pattern[str]:
    return re.compile(re.escape(glob).replace(r"\*", ".*").replace(r"\?", "."), re.DOTALL)


def topic_problem(name: str) -> str | None:
    if re.fullmatch(r"[A-Za-z0-9._-]{1,249}", name) and name not in (".", ".."):
        return None
    return f"{name!r} is not a legal topic name: Kafka allows 1 to 249 letters, digits, dots, dashes and underscores"


def address(text: object) -> tuple[str, int]:
    host, _, port = str(text).rpartition(":")
    if not (host and port.isdecimal() and int(port) < 65536):
        raise ValueError(f"{text!r} is not an address: write host:port, such as 127.0.0.1:9464")
    return host.strip("[]"), int(port)


Duration = Annotated[timedelta, BeforeValidator(duration)]
Name = Annotated[str, Field(min_length=1)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)


class Database(Section):
    url: Name = Field(repr=False)
    password_file: Path | None = None

    @field_validator("url")
    @classmethod
    def _is_conninfo(cls, url: str) -> str:
        # libpq's own complaints quote the text, password and all.
        try:
            parts = conninfo_to_dict(url)
        except psycopg.ProgrammingError:
            parts = {"host": "@"}
        is_run_together = re.search(r"\u00a0\w+=", url)  # libpq would take the next keyword for part of a value
        if is_run_together or "@" in str(parts.get("host")) or not re.fullmatch(r"[\d,]*", str(parts.get("port", ""))):
            raise ValueError(
                "not a libpq connection string: write postgresql://user:password@host:5432/database, with any "
                "@ : / or % in the password percent-encoded, or keywords such as host=... dbname=..."
            )
        return url

    @property
    def target(self) -> tuple[str, ...]:
        """What decides where a connection leads. The user can: some poolers route by it."""
        given = {"port": "5432"} | conninfo_to_dict(self.url)
        return tuple(str(given.get(key, "")) for key in _DECIDES_THE_TARGET)


class Retry(Section):
    initial: Duration = timedelta(seconds=1)
    max: Duration = timedelta(minutes=5)
    max_attempts: Annotated[int, Field(ge=1, le=1_000_000_000)] | None = None

    @model_validator(mode="after")
    def _is_rising(self) -> Self:
        if not timedelta(0) < self.initial <= self.max:
            raise ValueError(f"initial ({self.initial}) must be above zero and at most max ({self.max})")
        return self


class Delivery(StrEnum):
    at_least_once = "at-least-once"
    exactly_once = "exactly-once"


class Route(Section):
    queue: Name
    topic: Annotated[str, template("queue", "database")] = "{queue}"
    headers: dict[Name, Annotated[str, template("id", "queue", "seq", "created_at", "database")]] = {}
    delivery: Delivery | None = None  # by default, exactly once if the topic is compacted
    id_header: Name = "id"
    retry: Retry = Retry()
    keep_delivered: Duration = timedelta(hours=24)

    @field_validator("topic")
    @classmethod
    def _is_legal(cls, topic: str) -> str:
        if problem := topic_problem(topic.format(queue="queue", database="database")):
            raise ValueError(problem)
        return topic

    def matches(self, queue: str) -> bool:
        return matches(queue, self.queue)

    def topic_for(self, queue: str) -> str:
        return self.topic.format(queue=queue)

    def in_database(self, name: str) -> Self:
        headers = {header: _fill_in(text, name) for header, text in self.headers.items()}
        return self.model_copy(update={"topic": _fill_in(self.topic, name), "headers": headers})

    @property
    def is_glob(self) -> bool:
        return "*" in self.queue or "?" in self.queue


class DatabaseConfig(Section):
    """All that the commands other than run and check need."""

    unnamed: Database | None = Field(default=None, alias="database")
    databases: dict[Annotated[str, AfterValidator(_database_name)], Database] = Field(default={}, min_length=1)
    kafka: dict[str, str] = Field(default={}, repr=False)
    routes: list[Route] = []
    lease: Duration = timedelta(seconds=10)
    http: Annotated[tuple[str, int], BeforeValidator(address)] | None = None

    @field_validator("lease")
    @classmethod
    def _is_workable(cls, lease: timedelta) -> timedelta:
        if not timedelta(seconds=1) <= lease <= timedelta(hours=1):
            raise ValueError("the lease must be from 1s to 1h")
        return lease

    def each(self, glob: str | None = None) -> dict[str, Self]:
        """A configuration for each database whose name matches, with {database} filled in."""
        if not self.databases:
            if glob is not None:
                raise ConfigError("--database chooses among `databases`, and this configuration has one `database`")
            return {UNNAMED: self}
        names = [name for name in self.databases if glob is None or matches(name, glob)]
        if not names:
            raise ConfigError(f"--database: {glob!r} matches none of {', '.join(self.databases)}")
        return {name: self._only(name) for name in names}

    def _only(self, name: str) -> Self:
        routes = [route.in_database(name) for route in self.routes]
        return self.model_copy(update={"databases": {name: self.databases[name]}, "routes": routes})

    @property
    def database(self) -> Database:
        """The only one, as in each configuration that `each` gives."""
        if len(self.databases) > 1:
            raise ConfigError("this works on one database at a time: choose it with --database")
        return self.unnamed or self.databases[self.name]

    @property
    def name(self) -> str:
        """Of that database."""
        return next(iter(self.databases), UNNAMED)

    def route_for(self, queue: str) -> Route | None:
        return next((route for route in self.routes if route.matches(queue)), None)


class Config(DatabaseConfig):
    kafka: dict[str, str] = Field(repr=False)
    routes: list[Route] = Field(min_length=1)
