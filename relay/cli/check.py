"""The check command."""

import typer

from relay.cli import display
from relay.cli.options import AsJson, ConfigFile, Exit, full_config, print_json


def check(config: ConfigFile = None, as_json: AsJson = False) -> None:
    """Test the configuration, the database, the schema, the rights, Kafka and each route's topic."""
    from relay.admin import checks  # only the commands that talk to Kafka load its driver

    findings = list(checks.findings(full_config(config)))
    if as_json:
        print_json({"ok": all(finding.ok for finding in findings), "checks": [f._asdict() for f in findings]})
    else:
        listing = display.table("", "", "")
        listing.show_header = False
        for name, ok, detail in findings:
            verdict = display.plain("ok", "green") if ok else display.plain("FAILED", "bold red")
            listing.add_row(verdict, display.plain(name), display.plain(detail))
        display.console().print(listing)
    if not all(finding.ok for finding in findings):
        raise typer.Exit(Exit.TROUBLE)
