"""Reading the configuration, and the wording of its mistakes."""

from datetime import timedelta

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from helpers import ROOT, cli, one
from relay.config.loading import load
from relay.config.model import Config, Route
from relay.errors import ConfigError
from relay.kafka.settings import problem

GOOD = """\
database:
  url: postgresql://me:hunter2@localhost/shop
kafka:
  bootstrap.servers: localhost:9092
routes:
  - queue: orders
    headers: {version: 1.10, flag: yes, none: null, city: Zürich}
"""


@pytest.fixture
def read(tmp_path):
    def read(text, **environment):
        path = tmp_path / "relay.yaml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load(Config, path, environment, problem)

    return read


def test_header_values_stay_as_typed(read):
    assert read(GOOD).routes[0].headers == {"version": "1.10", "flag": "yes", "none": "null", "city": "Zürich"}


@pytest.mark.parametrize(
    "saved", [GOOD.encode("utf-8-sig"), GOOD.encode("utf-16"), GOOD.replace("\n", "\r\n"), f"---\n{GOOD}\n\n"]
)
def test_a_file_as_editors_save_it(read, saved):
    assert read(saved) == read(GOOD)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("routes:", "rutes:", r"relay.yaml, line 5: rutes: unknown key. Did you mean 'routes'\?"),
        ("headers:", "header:", r"line 7: routes\[0\].header: unknown key. Did you mean 'headers'"),
        ("orders", "*", r'line 6, column \d+: not valid YAML.*queue: "\*"'),
        ("orders", "orders\n    topic: {queue}", r'line 7: routes\[0\].topic: expected text.*"\{queue\}"'),
        ("orders", "orders\n    queue: again", r"line 7: routes\[0\].queue: this key is given twice"),
        ("orders", "orders\n    topic: a b", "not a legal topic name"),
        ("orders", "orders\n    topic: '{key}'", r"\{key\} is not a placeholder here: use \{queue\}"),
        ("orders", "orders\n    retry: {initial: 5}", "'5' is not a duration"),
        ("orders", "orders\n    retry: {initial: 1h}", "at most max"),
        ("orders", "orders\n    retry: {max_atempts: 3}", "Did you mean 'max_attempts'"),
        ("orders", "${QUEUE}", "line 6.*QUEUE is not set"),
        ("url: ", "url:\u00a0", "Line 2 has a non-breaking space"),
        ("  url", "\turl", "spaces, not tabs"),
        ("hunter2@localhost", "hunter2@x@localhost", "percent-encoded"),
        ("postgresql://", "jdbc:postgresql://", "not a libpq connection string"),
        ("url: postgresql://me:hunter2", 'url: "postgresql://me:hunter2', "not valid YAML"),
        ("9092", "9092\n  acks: 1", "line 5: kafka.acks: cannot be changed"),
        ("9092", "9092\n  topic.request.required.acks: 0", "cannot be changed"),
        ("9092", "9092\n  enable.idempotence: true", "cannot be changed"),
        ("9092", "9092\n  queue.buffering.max.ms: 5", "cannot be changed"),
        ("9092", "9092\n  sasl.pasword: hunter2", "kafka.sasl.pasword: unknown property. Did you mean 'sasl.password'"),
        ("9092", "9092\n  compression.type: zip", "kafka.compression.type: Invalid value"),
        ("9092", "9092\n  batch.size: 1MB", "not a whole number"),
        ("9092", "9092\n  sasl.password.file: /x", "needs sasl.username"),
        ("bootstrap.servers", "bootstrap_servers", "Did you mean 'bootstrap.servers'"),
        ("routes:", "lease: 10ms\nroutes:", "from 1s to 1h"),
        ("routes:", "http: 9464\nroutes:", "write host:port"),
        ("routes:", "lease: &a [*a]\nroutes:", "refers to itself"),
        (GOOD, "", "database: required.*RELAY_DATABASE_URL"),
        (GOOD, "- a", "expected keys"),
    ],
)
def test_a_mistake_gets_one_message_without_the_password(read, old, new, message):
    with pytest.raises(ConfigError, match=message) as raised:
        read(GOOD.replace(old, new))
    assert "hunter2" not in str(raised.value)
    assert "\n" not in str(raised.value)


MANY = """\
databases:
  eu: {url: "postgresql://me:hunter2@eu/shop"}
  us: {url: "postgresql://me:hunter2@us/shop"}
kafka: {bootstrap.servers: "localhost:9092"}
routes:
  - {queue: orders, topic: "{database}.{queue}", headers: {from: "{database}/{{database}}/{seq}"}}
"""


def test_each_database_gets_its_name_filled_in(read):
    [(name, config)] = read(MANY, RELAY_DATABASE_URL="host=other").each("u*").items()
    assert (name, config.database.url) == ("us", "postgresql://me:hunter2@us/shop")
    assert (config.routes[0].topic, config.routes[0].headers) == ("us.{queue}", {"from": "us/{{database}}/{seq}"})


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("us: {url", "us: {uri", "line 3: databases.us.uri: unknown key. Did you mean 'url'"),
        ("  us:", "  asia:\n  us:", "line 3: databases.asia.url: required$"),
        ("  us:", "  u s:", "line 3: databases.u s: a name is 1 to 63"),
        ("  us:", "  postgresql://me:hunter2@x:\n  us:", "line 3: databases: a name is"),
        ("  us:", "  eu:", "line 3: databases.eu: this key is given twice"),
        ("  us:", "  asia: host=x\n  us:", "line 3: databases.asia: expected a name for each database, with its url"),
        ("postgresql://me:hunter2@us/shop", "host=us\u00a0dbname=shop", "Line 3 has a non-breaking space"),
        ("@us/", "@eu:5432/", "line 3: databases.us.url: this is the same database as eu"),
        ("kafka:", "database: {url: host=x}\nkafka:", "line 1: databases: it takes the place of database"),
        ("{database}.", "{database}" * 130, r"routes\[0\].topic: .*not a legal topic name"),
        (MANY.partition("kafka")[0], "databases:\n", "line 1: databases: must not be empty"),
        (MANY.partition("kafka")[0], "database: {url: host=x}\n", r"line 4: routes\[0\].topic: \{database\} is a name"),
    ],
)
def test_a_mistake_in_databases(read, old, new, message):
    with pytest.raises(ConfigError, match=message) as raised:
        read(MANY.replace(old, new))
    assert "hunter2" not in str(raised.value)


def test_the_command_prints_the_mistake_and_exits_2(tmp_path):
    assert cli("run", "-c", tmp_path / "absent.yaml", code=2).endswith("cannot be read: No such file or directory\n")


def test_variables_are_substituted_after_parsing(read):
    text = GOOD.replace("9092", "9092\n  sasl.password: ${SECRET}\n  client.id: ${UNSET:-a}-$${b}\n  acks: all")
    kafka = read(text, SECRET="a#b: c\nd ${X}").kafka
    assert (kafka["sasl.password"], kafka["client.id"]) == ("a#b: c\nd ${X}", "a-${b}")


def test_routes_can_share_settings_and_the_first_match_wins(read):
    config = read(GOOD + "  - &slow {queue: 'a*', keep_delivered: 1h30m}\n  - {<<: *slow, queue: '*', topic: rest}\n")
    assert [config.route_for(queue).topic_for(queue) for queue in ("orders", "ab", "c")] == ["orders", "ab", "rest"]
    assert config.route_for("c").keep_delivered == timedelta(minutes=90)


def test_the_samples_are_valid(tmp_path):
    lines = (ROOT / "config/relay.env").read_text().splitlines()
    environment = dict(line.split("=", 1) for line in lines if not line.startswith("#"))
    assert [route.queue for route in load(Config, None, environment, problem).routes] == ["orders", "billing.*"]
    (tmp_path / "kafka-password").write_text("secret\n")
    environment |= {"DATABASE_URL": "dbname=shop", "SECRETS": str(tmp_path)}
    for name, first in (("relay", "orders"), ("production", "payments"), ("cloudevents", "*")):
        assert load(Config, ROOT / f"config/{name}.yaml", environment, problem).routes[0].queue == first


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.text("a.%_!\\[\n*", max_size=3), st.text("a.%_!\\[*?", min_size=1, max_size=3))
def test_globs_mean_the_same_in_python_and_sql(db, name, glob):
    assert Route(queue=glob).matches(name) == one(db, "SELECT relay.matches(%s, %s)", name, glob)
