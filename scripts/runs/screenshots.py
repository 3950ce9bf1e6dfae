"""Takes docs/web.png from the demo, and on request each screen in both themes and at both widths."""

import argparse
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from playwright.sync_api import Page

from stack.browser import chromium
from stack.process import Program, exit_on_sigterm, wait_for

ROOT = Path(__file__).parents[2]
WIDTHS = {"wide": 1280, "narrow": 390}


def screens(page: Page, root: str) -> Iterator[str]:
    """Goes to each in turn, and yields its name."""
    for address in ("", "messages", "processes", "schedules", "captures", "queue?name=invoices", "queue?name=orders"):
        page.goto(root + address)
        yield address.replace("?name=", "-") or "overview"
    page.goto(root)
    page.get_by_role("link", name="View", exact=True).first.click()
    yield "message"
    page.get_by_role("button", name="Erase this key").click()
    page.get_by_text("This would purge").wait_for()
    yield "preview"
    page.goto(f"{root}messages?queue=orders&state=delivered")
    page.get_by_role("checkbox").nth(1).check()
    yield "selection"
    page.get_by_role("button", name="Replay…").click()
    page.get_by_role("button", name="Replay 1 message").click()
    page.get_by_text("Replayed 1 message").wait_for()
    yield "done"
    page.goto(f"{root}activity")
    yield "activity"
    page.get_by_role("button", name="Sign out").click()
    yield "sign-in"


def photograph(page: Page, path: Path) -> None:
    for width, pixels in WIDTHS.items():
        page.set_viewport_size({"width": pixels, "height": 760})
        for theme in ("light", "dark"):
            page.emulate_media(color_scheme=theme)
            page.screenshot(path=f"{path}-{width}-{theme}.png", full_page=True)


def main() -> None:
    parser = argparse.ArgumentParser("scripts/screenshots", description=__doc__)
    parser.add_argument("--all", type=Path, metavar="FOLDER", help="put a picture of every screen there")
    parser.add_argument("--after", type=float, default=60, help="seconds for the charts to fill")
    options = parser.parse_args()
    exit_on_sigterm()
    with Program(sys.executable, "-m", "runs.demo", "--stay") as demo, chromium() as browser:
        try:
            [link] = wait_for(lambda: re.findall(r"http\S+sign-in\S+", demo.log), "the demo", timeout=300)
            page = browser.new_page(viewport={"width": WIDTHS["wide"], "height": 760})
            page.goto(link)
            time.sleep(options.after)
            page.screenshot(path=ROOT / "docs/web.png")
            for name in screens(page, page.url) if options.all else ():
                photograph(page, options.all / name)
        finally:
            demo.stop()


if __name__ == "__main__":
    main()
