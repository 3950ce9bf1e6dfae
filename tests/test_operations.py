"""Incidents, acted out through the command line."""

import json
import os
import pty
import re
import subprocess
import sys

import psycopg
import pytest

from helpers import (
    QUICK,
    assert_complete,
    cli,
    fill,
    in_thread,
    kafka_proxy,
    one,
    payloads,
    problems,
    rows,
    send,
    states,
    wait_drained,
    wait_states,
    waiting,
)
from stack.postgres import sql
from stack.process import wait_for


@pytest.fixture
def relay_cli(url):
    return lambda *arguments, **options: cli(*arguments, url=url, **options)


def test_a_stuck_key(db, kafka, start_relay, relay_cli):
    topic = kafka.create_topic(config={"max.message.bytes": "4000"})
    bad = send(db, topic, "x" * 5000, "order-7")
    for number in range(3):
        send(db, topic, number, "order-7")
    start_relay({"queue": "*", "retry": {"initial": "1h", "max": "1h"}})
    wait_states(db, retrying=1, blocked=3)
    said = relay_cli("status", code=1)
    assert re.search(
        f"Key 'order-7' of {topic} is stuck: message {bad} failed 1 time: .*too large.* 3 messages behind", said
    )
    assert "x" * 5000 in relay_cli("show", bad)
    assert [m["payload"] for m in json.loads(relay_cli("list", "--state", "blocked", "--json"))] == [0, 1, 2]

    assert "Retried 1 message" in relay_cli("retry", "--key", "order-7", "--yes")
    wait_for(lambda: one(db, "SELECT max(attempts) FROM relay.outbox") == 2)
    fix = re.findall(r"`relay (discard [^`]+)`", said)[0].split()
    assert "Would discard 1 message. Nothing was changed" in relay_cli(*fix)
    assert states(db) == {"retrying": 1, "blocked": 3}
    relay_cli(*fix, "--yes")
    wait_states(db, dead=1, delivered=3)
    assert "1 dead message" in relay_cli("status", code=1)

    kafka.configure_topic(topic, "max.message.bytes", 100_000)
    relay_cli("retry", "--state", "dead", "--yes")
    wait_drained(db)
    assert payloads(kafka, topic) == [0, 1, 2, "x" * 5000]
    assert "No problems" in relay_cli("status")


def test_a_mistyped_topic(db, kafka, topic, start_relay, relay_cli):
    fill(db, "odrers", 5000, keys=7)
    db.execute("SELECT relay.send('odrers', '0', deliver_at => now() + '1 day')")
    assert "No relay is running: 5,001 messages waiting" in relay_cli("status", code=1)
    send(db, "x.unrouted")
    start_relay("od*", topic)
    wait_for(lambda: "topic_unavailable" in problems(db))
    said = relay_cli("status", code=1)
    assert "topic odrers does not exist" in said
    assert "x.unrouted is unrouted" in said
    assert "x.again is unrouted" in relay_cli("move", "--queue", "x.*", "--to", "x.again", "--yes")
    moved = json.loads(relay_cli("move", "--queue", "odrers", "--to", topic, "--yes", "--json"))
    assert moved == {"action": "move", "count": 5001, "dry_run": False}
    wait_states(db, delivered=5000, scheduled=1, ready=1)
    assert_complete(kafka, topic, 5000)


def test_a_replay(db, kafka, topic, start_relay, relay_cli):
    fill(db, topic, 10)
    start_relay()
    wait_drained(db)
    since = one(db, "SELECT clock_timestamp()").isoformat()
    fill(db, topic, 20_000, keys=10, start=10)
    wait_drained(db)
    copy = kafka.create_topic()
    assert "Replayed 20,010 messages" in relay_cli("replay", "--queue", topic, "--to", copy, "--yes")
    wait_drained(db)
    assert_complete(kafka, copy, 20_010)
    ids = {record.value(): dict(record.headers())["id"] for record in kafka.read(topic)}
    assert all(dict(r.headers()) == {"id": ids[r.value()], "relay-replay": topic.encode()} for r in kafka.read(copy))
    for _ in range(2):  # the second time, the first replay is in history too
        assert "Replayed 2,000 messages" in relay_cli(
            "replay", "--queue", topic, "--key", "k3", "--since", since, "--yes"
        )
        wait_drained(db)


def test_a_replay_keeps_key_order_when_history_was_written_out_of_order(db, relay_cli):
    fill(db, "q", 30_000, keys=1)
    for part in ("seq % 2 = 0 AND seq > 100", "seq > 20000", "true"):
        db.execute(f"SELECT relay.archive('q', ARRAY(SELECT ctid FROM relay.outbox WHERE {part}), '1 day')")
    relay_cli("replay", "--since", "1h", "--yes")
    assert rows(db, "SELECT payload FROM relay.outbox ORDER BY seq") == [(n,) for n in range(30_000)]


def test_an_erasure(db, topic, start_relay, relay_cli):
    fill(db, topic, 1000, keys=4)
    start_relay(topic)
    wait_drained(db)
    db.execute("SELECT relay.create_queue('pull')")
    for queue in ("unrouted", "pull", "pull", "dead"):
        send(db, queue, key="k1")
    db.execute("SELECT relay.receive('pull'); SELECT relay.send('q', '0', 'k1', deliver_at => now() + '1 day')")
    relay_cli("discard", "--queue", "dead", "--yes")
    erase = ("purge", "--queue", "*", "--key", "k1")
    assert "select some messages" in relay_cli("purge", "--yes", code=2)
    assert json.loads(relay_cli(*erase, "--json")) == {"action": "purge", "count": 255, "dry_run": True}
    assert "Purged 255 messages" in relay_cli(*erase, "--yes")
    assert dict(rows(db, "SELECT key, count(*) FROM relay.messages GROUP BY 1")) == {"k0": 250, "k2": 250, "k3": 250}
    assert "No message matches" in relay_cli("list", "--key", "k1")


def test_a_broker_outage(db, kafka, topic, start_relay, relay_cli):
    with kafka_proxy(kafka) as proxy:
        proxy.refusing = True
        address = f"127.0.0.1:{proxy.port}"
        settings = {"RELAY_KAFKA_BOOTSTRAP_SERVERS": address, "RELAY_QUEUES": f"{topic},t*"}
        fill(db, topic, 100)
        start_relay({"queue": "*", "retry": QUICK}, bootstrap=address)
        assert re.search("FAILED +kafka +Kafka cannot be reached", relay_cli("check", code=1, **settings))
        wait_for(lambda: set(problems(db)) == {"topic_unavailable", "relay_cut_off"})
        assert "the relay resumes by itself" in relay_cli("status", code=1)
        proxy.refusing = False
        wait_drained(db)
        assert re.search(f"ok +topic {topic} +3 partitions", relay_cli("check", **settings))
        send(db, "typo")
        checks = json.loads(relay_cli("check", "--json", code=1, **settings))["checks"]
    assert [check["check"] for check in checks if not check["ok"]] == ["topic typo"]


def test_pause_and_resume(db, kafka, topic, start_relay, relay_cli):
    db.execute("SELECT relay.create_queue('a.pull')")
    assert "No queue in use" not in relay_cli("pause", "a.*")
    assert "No queue in use" in relay_cli("pause", "typo")
    start_relay({"queue": "*", "topic": topic})
    for queue in ("a.new", "a.pull", "b"):
        send(db, queue, queue)
    wait_states(db, delivered=1, ready=2)
    assert rows(db, "SELECT relay.receive('a.pull')") == []
    assert "a.* is paused" in relay_cli("status", code=1)
    assert "still paused by a.*" in relay_cli("resume", "a.new", code=1)
    assert payloads(kafka, topic) == ["b"]
    relay_cli("resume", "*")
    wait_drained(db, left=1)
    assert len(rows(db, "SELECT relay.receive('a.pull')")) == 1


def test_status_counts_and_names_an_old_transaction(db, connect, relay_cli):
    db.execute("SELECT relay.create_queue('q')")
    fill(db, "q", 5, keys=2)
    db.execute("SELECT relay.send('q', '0', deliver_at => now() + '1 day'); SELECT relay.receive('q')")
    [queue] = json.loads(relay_cli("status", "--json"))["queues"]
    assert queue["counts"] == {"leased": 1, "blocked": 2, "ready": 2, "scheduled": 1, "retrying": 0, "dead": 0}
    assert queue["oldest_due_seconds"] > 0
    connect().execute("SELECT pg_current_xact_id()")
    assert (problems(db), problems(db, "0")) == ([], ["old_transaction"])


def test_a_large_backlog_is_estimated(db):
    fill(db, "large", 50_000)
    fill(db, "small", 7)
    large, small = rows(db, "SELECT queue, count, approximate FROM relay.backlog(1000) ORDER BY 1")
    assert (large, small) == (("large", pytest.approx(50_000, rel=0.4), True), ("small", 7, False))


def in_terminal(url, *arguments, until, answer=b""):
    ours, theirs = pty.openpty()
    environment = os.environ | {"RELAY_DATABASE_URL": url, "TERM": "xterm", "COLUMNS": "200"}
    process = subprocess.Popen(
        [sys.executable, "-m", "relay", *arguments], stdin=theirs, stdout=theirs, stderr=theirs, env=environment
    )
    seen = b""
    while until.encode() not in seen:
        seen += os.read(ours, 4096)
    os.write(ours, answer) if answer else process.terminate()
    process.wait(30)
    return seen.decode(errors="replace")


def test_in_a_terminal_it_asks_first_and_users_text_stays_text(db, url, relay_cli):
    hostile = "[red]\x1b]0;owned\x07\nforged\x9b"
    id = send(db, hostile, hostile, hostile)
    db.execute("SELECT relay.pause(%s)", [hostile])
    outputs = [
        relay_cli("status", code=1),
        relay_cli("list"),
        relay_cli("show", id),
        in_terminal(url, "status", "--watch", until="paused."),
        in_terminal(url, "purge", "--queue", "*", until="Purge 1 message?", answer=b"n\n"),
    ]
    for output in outputs:
        assert "[red]\\x1b" in output
        assert not re.search("\x07|\x9b|\nforged", output)
    assert "rate" in outputs[3]
    assert waiting(db) == 1
    in_terminal(url, "purge", "--queue", "*", until="Purge 1 message?", answer=b"y\n")
    assert waiting(db) == 0


def test_each_role_has_the_least_that_it_needs(postgres, new_database, kafka, topic, start_relay):
    url = new_database(migrated=False)
    name = url.rpartition("/")[2]
    role = {access: f"{access}_{name}" for access in ("owner", "send", "receive", "run", "admin", "none")}
    sql(
        url,
        "".join(f"CREATE ROLE {user} LOGIN;" for user in role.values())
        + f"CREATE SCHEMA relay AUTHORIZATION {role['owner']}",
    )
    as_role = {access: postgres.url(name, user) for access, user in role.items()}
    cli("migrate", url=as_role["owner"])
    for access in ("send", "receive", "run", "admin"):
        sql(as_role["owner"], "SELECT relay.grant(%s, %s)", [access, role[access]])
    sql(as_role["owner"], f"GRANT USAGE ON SCHEMA relay TO {role['none']}")

    allowed = {
        "SELECT relay.create_queue('pull')": "admin",
        f"SELECT relay.send('{topic}', '1'), relay.send('pull', '1'::jsonb, 'k')": "send receive admin",
        "INSERT INTO relay.outbox (queue, payload) VALUES ('pull', '1')": "send receive admin",
        "INSERT INTO relay.outbox (queue, payload, stage) VALUES ('pull', '1', 'dead')": "",
        "SELECT relay.cancel(gen_random_uuid()), relay.first_seen('s', 1)": "send receive admin",
        "SELECT relay.is_newer('s', 'k', 1)": "receive admin",
        "SELECT relay.renew(lease_token), relay.ack(lease_token) FROM relay.receive('pull')": "receive admin",
        "SELECT * FROM relay.messages": "admin",
        "SELECT payload FROM relay.outbox": "admin",
        "UPDATE relay.outbox SET payload = '2' WHERE queue = 'pull'": "admin",
        "DELETE FROM relay.outbox WHERE queue = 'pull'": "admin",
        "SELECT relay.status()": "run admin",
        """SELECT relay.find('{}'), relay.act('purge', '{"key": "k"}')""": "admin",
        "SELECT relay.record_deliveries(NULL, '{q}', ARRAY['{[1,1]}'::int8multirange], '{1}', '{0}')": "run admin",
        f"SELECT relay.grant('admin', '{role['none']}')": "",
    }
    for statement, expected in allowed.items():
        able = []
        for access in ("send", "receive", "run", "admin", "none"):
            try:
                sql(as_role[access], statement)
                able.append(access)
            except psycopg.errors.InsufficientPrivilege:
                continue
        assert able == expected.split(), statement

    settings = {"RELAY_KAFKA_BOOTSTRAP_SERVERS": kafka.bootstrap, "RELAY_QUEUES": topic}
    assert "relay.grant('run'" in cli("check", url=as_role["send"], code=1, **settings)
    assert "permission denied" in cli("run", url=as_role["send"], code=3, **settings)
    cli("check", url=as_role["run"], **settings)
    cli("run", "--once", url=as_role["run"], **settings)
    assert kafka.count(topic) == 3
    public = "SELECT proname FROM pg_proc WHERE pronamespace = 'relay'::regnamespace AND (has_function_privilege(%s, oid, 'EXECUTE') OR prosecdef AND proconfig::text NOT LIKE '%%search_path%%')"
    assert sql(url, public, [role["none"]]) == []


def test_a_purge_catches_a_message_that_changes_state_under_it(db, connect, relay_cli):
    db.execute("SELECT relay.create_queue('q', max_attempts => 1)")
    db.execute("SELECT relay.send('q', '1', 'k', deliver_at => '-infinity')")
    assert "ready" in relay_cli("list")
    token, receiver = one(db, "SELECT lease_token FROM relay.receive('q')"), connect()
    receiver.execute("SELECT relay.nack(%s)", [token])
    purging = in_thread(relay_cli, "purge", "--queue", "q", "--key", "k", "--yes")
    wait_for(lambda: one(db, "SELECT count(*) FROM pg_locks WHERE NOT granted"))
    send(db, "q", "sent after the command began", "k")
    receiver.commit()
    assert "Purged 1 message" in purging.result()
    assert states(db) == {"ready": 1}


def test_help_shows_a_flag_without_a_value():
    assert "<bool>" not in cli("--help") + cli("run", "--help")
