"""A bad message holds only its key, a bad topic only its queue, and an outage kills nothing."""

import time

import pytest
from confluent_kafka.admin import NewPartitions

from helpers import (
    QUICK,
    Traffic,
    assert_complete,
    fill,
    kafka_proxy,
    one,
    payloads,
    rows,
    send,
    states,
    wait_drained,
    wait_states,
)
from stack.process import wait_for

LARGE = "x" * 5000


@pytest.fixture
def small_topic(kafka):
    return kafka.create_topic(partitions=1, config={"max.message.bytes": "4000"})


def attempts(db, id):
    return one(db, "SELECT attempts FROM relay.messages WHERE id = %s", id)


@pytest.mark.parametrize("way", ["delivered", "fixed", "deleted"])
def test_a_rejected_message_holds_only_its_key_until_it_is(way, db, kafka, small_topic, start_relay):
    send(db, small_topic, "before", "bad")
    fill(db, small_topic, 500)
    bad = send(db, small_topic, LARGE, "bad")
    fill(db, small_topic, 500, start=500)
    send(db, small_topic, "after", "bad")
    start_relay({"queue": "*", "retry": QUICK})
    wait_states(db, delivered=1001, retrying=1, blocked=1)
    send(db, small_topic, "later", "bad")
    wait_for(lambda: attempts(db, bad) >= 4)
    assert rows(db, "SELECT id FROM relay.messages WHERE attempts > 0") == [(bad,)]
    assert one(db, "SELECT count(*) FROM relay.messages WHERE last_error LIKE '%%too large%%'") == 3

    if way == "delivered":
        kafka.configure_topic(small_topic, "max.message.bytes", 100_000)
    else:
        change = "DELETE FROM relay.outbox" if way == "deleted" else """UPDATE relay.outbox SET payload = '"fixed"'"""
        db.execute(f"{change} WHERE id = %s", [bad])
    wait_drained(db)
    middle = {"delivered": [LARGE], "fixed": ["fixed"], "deleted": []}[way]
    assert [p for p in payloads(kafka, small_topic) if isinstance(p, str)] == ["before", *middle, "after", "later"]
    assert kafka.count(small_topic) == 1003 + len(middle)


def test_max_attempts_sets_a_message_aside_and_its_key_moves_on(db, kafka, small_topic, start_relay):
    bad = send(db, small_topic, LARGE, "k")
    send(db, small_topic, "next", "k")
    start_relay({"queue": "*", "retry": QUICK | {"max_attempts": 3}})
    wait_states(db, dead=1, delivered=1)
    assert (attempts(db, bad), payloads(kafka, small_topic)) == (3, ["next"])


def test_a_new_relay_keeps_holding_the_key_and_the_backoff(db, kafka, small_topic, start_relay):
    bad = send(db, small_topic, LARGE, "k")
    route = {"queue": "*", "retry": {"initial": "1h", "max": "1h"}}
    first = start_relay(route)
    wait_states(db, retrying=1)
    first.stop()
    send(db, small_topic, "held", "k")
    send(db, small_topic, "free", "other")
    start_relay(route)
    wait_states(db, retrying=1, blocked=1, delivered=1)
    assert (attempts(db, bad), payloads(kafka, small_topic)) == (1, ["free"])
    assert one(db, "SELECT retry_at > now() + '40 minutes' FROM relay.messages WHERE id = %s", bad)


def test_no_key_on_a_compacted_topic_fails_alone_even_among_other_queues(db, kafka, start_relay):
    topic = kafka.create_topic(partitions=1, config={"cleanup.policy": "compact"})
    fill(db, "a", 300)
    bad = send(db, "b")
    send(db, "c", 300, "c")
    start_relay({"queue": "*", "topic": topic})
    wait_states(db, delivered=301, retrying=1)
    assert rows(db, "SELECT id FROM relay.messages WHERE attempts > 0") == [(bad,)]
    assert_complete(kafka, topic, 301)


def test_a_message_that_the_producer_itself_refuses_holds_its_key(db, kafka, topic, start_relay):
    for payload, key in ((LARGE, "k"), ("held", "k"), ("free", "other")):
        send(db, topic, payload, key)
    start_relay(kafka={"message.max.bytes": "2000"})
    wait_states(db, retrying=1, blocked=1, delivered=1)


def test_five_thousand_bad_keys(db, kafka, small_topic, topic, start_relay):
    insert = "INSERT INTO relay.outbox (queue, key, payload) SELECT %s, 'bad' || n, %s FROM generate_series(1, 5000) n"
    db.execute(insert, [small_topic, f'"{LARGE}"'])
    db.execute(insert, [small_topic, '"held"'])
    fill(db, small_topic, 1000)
    fill(db, topic, 1000)
    daemon = start_relay({"queue": "*", "retry": {"initial": "1m"}})
    wait_drained(db, left=10_000, timeout=120)
    wait_states(db, retrying=5000, blocked=5000, delivered=2000)
    assert_complete(kafka, small_topic, 1000)
    assert daemon.peak_mib() < 110
    assert len(daemon.log.splitlines()) < 10


def test_a_missing_topic_holds_only_its_queue_and_is_not_created(db, kafka, topic, start_relay):
    missing = f"{topic}-typo"
    fill(db, missing, 200)
    send(db, "not a topic!")
    start_relay({"queue": "*", "retry": QUICK | {"max_attempts": 1}})
    fill(db, topic, 10)
    wait_states(db, delivered=10, retrying=2, blocked=199)
    wait_for(lambda: one(db, "SELECT max(attempts) FROM relay.outbox") > 3)
    errors = dict(rows(db, "SELECT DISTINCT queue, last_error FROM relay.messages"))
    assert f"topic {missing} does not exist" in errors[missing]
    assert "not a legal topic name" in errors["not a topic!"]
    assert missing not in kafka.admin.list_topics(timeout=10).topics
    kafka.create_topic(missing)
    wait_drained(db, left=1)
    assert_complete(kafka, missing, 200)


def test_topics_are_created_if_the_user_asks(db, kafka, topic, start_relay):
    send(db, f"{topic}-new", 0)
    start_relay({"queue": "*", "retry": QUICK}, kafka={"allow.auto.create.topics": "true"})
    wait_drained(db)
    assert payloads(kafka, f"{topic}-new") == [0]


def test_a_topic_that_is_deleted_and_made_again(db, kafka, topic, start_relay):
    start_relay({"queue": "*", "retry": QUICK})
    send(db, topic)
    wait_drained(db)
    kafka.admin.delete_topics([topic])[topic].result()
    fill(db, topic, 100)
    wait_for(lambda: one(db, "SELECT count(*) FROM relay.messages WHERE last_error LIKE '%%does not exist%%'") == 100)
    kafka.create_topic(topic, partitions=2)
    wait_drained(db)
    assert_complete(kafka, topic, 100)


def test_an_outage_shows_its_cause_kills_nothing_and_logs_little(db, kafka, topic, start_relay):
    with kafka_proxy(kafka) as proxy:
        daemon = start_relay({"queue": "*", "retry": QUICK | {"max_attempts": 1}}, bootstrap=f"127.0.0.1:{proxy.port}")
        fill(db, topic, 100)
        wait_drained(db)
        proxy.refusing = True
        proxy.cut()
        fill(db, topic, 1000, start=100)
        withdrawn = send(db, topic, -1, "k0")
        wait_for(lambda: one(db, "SELECT max(attempts) FROM relay.outbox") > 10)
        assert set(states(db)) == {"delivered", "retrying", "blocked"}
        assert "Kafka cannot be reached" in one(db, "SELECT last_error FROM relay.messages WHERE id = %s", withdrawn)
        db.execute("DELETE FROM relay.outbox WHERE id = %s", [withdrawn])
        proxy.refusing = False
        wait_drained(db)
    assert_complete(kafka, topic, 1100)
    assert daemon.log.count("publish.failed") <= 4


def test_an_acknowledgement_that_never_comes_is_not_a_delivery(db, kafka, topic, start_relay):
    with kafka_proxy(kafka) as proxy:
        timeouts = {"socket.timeout.ms": "2000", "request.timeout.ms": "1500"}
        start_relay({"queue": "*", "retry": QUICK}, bootstrap=f"127.0.0.1:{proxy.port}", kafka=timeouts)
        fill(db, topic, 100)
        wait_drained(db)
        proxy.silence()
        fill(db, topic, 100, start=100)
        wait_drained(db)
    assert_complete(kafka, topic, 200, duplicates=True)


def test_partitions_added_to_a_live_topic_are_used(db, url, kafka, start_relay):
    topic = kafka.create_topic(partitions=1)
    start_relay()
    with Traffic(url, topic) as traffic:
        traffic.let_pass()
        kafka.admin.create_partitions([NewPartitions(topic, 4)])[topic].result()
        time.sleep(0.5)  # the broker makes them after it has answered
        wait_for(lambda: all(kafka.ends(topic).values()), every=0.5)
    wait_drained(db)
    assert sorted(payloads(kafka, topic)) == list(range(traffic.sent))
