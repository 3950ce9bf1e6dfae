"""Runs a command on each of the chosen databases, and reports each one's outcome."""

import sys
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakSet

import psycopg
import typer
from rich.console import RenderableType
from rich.text import Text

from relay.admin.twins import Reached, refuse_a_twin
from relay.admin.words import count
from relay.cli import display
from relay.cli.options import Exit, chosen, connected, exit_for, print_json
from relay.config.model import UNNAMED, Database
from relay.errors import RelayError
from relay.store.connection import Direct
from relay.store.errors import describe
from relay.telemetry.logs import printable

_AT_ONCE = 32  # so that those that cannot be reached are waited for together
_WAIT_FOR_A_LOCK = "5s"  # among many, since the report waits for all of them
_WAIT_TO_TIDY_UP = 10

_connected: WeakSet[Direct] = WeakSet()
_interrupted = threading.Event()


class Outcome(NamedTuple):
    parts: Sequence[RenderableType]  # a str is one line of plain text
    json: object = None
    is_trouble: bool = False


class Failed(NamedTuple):
    error: str
    code: Exit


class Link:
    """A caller that connects when it is used, so that hundreds can wait for an answer without a connection each."""

    def __init__(self, name: str, address: Database, reached: Reached) -> None:
        self.name = name
        self._reached = reached
        self.address = address
        self._stack = ExitStack()
        self._caller: Direct | None = None

    @property
    def caller(self) -> Direct:
        if self._caller is None:
            caller = self._stack.enter_context(connected(self.address, _WAIT_FOR_A_LOCK if self.name else None))
            refuse_a_twin(self._reached, self.name, caller)
            self._caller = caller
            _connected.add(caller)
        return self._caller

    def call(self, name: str, /, **parameters: object) -> Any:
        if _interrupted.is_set():
            raise RelayError("interrupted")
        return self.caller.call(name, **parameters)

    def use[T](self, work: Callable[[Link], T]) -> T:
        try:
            with self._stack:
                return work(self)
        finally:
            self._caller = None


def links(path: Path | None, glob: str | None) -> dict[str, Link]:
    reached: Reached = {}
    return {name: Link(name, address, reached) for name, address in chosen(path, glob).items()}


def for_each[S, T](subjects: Mapping[str, S], work: Callable[[S], T]) -> dict[str, T | Failed]:
    """Several at a time, going on past one that fails. The error of a plain `database` is just raised."""
    if UNNAMED in subjects:
        return {UNNAMED: work(subjects[UNNAMED])}

    def attempt(subject: S) -> T | Failed:
        try:
            return work(subject)
        except (RelayError, psycopg.Error) as error:
            return Failed(describe(error), exit_for(error))

    threads = ThreadPoolExecutor(_AT_ONCE)
    running = {name: threads.submit(attempt, subject) for name, subject in subjects.items()}
    try:
        return {name: future.result() for name, future in running.items()}
    except KeyboardInterrupt:
        threads.shutdown(wait=False, cancel_futures=True)
        _interrupt(running)
        raise


def _interrupt[T](running: Mapping[str, Future[T | Failed]]) -> None:
    """Lets each one tidy up, and says how far the command got."""
    _interrupted.set()
    for caller in list(_connected):
        caller.cancel()
    ended = wait([future for future in running.values() if not future.cancelled()], _WAIT_TO_TIDY_UP).done
    done = [name for name, future in running.items() if future in ended and not isinstance(future.result(), Failed)]
    print(f"relay: interrupted. It had finished in {', '.join(done) or 'no database'}.", file=sys.stderr)


def on_each[T](path: Path | None, glob: str | None, work: Callable[[Link], T]) -> dict[str, T | Failed]:
    return for_each(links(path, glob), lambda link: link.use(work))


def among(concerned: Collection[str], failed: Collection[str]) -> str:
    """The end of a question."""
    where = "" if UNNAMED in concerned else f" in {count(len(concerned), 'database')}"
    return where + (f", and none in {', '.join(failed)}, which failed" if failed else "")


def where_found(outcomes: Mapping[str, Outcome | Failed]) -> Mapping[str, Outcome | Failed]:
    """For what only one database is expected to have: if one has it, the others' lack of it is no trouble."""
    kept = {name: each for name, each in outcomes.items() if isinstance(each, Failed) or not each.is_trouble}
    return kept if any(isinstance(each, Outcome) for each in kept.values()) else outcomes


def as_data(outcomes: Mapping[str, Outcome | Failed]) -> object:
    data = {name: {"error": each.error} if isinstance(each, Failed) else each.json for name, each in outcomes.items()}
    return data.get(UNNAMED, {"databases": data})


def rendered(name: str, outcome: Outcome | Failed) -> Iterator[RenderableType]:
    parts = [f"FAILED: {outcome.error}"] if isinstance(outcome, Failed) else outcome.parts
    is_lines = all(isinstance(part, str) for part in parts)
    if name and not is_lines:
        yield display.plain(f"{name}:", "bold underline")
    for part in parts:
        yield display.plain(f"{name}: {part}" if name and is_lines else part) if isinstance(part, str) else part
    if name and not is_lines:
        yield ""


def show(outcomes: Mapping[str, Outcome | Failed]) -> None:
    out = display.console()
    for name, outcome in outcomes.items():
        for part in rendered(name, outcome):
            out.print(part, soft_wrap=isinstance(part, Text))  # a fix that is copied must not hold a line break


def report(outcomes: Mapping[str, Outcome | Failed], as_json: bool = False) -> None:
    """Prints them, and exits with the highest of their codes."""
    if as_json:
        print_json(as_data(outcomes))
    else:
        show(outcomes)
    codes = {name: each.code if isinstance(each, Failed) else int(each.is_trouble) for name, each in outcomes.items()}
    troubled = [name for name, code in codes.items() if code]
    if troubled and len(outcomes) > 1 and not as_json:
        sys.stdout.flush()
        summary = f"relay: trouble in {len(troubled)} of {len(outcomes)} databases: {', '.join(troubled)}"
        print(printable(summary), file=sys.stderr)
    if troubled:
        raise typer.Exit(max(codes.values()))
