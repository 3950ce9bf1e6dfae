"""One relay, and one command, for many databases."""

import json
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psycopg
import pytest
import yaml

from helpers import assert_complete, cli, fill, get, one, send, wait_drained, waiting
from stack.process import free_port, wait_for
from web_helpers import deliver

CONNECTIONS = (
    "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'outbox-relay'"
)


@pytest.fixture
def urls(new_database):
    return {"eu": new_database(), "us": new_database()}


@pytest.fixture
def dbs(urls, stack):
    return [stack.enter_context(psycopg.connect(url, autocommit=True)) for url in urls.values()]


@pytest.fixture
def broken(new_database):
    return {"away": f"postgresql://127.0.0.1:{free_port()}/x", "bare": new_database(migrated=False)}


def test_each_is_served_whatever_ails_the_others_and_rests_when_quiet(urls, dbs, broken, kafka, topic, start_relay):
    port, topics = free_port(), [kafka.create_topic(f"{name}.{topic}") for name in urls]
    route = {"queue": "q", "topic": "{database}." + topic, "delivery": "exactly-once", "headers": {"in": "{database}"}}
    kafka.committed("any", topic)  # with no group coordinator yet, librdkafka would keep a producer stuck in a call
    daemon = start_relay(route, {"queue": "*"}, url=broken | urls, http=f"127.0.0.1:{port}")

    def drain(start):
        for db in dbs:
            fill(db, "q", 3000, start=start)
            send(db, topic)
        for db in dbs:
            wait_drained(db)

    drain(0)
    tasks = Path(f"/proc/{daemon.process.pid}/task")

    def has_producers():
        with suppress(OSError):  # a thread has just ended
            return [name.read_text() for name in tasks.glob("*/comm")].count("rdk:main\n") > 1  # one looks up topics
        return True

    assert has_producers()
    wait_for(lambda: not has_producers(), "the producers to go")
    metrics = get(port, "/metrics")[1].splitlines()
    wait_for(lambda: [one(db, CONNECTIONS) for db in dbs] == [2, 2])
    drain(3000)
    for name, each in zip(urls, topics, strict=True):
        assert_complete(kafka, each, 6000)
        assert {dict(record.headers())["in"] for record in kafka.read(each)} == {name.encode()}
    assert kafka.count(topic) == 4
    assert [
        one(db, "SELECT count(*) FROM relay.transactional_ids WHERE claimed_at > now() - '5 s'::interval") for db in dbs
    ] == [0, 0]
    up = {line.split('"')[1]: line.split()[-1] for line in metrics if line.startswith("relay_database_up")}
    assert up == {"away": "0.0", "bare": "0.0", "eu": "1.0", "us": "1.0"}
    status, lines = get(port, "/readyz")
    assert (status, [line.split(":")[0] for line in lines.splitlines()]) == (503, ["away", "bare"])
    assert get(port, "/healthz") == (200, "ok\n")
    assert "schema.waiting database=bare" in daemon.log
    assert daemon.stop() == 0


def test_a_reload_adds_and_removes_databases_and_refuses_a_twin(urls, dbs, topic, start_relay):
    daemon = start_relay(topic, url={"eu": urls["eu"]})
    wait_for(lambda: one(dbs[0], "SELECT count(*) FROM relay.lanes"))
    daemon.set_databases(urls | {"twin": urls["eu"].replace("127.0.0.1", "localhost")})
    daemon.signal(signal.SIGHUP)
    send(dbs[1], topic)
    wait_drained(dbs[1])
    wait_for(lambda: "the same database as eu" in daemon.log)
    daemon.set_databases({"us": urls["us"]})
    daemon.signal(signal.SIGHUP)
    wait_for(lambda: one(dbs[0], CONNECTIONS) == 0)
    assert daemon.is_running


def test_commands_report_each_database_and_go_on_past_one_that_fails(urls, dbs, broken, kafka, topic, tmp_path):
    databases = {name: {"url": url} for name, url in (broken | urls).items()}
    settings = {"databases": databases, "kafka": {"bootstrap.servers": kafka.bootstrap}, "routes": [{"queue": topic}]}
    (config := tmp_path / "relay.yaml").write_text(yaml.safe_dump(settings))

    def relay(*arguments, code=0):
        return cli(*arguments, "-c", config, code=code)

    ids = [send(db, topic) for db in dbs]
    said = relay("migrate", code=3)
    assert "away: FAILED" in said
    assert "bare: The relay schema is now at" in said
    reports = json.loads(relay("status", "--json", code=3))["databases"]
    assert ("error" in reports["away"], reports["us"]["queues"][0]["counts"]["ready"]) == (True, 1)
    assert relay("check", code=1).endswith("trouble in 1 of 4 databases: away\n")
    assert list(json.loads(relay("show", ids[1], "--database", "??", "--json"))["databases"]) == ["us"]
    assert "us: Would discard 1 message" in relay("discard", "--queue", topic, code=3)
    assert relay("discard", "--queue", topic, "--database", "eu", "--yes") == "eu: Discarded 1 message.\n"
    assert "`relay list --database eu " in relay("status", "--database", "eu", code=1)
    assert "matches none of away, bare, eu, us" in relay("list", "--database", "asia", code=2)
    assert "database.failed database=away" in relay("run", "--once", code=3)
    assert ([waiting(db) for db in dbs], kafka.count(topic)) == ([1, 0], 1)


def configured(folder, urls):
    (config := folder / "relay.yaml").write_text(
        yaml.safe_dump({"databases": {n: {"url": u} for n, u in urls.items()}})
    )
    return config


def test_an_action_is_taken_once_in_a_database_with_two_names(url, db, tmp_path):
    config = configured(tmp_path, {"one": url, "two": url.replace("127.0.0.1", "localhost")})
    send(db, "q")
    deliver(db, "q")
    assert "the same database as" in cli("replay", "--queue", "q", "--yes", "-c", config, code=2)
    assert waiting(db) == 1


def test_a_locked_database_does_not_hold_up_the_report(urls, dbs, tmp_path):
    with dbs[0].transaction():
        dbs[0].execute("LOCK relay.outbox")
        reports = json.loads(cli("list", "--json", "-c", configured(tmp_path, urls), code=3))["databases"]
    assert {name: "error" in report for name, report in reports.items()} == {"eu": True, "us": False}


def test_an_interrupted_action_says_where_it_had_finished(urls, dbs, tmp_path):
    for db in dbs:
        send(db, "q")
    command = [sys.executable, "-m", "relay", "purge", "--queue", "q", "--yes", "-c", configured(tmp_path, urls)]
    with dbs[0].transaction():
        dbs[0].execute("SELECT FROM relay.outbox FOR UPDATE")
        with subprocess.Popen(["env", "--default-signal=INT", *command], stderr=subprocess.PIPE, text=True) as purging:
            wait_for(lambda: not waiting(dbs[1]) and one(dbs[1], "SELECT count(*) FROM pg_locks WHERE NOT granted"))
            time.sleep(0.5)
            purging.send_signal(signal.SIGINT)
            assert "It had finished in us." in purging.communicate()[1]
    assert [waiting(db) for db in dbs] == [1, 0]
