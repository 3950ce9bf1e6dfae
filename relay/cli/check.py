"""The check command: would `relay run` work from here?"""

import time
from collections.abc import Generator, Iterator
from datetime import timedelta
from typing import NamedTuple

import psycopg
import typer

from relay.cli import display
from relay.cli.options import AsJson, ConfigFile, Exit, call, full_config, print_json
from relay.config.model import Config
from relay.errors import RelayError
from relay.postgres import migrations
from relay.postgres.connection import connect, describe


class Finding(NamedTuple):
    check: str
    ok: bool
    detail: str


def check(config: ConfigFile = None, as_json: AsJson = False) -> None:
    """Test the configuration, the database, the schema, the rights, Kafka and each route's topic."""
    findings = list(_findings(full_config(config)))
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


def _findings(config: Config) -> Iterator[Finding]:
    yield Finding("configuration", True, display.count(len(config.routes), "route"))
    queues = yield from _database(config)
    queues += [route.queue for route in config.routes if not route.is_glob]
    topics = {route.topic_for(queue) for queue in queues if (route := config.route_for(queue))}
    topics |= {route.topic for route in config.routes if "{" not in route.topic}
    yield from _kafka(config, sorted(topics))


def _database(config: Config) -> Generator[Finding, None, list[str]]:
    """Returns the queues in use, which is how the topics of a glob are found."""
    step = "database"
    try:
        with connect(config.database) as connection:
            yield Finding(step, True, f"PostgreSQL {connection.info.server_version // 10000}")
            step = "schema"
            migrations.require(migrations.installed_version(connection))
            yield Finding(step, True, f"version {migrations.VERSION}")
            [(role, missing)] = call(connection, "missing_rights")
            if missing:
                raise psycopg.errors.InsufficientPrivilege
            yield Finding("rights", True, f"{role} may run a relay")
            return [name for (name,) in call(connection, "discover", known=[], joining=True, recent=timedelta(hours=1))]
    except psycopg.errors.InsufficientPrivilege:
        yield Finding("rights", False, "permission denied: as the schema's owner, SELECT relay.grant('run', 'ROLE')")
    except (psycopg.Error, RelayError) as error:
        yield Finding(step, False, describe(error))
    return []


def _kafka(config: Config, topics: list[str]) -> Iterator[Finding]:
    from relay.kafka.cluster import Cluster

    cluster = Cluster({**config.kafka, "allow.auto.create.topics": "false"})
    while cluster.reachable is None or None in [cluster.topic(name, fresh_for=60) for name in topics]:
        cluster.serve()
        time.sleep(0.02)
    yield Finding("kafka", bool(cluster.reachable), cluster.outage or config.kafka["bootstrap.servers"])
    for name in topics if cluster.reachable else ():
        if known := cluster.topic(name):
            problem = known.error or (known.offline and f"partitions {sorted(known.offline)} are offline")
            yield Finding(f"topic {name}", not problem, problem or display.count(known.partitions, "partition"))
    cluster.close()
