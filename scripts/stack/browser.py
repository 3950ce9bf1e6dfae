"""Debian's Chromium, driven by Playwright."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import Browser, sync_playwright

from stack import tools

_PACKAGES = ("chromium", "fonts-inter", "fonts-dejavu-core")  # a server has no fonts of its own
_OFFLINE = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


def _install(folder: Path) -> None:
    """A browser needs its resources and fonts in their places, so it is installed and not only unpacked."""
    if not (tools.IS_ROOT and shutil.which("apt-get")):
        raise SystemExit("Install Chromium (Debian: sudo apt-get install chromium), then run this again")
    tools.run("apt-get", "update")
    command = ("apt-get", "-o", "DPkg::Lock::Timeout=120", "install", "--yes", "--no-install-recommends", *_PACKAGES)
    tools.run(*command, env=os.environ | {"DEBIAN_FRONTEND": "noninteractive"})


def program() -> str:
    if not shutil.which("chromium"):
        tools._cached("chromium", _install)  # for its lock, since several test processes may ask at once
    return shutil.which("chromium") or "chromium"


@contextmanager
def chromium() -> Iterator[Browser]:
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program(), args=_OFFLINE) as found:
        yield found
