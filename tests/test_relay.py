"""The main job: committed rows reach Kafka as they were written."""

import json
import signal
import time
from datetime import datetime

import pytest
from confluent_kafka import Producer

import relay
from helpers import (
    QUICK,
    ROOT,
    assert_complete,
    cli,
    fill,
    join,
    kafka_proxy,
    one,
    payloads,
    rows,
    run_java,
    send,
    states,
    wait_drained,
    wait_states,
    waiting,
)
from relay.kafka.settings import producer_settings
from stack.daemon import Relay
from stack.process import Program, wait_for


def test_a_commit_is_published_and_a_rollback_never_is(connect, db, kafka, topic, start_relay):
    start_relay()
    app = connect()
    relay.send(app, topic, "rolled back", key="k")
    app.rollback()
    relay.send(app, topic, "first", key="k")
    app.execute("SAVEPOINT s")
    relay.send(app, topic, "undone", key="k")
    app.execute("ROLLBACK TO s")
    relay.send(app, topic, "second", key="k")
    app.commit()
    wait_states(db, delivered=2)
    assert payloads(kafka, topic) == ["first", "second"]


@pytest.mark.parametrize("opened", ["before the relay started", "after"])
def test_a_late_commit_with_a_low_number_is_not_skipped(connect, db, kafka, topic, start_relay, opened):
    if opened == "after":
        start_relay()
    slow = connect()
    slow.execute("SAVEPOINT s")
    send(slow, topic, 0, "slow")
    if opened != "after":
        start_relay()
    for start in (1, 501):
        fill(db, topic, 500, start=start)
        wait_drained(db)
    slow.commit()
    send(db, topic, 1001, "slow")
    wait_drained(db)
    assert_complete(kafka, topic, 1002)


def test_the_record_is_what_was_sent(db, kafka, topic, start_relay):
    text = '{ "b": 1.10,  "a": "é\\n", "a": 1e3 }'
    headers = '{"n": 1.10, "big": 123456789012345678901234567890, "t": true, "none": null, "é": "x: true"}'
    id = one(db, "SELECT relay.send(%s, %s, key => '', headers => %s)", topic, text, headers)
    db.execute("SELECT relay.send(%s, payload_bytes => %s, key => 'bytes')", [topic, b"\x00\xff"])
    db.execute("SELECT relay.send(%s, payload_bytes => '', key => 'empty')", [topic])
    db.execute("SELECT relay.send(%s, key => 'gone', tombstone => true)", [topic])
    db.execute("INSERT INTO relay.outbox (queue, payload, created_at) VALUES (%s, 'null', '2001-01-01')", [topic])
    started = time.time()
    route_headers = {"source": "100% {queue}", "at": "{created_at}", "both": "{{{id}}}:{seq}%"}
    start_relay({"queue": topic, "headers": route_headers, "id_header": "message-id"})
    wait_drained(db)

    records = {record.key(): record for record in kafka.read(topic)}
    values = {key: record.value() for key, record in records.items()}
    assert values == {b"": text.encode(), b"bytes": b"\x00\xff", b"empty": b"", b"gone": None, None: b"null"}
    source, at, both, *own, last = records[b""].headers()
    assert source == ("source", f"100% {topic}".encode())
    assert datetime.fromisoformat(at[1].decode()) == one(db, "SELECT created_at FROM relay.messages WHERE id = %s", id)
    assert both == ("both", f"{{{id}}}:1%".encode())
    assert dict(own) == {"n": b"1.10", "big": b"1234567890" * 3, "t": b"true", "none": None, "é": b"x: true"}
    assert last == ("message-id", str(id).encode())
    assert records[None].timestamp()[1] / 1000 > started


def test_partitions_are_those_of_the_java_client(db, kafka, start_relay, tmp_path):
    topic = kafka.create_topic(partitions=7)
    keys = ["", "é", "日本語", *(f"key-{n}" * (1 + n % 4) for n in range(200))]
    for key in keys:
        send(db, topic, key=key)
    start_relay()
    (tmp_path / "Java.java").write_text(
        "class Java { public static void main(String[] keys) { for (String key : keys) System.out.println("
        "org.apache.kafka.clients.producer.internals.BuiltInPartitioner.partitionForKey("
        "java.util.HexFormat.of().parseHex(key), 7)); } }"
    )
    hexes = [key.encode().hex() for key in keys]
    java = run_java(tmp_path / "Java.java", ["kafka"], *hexes).split()
    wait_drained(db)
    found = {record.key().decode(): str(record.partition()) for record in kafka.read(topic)}
    assert found == dict(zip(keys, java, strict=True))


def test_nothing_scheduled_goes_early_and_nothing_cancelled_goes(connect, db, kafka, topic, start_relay):
    start_relay()
    app = connect()
    for name, delay in (("third", 1.2), ("second", 1), ("cancelled", 1), ("withdrawn", 1), ("first", -5)):
        id = relay.send(app, topic, name, key="k", delay=delay)
        if name == "cancelled":
            assert relay.cancel(app, id) == 1
        elif name == "withdrawn":
            app.execute("DELETE FROM relay.outbox WHERE id = %s", [id])
    app.commit()
    wait_states(db, delivered=3)
    due = dict(rows(db, "SELECT payload, deliver_at FROM relay.messages"))
    assert payloads(kafka, topic) == ["first", "second", "third"]
    for record in kafka.read(topic):
        assert record.timestamp()[1] >= int(due[json.loads(record.value())].timestamp() * 1000)


def test_an_open_transaction_stops_only_the_rows_that_it_locked(connect, db, kafka, topic, start_relay):
    app = connect()
    locked, _ = (relay.send(app, topic, name, key="k", delay=0.5) for name in ("locked", "free"))
    ready = send(app, topic, "ready", "r")
    app.commit()
    assert relay.cancel(app, locked) == 1
    app.execute("SELECT FROM relay.outbox WHERE id = %s FOR UPDATE", [ready])
    start_relay()
    wait_drained(db, left=2)
    send(db, topic, "after", "r")
    wait_drained(db, left=2)
    app.rollback()
    wait_drained(db)
    assert sorted(payloads(kafka, topic)) == ["after", "free", "locked", "ready"]


def test_history_is_kept_for_its_time_and_then_pruned(db, kafka, start_relay):
    kept, brief, never = (kafka.create_topic() for _ in range(3))
    for queue in (kept, brief, never):
        send(db, queue, {"a": 1}, "k")
    start_relay({"queue": brief, "keep_delivered": "1s"}, {"queue": never, "keep_delivered": "0s"}, "*")
    wait_drained(db)
    assert one(db, "SELECT count(*) FROM relay.messages WHERE queue = %s", never) == 0
    wait_states(db, delivered=1)
    assert rows(db, "SELECT queue, key, payload, delivered_at > created_at FROM relay.messages") == [
        (kept, "k", {"a": 1}, True)
    ]
    assert kafka.count(kept, brief, never) == 3


def test_unrouted_queues_wait_and_pull_queues_are_never_published(db, kafka, topic, start_relay):
    db.execute("SELECT relay.create_queue('work')")
    for queue in ("work", "x-unrouted", "w-routed"):
        send(db, queue, queue)
    start_relay({"queue": "w*", "topic": topic})
    wait_states(db, delivered=1, ready=2)
    assert payloads(kafka, topic) == ["w-routed"]


def test_many_queues_share_a_topic(db, kafka, topic, start_relay):
    db.execute(
        "INSERT INTO relay.outbox (queue, key, payload) SELECT 'q' || n % 50, n % 100, to_json(n) FROM generate_series(0, 19999) n"
    )
    start_relay({"queue": "*", "topic": topic})
    wait_drained(db)
    assert_complete(kafka, topic, 20_000)


def test_once_drains_what_is_due_and_fails_if_some_could_not_go(db, url, kafka, topic):
    settings = {"url": url, "RELAY_KAFKA_BOOTSTRAP_SERVERS": kafka.bootstrap, "RELAY_QUEUES": "*"}
    fill(db, topic, 9_999)
    db.execute("SELECT relay.send(%s, '9999', deliver_at => clock_timestamp() + '1 ms')", [topic])
    db.execute("SELECT relay.send(%s, '0', deliver_at => now() + '1 day')", [topic])
    cli("run", "--once", **settings)
    assert_complete(kafka, topic, 10_000)
    assert one(db, "SELECT count(*) FROM relay.relays") == 0

    send(db, "no-such-topic")
    send(db, topic)
    assert "queue=no-such-topic count=1" in cli("run", "--once", **settings, code=1)
    assert kafka.count(topic) == 10_001
    assert "cannot be reached" in cli(
        "run", "--once", **settings | {"RELAY_KAFKA_BOOTSTRAP_SERVERS": "127.0.0.1:1"}, code=1
    )


def test_sigterm_with_the_broker_silent_hands_back_the_leases_and_loses_nothing(db, kafka, topic, start_relay):
    with kafka_proxy(kafka) as proxy:
        daemon = start_relay(bootstrap=f"127.0.0.1:{proxy.port}")
        send(db, topic)
        wait_drained(db)
        proxy.refusing = True
        proxy.silence()
        fill(db, topic, 100)
        time.sleep(0.5)  # lets the batch get in flight
        assert daemon.stop(timeout=10) == 0
    assert (waiting(db), one(db, "SELECT count(*) FROM relay.lanes")) == (100, 0)


def test_sighup_reloads_the_routes_and_keeps_them_if_the_file_is_bad(db, kafka, topic, start_relay):
    daemon = start_relay("other")
    send(db, "new", 0)
    daemon.set_routes({"queue": "new", "topic": topic})
    daemon.process.send_signal(signal.SIGHUP)
    wait_drained(db)
    daemon.config.write_text("rutes: []")
    daemon.process.send_signal(signal.SIGHUP)
    wait_for(lambda: "config.rejected" in daemon.log)
    send(db, "new", 1)
    wait_drained(db)
    assert_complete(kafka, topic, 2)


def test_cloudevents_route(db, url, kafka, topic):
    id = send(db, topic, {"a": 1})
    cli("run", "--once", "-c", ROOT / "config/cloudevents.yaml", url=url, RELAY_KAFKA_BOOTSTRAP_SERVERS=kafka.bootstrap)
    [record] = kafka.read(topic)
    headers = {name: value.decode() for name, value in record.headers()}
    assert datetime.fromisoformat(headers.pop("ce_time")).tzinfo
    assert headers == {
        "ce_id": str(id),
        "ce_specversion": "1.0",
        "ce_source": "/shop",
        "ce_type": f"com.example.{topic}",
        "content-type": "application/json",
    }


def test_the_largest_message_goes_through(db, kafka, start_relay):
    topic = kafka.create_topic(config={"max.message.bytes": str(17 * 2**20)})
    db.execute("SELECT relay.set_max_message_bytes(16777216)")
    for payload in (b"a", b"b" * (2**24 - 1), b"c"):
        db.execute("SELECT relay.send(%s, payload_bytes => %b, key => 'k')", [topic, payload])
    start_relay()
    wait_drained(db)
    assert [(len(record.value()), record.value()[:1]) for record in kafka.read(topic)] == [
        (1, b"a"),
        (2**24 - 1, b"b"),
        (1, b"c"),
    ]
    assert states(db) == {"delivered": 3}


def test_librdkafka_sends_what_waited_for_a_flush_as_one_batch(kafka):
    """Key order rests on this, and librdkafka does not document it: one bad record must fail them all."""
    topic = kafka.create_topic(partitions=1, config={"cleanup.policy": "compact"})
    producer = Producer(producer_settings({"bootstrap.servers": kafka.bootstrap}))
    producer.list_topics(topic, timeout=10)
    errors = []
    for _ in range(20):
        for key in (None, *[b"k"] * 15_000):
            producer.produce(topic, b"x" * 40, key, 0, lambda error, _: errors.append(error is not None))
        producer.flush(10)
    assert (len(errors), errors.count(False), kafka.count(topic)) == (20 * 15_001, 0, 0)


def test_once_ends_under_quick_retries_and_fails_if_it_is_stopped(db, url, kafka, stack):
    fill(db, "not a topic!", 20_000)
    daemon = Relay(url, kafka.bootstrap, {"queue": "*", "retry": QUICK})
    stack.callback(daemon.close)
    assert "count=20000" in cli("run", "--once", "-c", daemon.config, code=1)
    join(db)
    waiter = stack.enter_context(Program(*daemon.command(), "--once"))
    wait_for(lambda: "relay.started" in waiter.log)
    assert waiter.stop() == 1
