"""first_seen, is_newer and relay.Inbox."""

import json
import socket
import struct
import sys
import threading
import time
from datetime import timedelta

import psycopg
import pytest
from confluent_kafka import Producer

import relay
from helpers import cli, in_thread, one, problems, rows, running, states, wait_blocked, wait_drained
from stack import tools
from stack.process import Program, wait_for


@pytest.mark.parametrize("call", ["first_seen('s', 'id')", "is_newer('s', 'key', 5)"])
@pytest.mark.parametrize("ending", ["commit", "rollback"])
def test_a_second_caller_waits_for_the_first(db, connect, call, ending):
    first, second = connect(), connect()
    assert one(first, f"SELECT relay.{call}")
    asking = in_thread(one, second, f"SELECT relay.{call}")
    wait_blocked(db, second)
    getattr(first, ending)()
    assert asking.result() == (ending == "rollback")


def test_first_seen_is_by_scope_and_is_pruned_after_its_time(db):
    calls = ["'a', 1", "'a', '1'", "'b', 1, '1 ms'", "'a', gen_random_uuid()"]
    assert [one(db, f"SELECT relay.first_seen({call})") for call in calls] == [True, False, True, True]
    db.execute("SELECT pg_sleep(0.01); SELECT relay.prune()")
    assert rows(db, "SELECT scope, expires_at > now() + '7 days' FROM relay.seen") == [("a", True)] * 2
    with pytest.raises(psycopg.DataError, match="the id is null"):
        db.execute("SELECT relay.first_seen('a', NULL)")


def test_is_newer_takes_numbers_and_times(db):
    versions = ["9", "10", "'10'", "9.5", "10.5", "'2027-01-01 00:00:00.000001Z'", "timestamptz '2027-01-01 01:00+01'"]
    answers = [one(db, f"SELECT relay.is_newer('s', 'k', {version})") for version in versions]
    assert answers == [True, True, False, False, True, True, False]
    for bad in ("NULL", "'NaN'::numeric"):
        with pytest.raises(psycopg.DataError, match="the version is"):
            db.execute(f"SELECT relay.is_newer('s', 'k', {bad})")


@pytest.fixture
def produce(kafka, topic):
    producer = Producer(kafka.client_settings)

    def produce(*records, partition=0):
        """Each record is a number, which is also its id, or the arguments of Producer.produce."""
        for record in records:
            given = record if isinstance(record, dict) else {"value": str(record), "headers": {"id": str(record)}}
            producer.produce(topic, partition=partition, **given)
        producer.flush()

    return produce


@pytest.fixture
def new_inbox(db, url, kafka, topic):
    db.execute("CREATE TABLE effects (step serial, value text)")
    quick = {"auto.commit.interval.ms": 100, "heartbeat.interval.ms": 200}
    return lambda **options: relay.Inbox(url, kafka.client_settings | quick, group=topic, **options)


def record(tx, message):
    tx.execute("INSERT INTO effects (value) VALUES (%s)", [json.dumps(message.payload)])


def effects(db):
    return [json.loads(value) for (value,) in rows(db, "SELECT value FROM effects ORDER BY step")]


def committed(kafka, group):
    return {partition: offset for (_, partition), offset in kafka.committed(group, group).items()}


def test_duplicates_are_skipped_and_replies_commit_with_the_effect(db, kafka, topic, produce, new_inbox):
    inbox = new_inbox()

    @inbox.handler(topic, keep=timedelta(days=400), batch=500)
    async def handle(tx, message):
        await tx.execute("INSERT INTO effects (value) VALUES (%s)", [message.value.decode()])
        await relay.asend(tx, "replies", message.payload)

    produce(*range(1000), 5, 5, *range(900, 1100), 1099)
    with running(inbox):
        kafka.wait_consumed(topic, topic)
    assert (effects(db), states(db)) == (list(range(1100)), {"ready": 1100})
    assert one(db, "SELECT count(DISTINCT xmin::text) FROM effects") < 500
    assert one(db, "SELECT min(expires_at) > now() + '399 days' FROM relay.seen")


def test_dedupe_and_version(db, kafka, topic, produce, new_inbox):
    inbox = new_inbox()
    inbox.handler(topic, dedupe=lambda m: m.headers["request"], version=lambda m: int(m.headers["v"]))(record)
    events = [
        ("r1", "a", 2, "1"),
        ("r2", "a", 1, "2"),
        ("r1", "a", 3, "3"),
        ("r3", "b", 1, "4"),
        ("r4", "a", 9, None),
        ("r5", "a", 4, "6"),
    ]
    produce(*({"key": key, "value": value, "headers": {"request": r, "v": str(v)}} for r, key, v, value in events))
    with running(inbox):
        kafka.wait_consumed(topic, topic)
    assert effects(db) == [1, 4, None]


def test_a_failing_message_holds_only_its_partition_and_is_never_skipped(db, kafka, topic, produce, new_inbox):
    db.execute("ALTER TABLE effects ADD CONSTRAINT picky CHECK (value <> '700')")
    inbox = new_inbox()
    inbox.handler(topic)(record)
    produce(*range(3000))
    with running(inbox):
        wait_for(lambda: committed(kafka, topic) == {0: 700})
        produce(*range(3000, 3100))
        produce(-1, partition=1)
        wait_for(lambda: committed(kafka, topic) == {0: 700, 1: 1})
        db.execute("ALTER TABLE effects DROP CONSTRAINT picky")
        kafka.wait_consumed(topic, topic)
    assert effects(db) == [*range(700), -1, *range(700, 3100)]


def test_a_missing_id_is_a_clear_error_and_is_not_skipped(db, kafka, topic, produce, new_inbox, caplog):
    inbox = new_inbox()
    inbox.handler(topic)(record)
    produce(0, {"value": "1"}, 2)
    with running(inbox):
        wait_for(lambda: "offset=1" in caplog.text)
    assert "has no id header" in caplog.text
    assert (effects(db), committed(kafka, topic)) == ([0], {0: 1})


def test_other_producers_records(kafka, topic, produce, new_inbox):
    inbox, got = new_inbox(), []
    inbox.handler(topic, dedupe=lambda m: m.offset)(lambda tx, m: got.append((m.key, m.value, m.headers)))
    produce({}, {"key": b"\xff\0", "value": b"\xfe", "headers": [("a", None), ("b", "1"), ("b", "2"), ("c", b"\xff")]})
    with running(inbox):
        kafka.wait_consumed(topic, topic)
    assert got == [(None, None, {}), ("\\xff\\x00", b"\xfe", {"a": None, "b": "2", "c": "\\xff"})]


def test_a_retry_queue_takes_a_failing_message_and_it_takes_effect_once(db, kafka, topic, produce, new_inbox):
    db.execute("ALTER TABLE effects ADD CONSTRAINT picky CHECK (value NOT IN ('1', 'null'))")
    inbox = new_inbox()
    inbox.handler(topic, retry_queue="later", max_attempts=2, version=lambda m: m.offset)(record)
    with pytest.raises(relay.ConfigError, match="create_queue"):
        inbox.run()
    db.execute("SELECT relay.create_queue('later', retry_initial => '50 ms', retry_max => '50 ms')")
    produce(
        *({"key": str(value), "value": value, "headers": {"id": str(value)}} for value in ("0", "1", "1", None, "2"))
    )
    with running(inbox):
        kafka.wait_consumed(topic, topic)
        assert (effects(db), one(db, "SELECT count(*) FROM relay.outbox")) == ([0, 2], 3)
        db.execute("ALTER TABLE effects DROP CONSTRAINT picky")
        wait_drained(db)
    assert sorted(effects(db), key=str) == [0, 1, 2, None]


def test_rebalances_lose_nothing_even_while_a_partition_is_held(db, kafka, topic, produce, new_inbox):
    db.execute("ALTER TABLE effects ADD CONSTRAINT picky CHECK (value NOT IN ('300', '301', '302'))")
    first, second = new_inbox(), new_inbox()
    for inbox in (first, second):
        inbox.handler(topic)(record)

    def produce_to_all(start, stop):
        for partition in range(3):
            produce(*range(start + partition, stop, 3), partition=partition)

    def members():
        group = kafka.admin.describe_consumer_groups([topic])[topic].result()
        return sum(bool(member.assignment.topic_partitions) for member in group.members)

    produce_to_all(0, 3000)
    with running(first):
        wait_for(lambda: len(effects(db)) == 300)
        with running(second):
            wait_for(lambda: members() == 2)
            db.execute("ALTER TABLE effects DROP CONSTRAINT picky")
            produce_to_all(3000, 9000)
        produce_to_all(9000, 12_000)
        kafka.wait_consumed(topic, topic)
    for partition in range(3):
        assert [n for n in effects(db) if n % 3 == partition] == list(range(partition, 12_000, 3))


def test_each_message_has_its_own_transaction_and_a_hang_holds_only_its_partition(db, kafka, topic, produce, new_inbox):
    inbox, released = new_inbox(), threading.Event()
    inbox.handler(topic)(lambda tx, message: (message.partition and released.wait(60), record(tx, message)))
    produce(-1, partition=1)
    produce(*range(300))
    with running(inbox):
        wait_for(lambda: committed(kafka, topic) == {0: 300})
        released.set()
        kafka.wait_consumed(topic, topic)
    assert one(db, "SELECT count(DISTINCT xmin::text) FROM effects") == 301


def test_a_stuck_partition_shows_and_its_record_can_be_set_aside(db, url, kafka, topic, produce, new_inbox):
    db.execute("ALTER TABLE effects ADD CONSTRAINT picky CHECK (value <> '1')")
    inbox = new_inbox()
    inbox.handler(topic)(record)
    produce(0, 1, 2)
    skip = ("skip", "--group", topic, "--topic", topic, "--partition", 0, "--offset", 1)
    assert "no inbox of the group" in cli(*skip, url=url, code=2)
    with running(inbox):
        wait_for(lambda: "partition_stuck" in problems(db))
        said = cli("status", url=url, code=1, COLUMNS="400")
        assert all(part in said for part in (f"inbox {topic}", "picky", " ".join(map(str, skip))))
        cli(*skip, url=url)
        kafka.wait_consumed(topic, topic)
        assert (effects(db), states(db)) == ([0, 2], {"dead": 1})
        assert "CheckViolation" in one(db, "SELECT traceback FROM relay.messages")
        db.execute("ALTER TABLE effects DROP CONSTRAINT picky")
        cli("retry", "--state", "dead", "--yes", url=url)
        wait_drained(db)
    assert effects(db) == [0, 2, 1]


def test_a_missing_topic_and_a_record_that_loses_its_connection_show(db, topic, produce, new_inbox):
    inbox = new_inbox()
    inbox.handler(topic)(lambda tx, message: tx.execute("SELECT pg_terminate_backend(pg_backend_pid())"))
    inbox.handler("misspelt")(record)
    produce(0)
    with running(inbox):
        wait_for(lambda: set(problems(db)) == {"topic_unreadable", "partition_stuck"})


def test_forgotten_ids_are_handled_again_but_no_stale_version(db, url, kafka, topic, produce, new_inbox):
    inbox = new_inbox()
    inbox.handler(topic, version=lambda m: m.payload)(record)
    events = [{"key": key, "value": n, "headers": {"id": n}} for key, n in ("a1", "a2", "b3")]
    forget = ("forget", "--group", topic, "--topic", topic)
    with running(inbox):
        for command, expected in (
            (forget, "Would forget 3"),
            ((*forget, "--id", 3, "--yes"), "Forgot 1"),
            ((*forget, "--yes"), "Forgot 3"),
        ):
            produce(*events)
            kafka.wait_consumed(topic, topic)
            assert expected in cli(*command, url=url)
        produce(*events)
        kafka.wait_consumed(topic, topic)
    assert effects(db) == [1, 2, 3, 3, 2, 3]


def produce_with_a_header_name(kafka, topic, name):
    """Speaks Kafka's protocol itself, since every client would make the name valid."""
    record = bytes([0, 0, 0, 1, 2]) + b"0" + bytes([2, 2 * len(name)]) + name + bytes([1])
    now = int(time.time() * 1000)
    checked = struct.pack(">hiqqqhii", 0, 0, now, now, -1, -1, -1, 1) + bytes([2 * len(record)]) + record
    crc = 0xFFFFFFFF
    for byte in checked:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    batch = struct.pack(">qiibI", 0, len(checked) + 9, 0, 2, crc ^ 0xFFFFFFFF) + checked
    request = struct.pack(">hhihhhiih", 0, 3, 1, -1, -1, -1, 10_000, 1, len(topic)) + topic.encode()
    request += struct.pack(">iii", 1, 0, len(batch)) + batch
    with socket.create_connection(("127.0.0.1", kafka.brokers[0].port)) as link:
        link.sendall(struct.pack(">i", len(request)) + request)
        link.recv(1000)


READ_WHEN_WARM = """
import sys
from confluent_kafka import Consumer, TopicPartition
from relay.receivers import records
consumer = Consumer({"bootstrap.servers": sys.argv[1], "group.id": "warm"})
consumer.assign([TopicPartition(sys.argv[2], 0, 0)])
good, bad = consumer.poll(30), consumer.poll(30)
for record in [good] * 1000 + [bad]:
    sys._clear_type_cache()  # as a busy process does by itself
    message = records.read(record)
print(message.headers)
"""


def test_an_unreadable_header_name_does_not_crash_a_process_that_has_run_for_a_while(kafka, topic):
    for name in (b"a", b"\xff"):
        produce_with_a_header_name(kafka, topic, name)
    assert "not UTF-8" in tools.run(sys.executable, "-c", READ_WHEN_WARM, kafka.bootstrap, topic)


def test_unreadable_records_move_to_the_retry_queue(db, kafka, topic, new_inbox):
    db.execute("SELECT relay.create_queue('later', max_attempts => 1)")
    produce_with_a_header_name(kafka, topic, b"\xff")
    producer = Producer(kafka.client_settings | {"message.max.bytes": 2_000_000})
    for given in (
        {"value": b"x" * 1_010_000},
        {"value": b"0", "key": b"\xff" * 300},
        {"value": b"7", "headers": {"id": "7"}},
    ):
        producer.produce(topic, partition=0, **given)
        producer.flush()
    inbox = new_inbox()
    inbox.handler(topic, retry_queue="later", max_attempts=1)(record)
    with running(inbox):
        kafka.wait_consumed(topic, topic)
        wait_for(lambda: states(db) == {"dead": 3})
    assert effects(db) == [7]
    assert "not UTF-8" in one(db, "SELECT last_error FROM relay.messages ORDER BY seq")


@pytest.mark.parametrize("strategy", ["range", "cooperative-sticky"])
def test_a_topic_that_is_made_again_is_read_from_its_start(strategy, db, url, kafka, topic, produce, new_inbox):
    inbox = relay.Inbox(url, kafka.client_settings | {"partition.assignment.strategy": strategy}, group=topic)
    inbox.handler(topic)(record)
    produce(*range(50))
    with running(inbox):
        kafka.wait_consumed(topic, topic)
        kafka.admin.delete_topics([topic])[topic].result()
        wait_for(lambda: topic not in kafka.admin.list_topics().topics)
        kafka.create_topic(topic)
        producer = Producer(kafka.client_settings)
        for number in range(50, 200):
            producer.produce(topic, str(number), partition=0, headers={"id": str(number)})
        producer.flush()
        wait_for(lambda: len(effects(db)) >= 200)
    assert sorted(effects(db)) == list(range(200))


CRASHING = """
import os, sys, time, relay
url, bootstrap, topic = sys.argv[1:]
inbox = relay.Inbox(url, {"bootstrap.servers": bootstrap, "group.instance.id": "only"}, group=topic)
@inbox.handler(topic, retry_queue="later")
def handle(tx, message):
    time.sleep(0.5 if message.payload < 0 else 0.1 * (message.payload == 0))
    if message.payload == 0:
        os._exit(9)
    tx.execute("INSERT INTO effects (value) VALUES (%s)", [message.payload])
inbox.run()
"""


def test_a_record_that_ends_the_process_moves_to_the_retry_queue(db, url, kafka, topic, produce, new_inbox):
    db.execute("SELECT relay.create_queue('later'); SELECT relay.pause('later')")
    produce(*range(9))
    produce(-1, partition=1)
    with Program(sys.executable, "-c", CRASHING, url, kafka.bootstrap, topic) as program:
        wait_for(lambda: (program.is_running or program.start()) and len(effects(db)) == 9, timeout=120)
    assert "the process has ended 3 times" in one(db, "SELECT last_error FROM relay.messages")
