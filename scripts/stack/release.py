"""An earlier release, installed from this repository's history."""

import sys
from pathlib import Path

from stack import tools

RELEASES = {"0.1.0": "9d52826"}
_ROOT = Path(__file__).parents[2]


def is_in_history(version: str) -> bool:
    """False in a shallow clone or an unpacked archive."""
    try:
        return bool(tools.run("git", "rev-parse", "--verify", f"{RELEASES[version]}^{{commit}}", cwd=_ROOT))
    except RuntimeError:
        return False


def install(version: str, folder: Path) -> dict[str, str]:
    """Returns the environment in which this Python imports that release, with today's libraries."""
    archive, site = folder / "source.tar.gz", folder / "site"
    tools.run("git", "archive", "--prefix=source/", "--output", archive, RELEASES[version], cwd=_ROOT)
    tools.run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, archive)
    return {"PYTHONPATH": str(site), "PYTHONSAFEPATH": "1"}
