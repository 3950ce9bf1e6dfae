"""Real servers, started once for each test process, and a fresh database and topic for each test."""

from contextlib import ExitStack

import psycopg
import pytest
from hypothesis import settings

from relay.telemetry import logs
from stack.daemon import Relay
from stack.kafka import Kafka
from stack.postgres import Postgres, sql
from stack.process import wait_for

pytest.register_assert_rewrite("helpers")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Started first, so that no test process is left with one of them when the others have ended.
SLOWEST = ("exactly_once", "causes", "examples", "newest", "web_browser", "packaging", "log")


def pytest_collection_modifyitems(items):
    places = {f"test_{name}": place for place, name in enumerate(SLOWEST)}
    items.sort(key=lambda item: places.get(item.path.stem, len(places)))


@pytest.fixture(scope="session")
def postgres():
    with Postgres(fsync="off", wal_level="logical") as server:
        server.create_database("migrated")
        yield server


@pytest.fixture(scope="session")
def kafka():
    with Kafka(listeners={"PROXIED": "PLAINTEXT"}) as cluster:
        yield cluster


@pytest.fixture(autouse=True)
def _every_trouble_is_new():
    logs._repeats.clear()


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def new_database(postgres):
    urls = []

    def create(migrated=True, encoding="UTF8"):
        is_copied = migrated and encoding == "UTF8"
        template = "migrated" if is_copied else "template0"
        urls.append(postgres.create_database("", migrated and not is_copied, template, encoding))
        return urls[-1]

    yield create
    for url in urls:
        wait_for(lambda: not sql(postgres.url(), "SELECT 1 FROM pg_replication_slots WHERE active"), "slots to be free")
        sql(postgres.url(), f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")


@pytest.fixture
def url(new_database):
    return new_database()


@pytest.fixture
def connect(url):
    """Opens connections that are in a transaction until they commit."""
    opened = []

    def connect(**options):
        opened.append(psycopg.connect(url, **options))
        return opened[-1]

    yield connect
    for connection in opened:
        connection.close()


@pytest.fixture
def db(connect):
    return connect(autocommit=True)


@pytest.fixture
def topic(kafka):
    return kafka.create_topic()


@pytest.fixture
def start_relay(url, kafka, stack):
    bootstrap = kafka.bootstrap

    def start(*routes, url=url, bootstrap=bootstrap, **settings):
        relay = stack.enter_context(Relay(url, bootstrap, *routes, **settings))
        stack.callback(_assert_no_crash, relay)
        return relay

    return start


def _assert_no_crash(relay):
    print(relay.log)
    assert "Traceback" not in relay.log
    assert "publish.batch_split" not in relay.log
