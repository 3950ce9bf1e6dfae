"""The manual's own code, for the tests that run it."""

import re

from helpers import ROOT


def snippet(page, containing):
    blocks = re.findall(r"```\w+\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    [found] = [block for block in blocks if containing in block]
    return found
