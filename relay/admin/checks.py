"""Would `relay run` work from here?"""

import time
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from hashlib import sha256
from typing import NamedTuple

import psycopg
from psycopg.conninfo import conninfo_to_dict

from relay.admin.twins import Reached, refuse_a_twin
from relay.admin.words import count
from relay.config.model import Config, Delivery, Route
from relay.errors import RelayError
from relay.kafka.topic import mode_of
from relay.kafka.topics import Topics
from relay.kafka.trial import try_transaction
from relay.store import capturing, operating, reading, schema, streaming
from relay.store.connection import Direct, connect
from relay.store.errors import describe
from relay.store.replication import try_replication

_ASK_ONCE = 3600
_ADDRESS = ("host", "port", "dbname")


class Finding(NamedTuple):
    check: str
    ok: bool
    detail: str


def findings(config: Config, reached: Reached) -> Iterator[Finding]:
    yield Finding("configuration", True, count(len(config.routes), "route"))
    queues = yield from _database(config, reached)
    queues += [route.queue for route in config.routes if not route.is_glob]
    routed = {queue: route for queue in sorted(queues) if (route := config.route_for(queue))}
    routed |= {route.queue: route for route in config.routes if "{" not in route.topic and route.is_glob}
    yield from _kafka(config, routed)


def _database(config: Config, reached: Reached) -> Generator[Finding, None, list[str]]:
    """Returns the queues in use, which is how the topics of a glob are found."""
    step = "database"
    try:
        with connect(config.database) as connection:
            refuse_a_twin(reached, config.name, Direct(connection))
            yield Finding(step, True, f"PostgreSQL {connection.info.server_version // 10000}")
            step, caller = "schema", Direct(connection)
            yield Finding(step, True, f"version {schema.require(caller).version}")
            rights = operating.rights_to_run(caller)
            if rights.missing:
                raise psycopg.errors.InsufficientPrivilege
            yield Finding("rights", True, f"{rights.role} may run a relay")
            step = "log"
            if slot := streaming.slot(caller):
                capturing.check_log_access(caller)
                try_replication(config.database)
                yield Finding(
                    step,
                    not slot["loss"],
                    f"the slot {slot['name']} is {'lost: ' + slot['loss'] if slot['loss'] else 'readable'}",
                )
            return operating.recent_queues(caller) + reading.discover(caller, known=[])
    except psycopg.errors.InsufficientPrivilege:
        yield Finding("rights", False, "permission denied: as the schema's owner, SELECT relay.grant('run', 'ROLE')")
    except (psycopg.Error, RelayError) as error:
        yield Finding(step, False, describe(error))
    return []


def _kafka(config: Config, routed: Mapping[str, Route]) -> Iterator[Finding]:
    names = sorted({route.topic_for(queue) for queue, route in routed.items()})
    with closing(Topics({**config.kafka, "allow.auto.create.topics": "false"})) as topics:
        while None in (answers := [topics.get(name, fresh_for=_ASK_ONCE) for name in names]) or not topics.has_answer:
            time.sleep(0.02)
        outage, brokers = topics.outage, topics.brokers
    yield Finding("kafka", outage is None, outage.error if outage else config.kafka["bootstrap.servers"])
    known = {name: topic for name, topic in zip(names, answers, strict=True) if topic and not outage}
    for name, topic in known.items():
        offline = topic.offline and f"partitions {sorted(topic.offline)} are offline"
        problem = topic.failure.error if topic.failure else offline
        yield Finding(f"topic {name}", not problem, problem or count(topic.partitions, "partition"))

    transactional = set()
    for queue, route in routed.items():
        name = route.topic_for(queue)
        if name in known and not known[name].failure:
            mode = mode_of(route.delivery, name, known[name].settings)
            yield Finding(f"queue {queue}", True, f"{mode.delivery}: {mode.reason}")
            transactional |= {name} if mode.delivery is Delivery.exactly_once else set()
    if transactional:
        failure = try_transaction(config.kafka, _trial_name(config), sorted(transactional), brokers)
        yield Finding("transactions", failure is None, failure.error if failure else "the relay may use them")


def _trial_name(config: Config) -> str:
    """The same for each check of one database, so that checks leave one transactional id behind."""
    address = [str(value) for name, value in sorted(conninfo_to_dict(config.database.url).items()) if name in _ADDRESS]
    return f"check-{sha256(' '.join(address).encode()).hexdigest()[:10]}"
