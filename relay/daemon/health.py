"""What a relay answers on /healthz and /readyz."""

from relay.daemon.service import Service
from relay.telemetry.logs import printable
from relay.trouble import MAKES_UNREADY


def healthz(hang: str | None) -> tuple[bool, list[str]]:
    return hang is None, [hang or "ok"]


def readyz(service: Service) -> tuple[bool, list[str]]:
    """A line for each trouble. One that is a message's own, or was asked for, is listed below an "ok"."""
    if hang := service.hang():
        return False, [hang]
    troubles = service.troubles()
    lines = [printable(trouble.summary) for trouble in troubles]
    is_ready = not any(trouble.kind in MAKES_UNREADY for trouble in troubles)
    return is_ready, ["ok", *lines] if is_ready else lines
