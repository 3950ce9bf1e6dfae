"""Would `relay run` work from here?"""

import time
from collections.abc import Generator, Iterator
from typing import NamedTuple

import psycopg

from relay.admin.words import count
from relay.config.model import Config
from relay.errors import RelayError
from relay.kafka.topics import Topics
from relay.store import operating, reading, schema
from relay.store.connection import Direct, connect
from relay.store.errors import describe

_ASK_ONCE = 3600


class Finding(NamedTuple):
    check: str
    ok: bool
    detail: str


def findings(config: Config) -> Iterator[Finding]:
    yield Finding("configuration", True, count(len(config.routes), "route"))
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
            step, caller = "schema", Direct(connection)
            yield Finding(step, True, f"version {schema.require(caller).version}")
            rights = operating.rights_to_run(caller)
            if rights.missing:
                raise psycopg.errors.InsufficientPrivilege
            yield Finding("rights", True, f"{rights.role} may run a relay")
            return operating.recent_queues(caller) + reading.discover(caller, known=[])
    except psycopg.errors.InsufficientPrivilege:
        yield Finding("rights", False, "permission denied: as the schema's owner, SELECT relay.grant('run', 'ROLE')")
    except (psycopg.Error, RelayError) as error:
        yield Finding(step, False, describe(error))
    return []


def _kafka(config: Config, names: list[str]) -> Iterator[Finding]:
    topics = Topics({**config.kafka, "allow.auto.create.topics": "false"})
    while None in [topics.get(name, fresh_for=_ASK_ONCE) for name in names] or not topics.has_answer:
        time.sleep(0.02)
    outage = topics.outage
    yield Finding("kafka", outage is None, outage.error if outage else config.kafka["bootstrap.servers"])
    for name in () if outage else names:
        if known := topics.get(name):
            offline = known.offline and f"partitions {sorted(known.offline)} are offline"
            problem = known.failure.error if known.failure else offline
            yield Finding(f"topic {name}", not problem, problem or count(known.partitions, "partition"))
    topics.close()
