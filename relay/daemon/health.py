"""What a relay answers on /healthz and /readyz. With `databases`, each line starts with the name of one."""

from collections.abc import Mapping

from relay.daemon.service import Service
from relay.telemetry.logs import printable
from relay.trouble import MAKES_UNREADY


def healthz(services: Mapping[str, Service]) -> tuple[bool, list[str]]:
    hangs = [_line(name, hang) for name, service in services.items() if (hang := service.hang())]
    return not hangs, hangs or ["ok"]


def readyz(services: Mapping[str, Service]) -> tuple[bool, list[str]]:
    """A line for each trouble. One that is a message's own, or was asked for, is listed below an "ok"."""
    is_healthy, hangs = healthz(services)
    if not is_healthy:
        return False, hangs
    troubles = [(name, trouble) for name, service in services.items() for trouble in service.troubles()]
    lines = [_line(name, trouble.summary) for name, trouble in troubles]
    is_ready = not any(trouble.kind in MAKES_UNREADY for _, trouble in troubles)
    return is_ready, ["ok", *lines] if is_ready else lines


def _line(database: str, text: str) -> str:
    return printable(f"{database}: {text}" if database else text)
