"""A registered handler, and what has been learned of its pace. No I/O."""

import inspect
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from relay.errors import ConfigError
from relay.store.errors import sqlstate

Seconds = float | timedelta

_MET_A_LOCK = ("55P03", "40P01", "40001")
_BATCH_SECONDS = 0.05
_SMALLER_BATCHES_FOR = 30
_WEIGHT_OF_THE_LAST = 0.2


def seconds(name: str, given: Seconds | None) -> float | None:
    value = given.total_seconds() if isinstance(given, timedelta) else given
    if value is not None and not (isinstance(value, int | float) and value > 0):
        raise ConfigError(f"{name} must be a number of seconds above zero, or a timedelta, not {given!r}")
    return value


def count(name: str, given: int) -> int:
    if not isinstance(given, int) or given < 1:
        raise ConfigError(f"{name} must be at least 1, not {given!r}")
    return given


@dataclass(eq=False)
class Handler:
    source: str  # its queue or topic
    function: Callable[..., Any]
    timeout: float | None
    concurrency: int | None  # None: it shares the receiver's
    most_in_a_batch: int
    is_transactional: bool = True

    def __post_init__(self) -> None:
        called = (self.function, type(self.function).__call__)
        self.is_async = any(map(inspect.iscoroutinefunction, called))
        self.batch_size = 1
        self.usual_seconds: float | None = None  # of a job
        self.longest_seconds = 0.0
        self._ceiling, self._ceiling_until = self.most_in_a_batch, 0.0

    def note_done(self, messages: int, took: float) -> None:
        """While a handler that asks for batches is quick, they double."""
        usual = self.usual_seconds or took
        self.usual_seconds = usual + _WEIGHT_OF_THE_LAST * (took - usual)
        self.longest_seconds = max(self.longest_seconds, took)
        if self.most_in_a_batch > 1:
            most = self._ceiling if time.monotonic() < self._ceiling_until else self.most_in_a_batch
            fitting = int(_BATCH_SECONDS * messages / max(took, 1e-6))
            self.batch_size = max(1, min(most, fitting, max(self.batch_size, 2 * messages)))

    def note_failed_batch(self, messages: int, error: BaseException | None) -> None:
        self.batch_size = 1
        if error and sqlstate(error) in _MET_A_LOCK:  # sharing is itself the trouble
            self._ceiling, self._ceiling_until = messages // 2, time.monotonic() + _SMALLER_BATCHES_FOR
