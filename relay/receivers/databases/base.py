"""What a receiver asks of each library."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from concurrent.futures import wait
from typing import Any

from relay.client.adapters import Parameters, Rows
from relay.receivers.running import own_loop

HookFailed = Callable[[BaseException], None]

_CLOSE_WITHIN = 1


def guarded(hook: Callable[[], object], hook_failed: HookFailed) -> None:
    try:
        hook()
    except (Exception, SystemExit) as error:
        hook_failed(error)


class Transaction(ABC):
    """A handler's. Its statements are named queries that return one value."""

    is_cut_off = False  # its connection was found broken when it was closed

    @abstractmethod
    async def begin(self, name: str, parameters: Parameters) -> Any: ...

    @abstractmethod
    def lend(self) -> Any:
        """What one call of a handler gets as its `tx`."""

    async def collect(self, hook_failed: HookFailed) -> None:  # noqa: B027
        """After that call: writes what it has left pending, and guards its hooks for after the commit."""

    @abstractmethod
    async def commit(self, name: str, parameters: Parameters) -> None:
        """Runs the statement, and commits if that succeeds."""

    def make_room(self) -> None:  # noqa: B027
        """From another thread: its plain handler has been given up on, and may keep the connection for ever."""

    @abstractmethod
    async def close(self) -> None:
        """Rolls back unless it has committed. It does not raise."""


class Database(ABC):
    kinds: tuple[bool, ...] = (False,)  # whether the handlers that it can serve are asynchronous
    users_loop: asyncio.AbstractEventLoop | None = None

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        return self.users_loop or own_loop()

    def wait[T](self, coroutine: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result()

    def wait_briefly(self, coroutine: Coroutine[Any, Any, object]) -> None:
        """For closing, which must not hang on a handler that blocks the loop."""
        wait([asyncio.run_coroutine_threadsafe(coroutine, self.loop)], _CLOSE_WITHIN)

    @abstractmethod
    def open(self, connections: int) -> None:
        """Before each run. Its handlers can use that many at once."""

    @abstractmethod
    def transaction(self, is_async: bool) -> Transaction: ...

    @abstractmethod
    def call(self, name: str, /, **parameters: object) -> Rows:
        """Runs a named query in a transaction of its own, on a connection that no handler can take away."""

    def prepare_thread(self) -> None:  # noqa: B027
        """Before a plain handler that has no transaction."""

    def finish_job(self) -> None:  # noqa: B027
        """On a plain handler's thread."""

    def release_thread(self) -> None:  # noqa: B027
        """Closes what belongs to this thread, which is about to end."""

    def close(self) -> None:  # noqa: B027
        """After each run."""
