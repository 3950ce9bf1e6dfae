"""The check command."""

from relay.admin.twins import Reached
from relay.cli import display
from relay.cli.databases import Outcome, for_each, report
from relay.cli.options import AsJson, ConfigFile, DatabaseGlob, full_config
from relay.config.model import Config
lazy from relay.admin import checks


def check(config: ConfigFile = None, database: DatabaseGlob = None, as_json: AsJson = False) -> None:
    """Test the configuration, the database, the schema, the rights, Kafka and each route's topic."""
    reached: Reached = {}

    def check_one(one: Config) -> Outcome:
        findings = list(checks.findings(one, reached))
        listing = display.table("", "", "")
        listing.show_header = False
        for name, ok, detail in findings:
            verdict = display.plain("ok", "green") if ok else display.plain("FAILED", "bold red")
            listing.add_row(verdict, display.plain(name), display.plain(detail))
        is_ok = all(finding.ok for finding in findings)
        return Outcome([listing], {"ok": is_ok, "checks": [each._asdict() for each in findings]}, not is_ok)

    report(for_each(full_config(config).each(database), check_one), as_json)
