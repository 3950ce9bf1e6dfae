"""Repeats a call until the database takes it, and says meanwhile why it does not."""

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import psycopg
import tenacity

from relay.errors import SchemaError, SecretError
from relay.store.errors import as_trouble, describe, is_transient
from relay.telemetry import logs
from relay.trouble import Kind, Trouble, Troubles

DATABASE_ERRORS = (psycopg.Error, SecretError, SchemaError)


def log_error(error: BaseException) -> Trouble:
    trouble = as_trouble(error)
    if trouble.kind is Kind.schema:
        logs.trouble("schema.waiting", error=trouble.summary)
    elif trouble.kind is Kind.database_error:
        logs.trouble("database.error", trouble.summary, logging.ERROR, error=trouble.summary)
    else:
        logs.trouble("database.unavailable", trouble.kind, error=describe(error))
    return trouble


def giving_way() -> tenacity.Retrying:
    """For DDL. Writers queue behind a lock that is waited for, so each try is short, and it tries for a minute."""
    is_locked = tenacity.retry_if_exception_type(psycopg.errors.LockNotAvailable)
    return tenacity.Retrying(
        retry=is_locked, wait=tenacity.wait_random(1, 2), stop=tenacity.stop_after_delay(60), reraise=True
    )


def retrying(
    is_retried: Callable[[BaseException], bool], report: Callable[[Trouble], None] = lambda _: None, **stopping: Any
) -> tenacity.Retrying:
    """With backoff and jitter, and a log of each cause. `stopping` holds tenacity's options for giving up."""

    def before_sleep(state: tenacity.RetryCallState) -> None:
        if state.outcome and (error := state.outcome.exception()):
            report(log_error(error))

    wait = tenacity.wait_random_exponential(multiplier=0.05, max=2)
    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(is_retried), wait=wait, before_sleep=before_sleep, **stopping
    )


@dataclass(frozen=True)
class Persistence:
    """How one part of a relay meets errors: it shows them as its trouble, and tries again until `stop` is set.

    A daemon outlasts even an error that needs an operator. Given `give_up_after`, it raises such an error at once,
    and a transient one after that many seconds.
    """

    part: str
    troubles: Troubles
    stop: threading.Event
    give_up_after: float | None = None

    def __call__[T](self, call: Callable[[], T]) -> T:
        try:
            result = call()
        except DATABASE_ERRORS:  # often just a connection that was closed while idle, which is not worth a word
            result = self._retrying()(call)
        self.troubles.set(self.part)
        return result

    def _retrying(self) -> tenacity.Retrying:
        stop: tenacity.stop.stop_base = tenacity.stop_when_event_set(self.stop)
        if self.give_up_after is not None:
            stop |= tenacity.stop_after_delay(self.give_up_after)
        return retrying(
            lambda error: isinstance(error, DATABASE_ERRORS) and (self.give_up_after is None or is_transient(error)),
            lambda trouble: self.troubles.set(self.part, trouble),
            stop=stop,
            sleep=tenacity.sleep_using_event(self.stop),
            reraise=True,
        )
