"""Where handlers run: plain ones on threads, async ones as tasks on one event loop.

The steps around a handler are written once, as coroutines. With a plain handler none of them ever suspends, so
`run_now` takes them to their end on its own thread.
"""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from queue import SimpleQueue
from typing import Any

_starting = threading.Lock()


def run_now[T](coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as done:
        result: T = done.value
        return result
    raise RuntimeError("a step of a plain handler waited for an event loop")


def own_loop() -> asyncio.AbstractEventLoop:
    """One for the process, since receivers can share an engine, whose connections belong to one loop."""
    with _starting:
        return _start_loop()


@cache
def _start_loop() -> asyncio.AbstractEventLoop:
    def run() -> None:
        while True:
            with suppress(SystemExit):  # from a task that a handler has started
                loop.run_forever()

    loop = asyncio.new_event_loop()
    threading.Thread(target=run, name="relay-loop", daemon=True).start()
    return loop


class Threads:
    """Starts one whenever none is idle. They are daemons, so a handler that hangs cannot keep the process alive."""

    def __init__(self, at_exit: Callable[[], None]) -> None:
        self._at_exit = at_exit
        self._calls: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._count = 0

    def start(self, call: Callable[[], None], busy: int) -> None:
        """`busy` is how many calls, this one included, are not over."""
        if self._count < busy:
            self._count += 1
            threading.Thread(target=self._serve, name="relay-handler", daemon=True).start()
        self._calls.put(call)

    def close(self) -> None:
        for _ in range(self._count):
            self._calls.put(None)

    def _serve(self) -> None:
        while call := self._calls.get():
            call()
            del call  # and with it, its messages
        self._at_exit()


def on_a_thread[T](name: str, function: Callable[[], T]) -> Future[T]:
    """Unlike an executor's, the thread does not keep the process alive."""

    def run() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()
    threading.Thread(target=run, name=name, daemon=True).start()
    return outcome
