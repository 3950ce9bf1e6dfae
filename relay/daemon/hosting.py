"""The process of `relay worker`: an application's workers and inboxes, with the daemon's logs, probe and metrics."""

import os
import sys
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from importlib import import_module
from importlib.metadata import version
from operator import attrgetter
from pathlib import Path

from relay.errors import ConfigError
from relay.receivers.receiver import Receiver
from relay.receivers.running import on_a_thread
from relay.receivers.signals import stopped_by_signals
from relay.telemetry import logs
from relay.telemetry.sdk import Sdk
lazy from relay.telemetry.http import serve

_SIGNAL_GAP = 0.1


def load(names: Sequence[str]) -> list[Receiver]:
    """Modules are looked for in the current folder first, as `python -m` does."""
    sys.path.insert(0, str(Path.cwd()))
    if "DJANGO_SETTINGS_MODULE" in os.environ:
        import_module("django").setup()
    return list(dict.fromkeys(map(_find, names)))


def _find(name: str) -> Receiver:
    module, _, attribute = name.partition(":")
    if not (module and attribute) or module.endswith(".py") or "/" in module:
        raise ConfigError(f"{name!r} must be MODULE:NAME, such as shop.jobs:worker")
    try:
        imported = import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):  # the module is there, and one of its own imports fails
            raise
        raise ConfigError(f"there is no module {module!r} in {Path.cwd()} or on Python's path") from None
    try:
        found = attrgetter(attribute)(imported)
    except AttributeError:
        there = [key for key, value in vars(imported).items() if issubclass(type(value), Receiver)]
        raise ConfigError(
            f"{module} has no {attribute!r}. Its workers and inboxes: {', '.join(there) or 'none'}"
        ) from None
    if not isinstance(found, Receiver):
        raise ConfigError(f"{name} is a {type(found).__name__}, not a relay.Worker or a relay.Inbox")
    return found


def host(receivers: Sequence[Receiver], names: Sequence[str], http: tuple[str, int] | None) -> None:
    """Until a signal, or until one of them ends."""

    def stop() -> None:
        for receiver in receivers:
            receiver.stop()

    def healthz() -> tuple[bool, list[str]]:
        hangs = [hang for receiver in receivers if (hang := receiver.hang())]
        return not hangs, hangs or ["ok"]

    sdk = Sdk(prometheus=http is not None)
    if http:
        serve(http, {"/healthz": healthz})
    with stopped_by_signals(stop):
        running = [on_a_thread("relay-receiver", receiver.run) for receiver in receivers]
        logs.event("worker.started", version=version("outbox-relay"), receivers=",".join(names))
        while not wait(running, _SIGNAL_GAP, FIRST_COMPLETED).done:
            pass
        stop()
        wait(running)
    sdk.shutdown()
    logs.event("worker.stopped")
    for each in running:
        each.result()
