"""With default settings a compacted key ends on its newest message, and an erased one is gone."""

import json

import pytest

from helpers import QUICK, cli, fill, kafka_proxy, one, payloads, rows, send, states, wait_drained, wait_states
from stack.late_proxy import Hold, LateProxy, Request
from stack.process import wait_for

VERSIONED = {"queue": "*", "headers": {"version": "{seq}"}, "retry": QUICK}


@pytest.fixture
def compacted(kafka):
    return kafka.create_topic(config={"cleanup.policy": "compact"})


@pytest.fixture
def relay_cli(url):
    return lambda *arguments, **options: cli(*arguments, url=url, COLUMNS="400", **options)


def delete(db, queue, *keys):
    db.execute("INSERT INTO relay.outbox (queue, key, tombstone) SELECT %s, unnest(%s::text[]), true", [queue, [*keys]])


def last_values(kafka, topic):
    return {record.key().decode(): record.value() and json.loads(record.value()) for record in kafka.read(topic)}


def versions(kafka, topic):
    return [(json.loads(record.value()), int(dict(record.headers())["version"])) for record in kafka.read(topic)]


def test_a_late_produce_request_brings_no_key_back(db, kafka, compacted, start_relay):
    with kafka_proxy(kafka, LateProxy) as proxy:
        hold = proxy.hold(Hold(Request.produce, cuts_sender=False))
        start_relay(bootstrap=f"127.0.0.1:{proxy.port}")
        send(db, compacted, "value", "k")
        assert hold.is_caught.wait(30)
        delete(db, compacted, "k")
        wait_drained(db)
        hold.is_released.set()
        assert hold.is_delivered.wait(30)
    assert [record.value() for record in kafka.read(compacted, isolation="read_uncommitted")] == [b'"value"', None]


def test_a_relay_that_thaws_brings_no_key_back(db, kafka, compacted, start_relay):
    keys = [f"k{number}" for number in range(500)]
    fill(db, compacted, 100_000, keys=500)
    delete(db, compacted, *keys)
    frozen = start_relay(lease="2s")
    wait_for(lambda: kafka.count(compacted), every=0.005)
    frozen.freeze()
    start_relay(lease="2s")
    wait_drained(db)
    frozen.thaw()
    wait_for(lambda: one(db, "SELECT count(*) FROM relay.relays") == 2)
    assert last_values(kafka, compacted) == dict.fromkeys(keys)


@pytest.mark.parametrize("delivery", ["at-least-once", "exactly-once"])
def test_what_is_purged_while_a_relay_is_frozen_is_not_published(delivery, db, kafka, topic, start_relay, relay_cli):
    with kafka_proxy(kafka) as proxy:
        proxy.bytes_a_second = 200_000  # so that the relay has read far more than it has sent
        fill(db, topic, 20_000)
        send(db, topic, "erased", "person")
        route = {"queue": "*", "delivery": delivery}
        daemon = start_relay(route, bootstrap=f"127.0.0.1:{proxy.port}", lease="1s", kafka={"batch.size": "20000"})
        wait_for(lambda: kafka.count(topic), every=0.005)
        daemon.freeze()
        proxy.bytes_a_second = None
        relay_cli("pause", topic)
        wait_for(lambda: one(db, "SELECT max(expires_at) < now() FROM relay.relays"))
        relay_cli("purge", "--queue", topic, "--key", "person", "--yes")
        relay_cli("resume", topic)
        daemon.thaw()
        wait_drained(db)
    assert "erased" not in payloads(kafka, topic)


def test_an_erasure_waits_for_the_tombstone_and_leaves_nothing(db, kafka, compacted, start_relay, relay_cli):
    daemon = start_relay()
    send(db, compacted, "published", "43")
    wait_drained(db)
    daemon.stop()
    send(db, compacted, "waiting", "43")
    delete(db, compacted, "43")
    db.execute("SELECT relay.is_newer('replica', '43', 1)")
    erase = ("purge", "--queue", compacted, "--key", "43", "--since", "30d", "--yes")
    said = relay_cli(*erase, code=1)
    assert "not delivered yet" in said
    assert "in the scopes replica" in said
    start_relay()
    assert "Left" not in relay_cli(*erase, "--versions", "*")
    assert [record.value() for record in kafka.read(compacted)] == [b'"published"', None]
    assert states(db) == {}
    assert rows(db, "SELECT * FROM relay.versions") == []


def test_an_erasure_says_that_a_tombstone_is_missing_and_can_send_it(db, kafka, compacted, start_relay, relay_cli):
    start_relay()
    for key in ("43", "44"):
        send(db, compacted, "published", key)
    wait_drained(db)
    erase = ("purge", "--queue", compacted, "--key", "43", "--yes")
    assert "no tombstone is known" in relay_cli(*erase, code=1)
    relay_cli(*erase, "--tombstone")
    assert last_values(kafka, compacted) == {"43": None, "44": "published"}
    assert rows(db, "SELECT key FROM relay.messages") == [("44",)]
    assert "no tombstone is known" in relay_cli("purge", "--queue", compacted, "--key", "old", "--yes", code=1)
    assert "Left" not in relay_cli("purge", "--key", "of another queue", "--yes")


def test_a_key_alone_purges_no_undelivered_message(db, topic, start_relay, relay_cli):
    start_relay(topic)
    send(db, topic, "profile", "43")
    wait_drained(db)
    send(db, "payments", "due", "43")
    assert "1 undelivered message in payments" in relay_cli("purge", "--key", "43", "--yes", code=1)
    assert rows(db, "SELECT queue FROM relay.messages") == [("payments",)]


@pytest.mark.parametrize("action", ["retry", "replay", "move"])
def test_a_message_keeps_its_version_through(action, db, kafka, topic, start_relay, relay_cli):
    first = send(db, "typo" if action == "move" else topic, "authorized", "payment")
    if action == "retry":
        relay_cli("discard", "--id", first, "--yes")
    send(db, topic, "refunded", "payment")
    start_relay(VERSIONED | {"queue": topic})
    wait_drained(db, left=action != "replay")
    relay_cli(action, "--id", first, "--yes", *(["--to", topic] if action == "move" else []))
    wait_drained(db)
    assert versions(kafka, topic)[-2:] == [("refunded", 2), ("authorized", 1)]


@pytest.mark.parametrize("action", ["retry", "replay", "move"])
def test_a_compacted_key_ends_on_an_older_value_only_if_told(action, db, kafka, compacted, start_relay, relay_cli):
    first = send(db, "typo" if action == "move" else compacted, "authorized", "payment")
    if action == "retry":
        relay_cli("discard", "--id", first, "--yes")
    send(db, compacted, "refunded", "payment")
    start_relay(compacted)
    wait_drained(db, left=action != "replay")
    command = (action, "--id", first, "--yes", *(["--to", compacted] if action == "move" else []))
    assert "Left alone: 1 message" in relay_cli(*command, code=1)
    wait_drained(db, left=action != "replay")
    assert last_values(kafka, compacted) == {"payment": "refunded"}
    relay_cli(*command, "--allow-older")
    wait_drained(db)
    assert last_values(kafka, compacted) == {"payment": "authorized"}


@pytest.mark.parametrize("action", ["retry", "replay"])
def test_a_purge_of_the_newest_does_not_make_an_older_one_pass(action, db, kafka, compacted, start_relay, relay_cli):
    older = send(db, compacted, "older", "k")
    if action == "retry":
        relay_cli("discard", "--id", older, "--yes")
    newest = send(db, compacted, "newest", "k")
    start_relay()
    wait_drained(db, left=action == "retry")
    relay_cli("purge", "--id", newest, "--yes")
    assert "Left alone: 1 message" in relay_cli(action, "--queue", compacted, "--yes", code=1)


def test_queues_that_share_a_compacted_topic_are_guarded_together(db, compacted, start_relay, relay_cli):
    start_relay({"queue": "a", "topic": compacted}, {"queue": "b", "topic": compacted})
    older = send(db, "a", "older", "k")
    delete(db, "a", "k")
    send(db, "b", "other", "other")
    wait_drained(db)
    assert "Left alone: 1 message" in relay_cli("replay", "--id", older, "--to", "b", "--yes", code=1)
    assert "Left alone: 1 message" in relay_cli("replay", "--id", older, "--to", "unused", "--yes", code=1)
    relay_cli("pause", "b")
    send(db, "b", "on its way", "k")
    assert "the key's messages in b" in relay_cli("purge", "--queue", "a", "--key", "k", "--yes", code=1)


def test_an_idle_queue_is_guarded_once_its_topic_is_compacted(db, kafka, topic, start_relay, relay_cli):
    daemon = start_relay()
    older = send(db, topic, "older", "k")
    delete(db, topic, "k")
    wait_drained(db)
    daemon.stop()
    db.execute("DELETE FROM relay.destinations")  # as after an upgrade
    start_relay()
    kafka.configure_topic(topic, "cleanup.policy", "compact")
    wait_for(lambda: rows(db, "SELECT FROM relay.destinations WHERE is_compacted"))
    assert "Left alone: 1 message" in relay_cli("replay", "--id", older, "--yes", code=1)


def test_a_value_that_history_has_kept_longer_than_its_tombstone(db, compacted, start_relay, relay_cli):
    start_relay(
        {"queue": "kept", "topic": compacted}, {"queue": "not kept", "topic": compacted, "keep_delivered": "0s"}
    )
    send(db, "kept", "older", "k")
    wait_drained(db)
    delete(db, "not kept", "k")
    wait_drained(db)
    assert "Left alone: 1 message" in relay_cli("replay", "--queue", "kept", "--yes", code=1)


def test_a_replay_says_that_a_sender_outlasted_it(db, connect, compacted, start_relay, relay_cli):
    start_relay()
    send(db, compacted, "old", "k")
    wait_drained(db)
    bystander = connect()
    bystander.execute("SELECT pg_current_xact_id()")
    relay_cli("replay", "--queue", compacted, "--yes")
    delete(connect(), compacted, "k")
    assert "Senders were still writing" in relay_cli("replay", "--queue", compacted, "--yes", code=1)


def test_a_message_that_is_sent_during_a_replay_stays_the_newest(db, connect, kafka, compacted, start_relay):
    start_relay()
    send(db, compacted, "old", "k")
    wait_drained(db)
    step = "SELECT progress FROM relay.act('replay', %s, progress => %s)"
    selection = json.dumps({"queue": compacted})
    progress = one(db, step, selection, None)
    send(db, compacted, "new", "k")
    while progress:
        progress = one(db, step, selection, json.dumps(progress))
    wait_drained(db)
    assert payloads(kafka, compacted) == ["old", "new", "old", "new"]


def test_a_replay_says_where_history_ends(db, kafka, topic, start_relay, relay_cli):
    start_relay({"queue": "short", "topic": topic, "keep_delivered": "1s"}, topic)
    for queue in ("short", topic):
        send(db, queue)
    wait_states(db, delivered=1)
    wait_drained(db)
    assert "The history of short ends at" in relay_cli("replay", "--queue", "short", "--since", "3d", "--yes", code=1)
    assert "ends at" not in relay_cli("replay", "--queue", topic, "--since", "3d", "--yes")


def test_a_replay_until_a_time(db, kafka, topic, start_relay, relay_cli):
    start_relay()
    send(db, topic, "early", "k")
    wait_drained(db)
    between = one(db, "SELECT now()").isoformat()
    send(db, topic, "late", "k")
    wait_drained(db)
    relay_cli("replay", "--queue", topic, "--until", between, "--yes")
    wait_drained(db)
    assert payloads(kafka, topic) == ["early", "late", "early"]


def test_a_replay_of_a_message_at_the_size_limit(db, kafka, topic, start_relay, relay_cli):
    start_relay()
    db.execute("INSERT INTO relay.outbox (queue, payload_bytes) VALUES (%s, %s)", [topic, b"x" * 1_000_000])
    wait_drained(db)
    relay_cli("replay", "--queue", topic, "--yes")
    wait_drained(db)
    assert kafka.count(topic) == 2
