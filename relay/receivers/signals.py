"""Turns SIGTERM and Ctrl-C into a request to stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def stopped_by_signals(stop: Callable[[], None], and_pass_on: bool = False) -> Iterator[None]:
    """It does nothing off the main thread."""

    def on_signal(number: int, frame: Any) -> None:
        stop()
        signal.signal(number, before[number])  # a second signal does not wait
        if and_pass_on and callable(earlier := before[number]):
            earlier(number, frame)

    numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
    before: dict[int, Any] = {number: signal.signal(number, on_signal) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
