"""Binary keys and headers, from the sender to every kind of reader."""

import json
from random import Random

import psycopg
import pytest
from confluent_kafka import Producer
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

import relay
from helpers import QUICK, cli, one, rows, running, states, wait_drained, wait_states
from relay import keys, testing
from stack.process import wait_for

KEY, FORM = b"\0\xff", "bytes:00ff"  # FORM is also used as a text key, which has nothing to do with KEY
FORM_OF_FORM = f"bytes:{FORM.encode().hex()}"
PARTITIONS = """class Partitions { public static void main(String[] given) {
    for (int i = 1; i < given.length; i += 2) {
        var key = java.util.HexFormat.of().parseHex(given[i]);
        if ((org.apache.kafka.common.utils.Utils.murmur2(key) & 0x7fffffff) % 7 != Integer.parseInt(given[i + 1]))
            throw new Error(given[i]);
    }
} }"""


@pytest.fixture
def send(db):
    def send(*arguments, **options):
        with db.transaction():
            return relay.send(db, *arguments, **options)

    return send


def by_key(kafka, topic):
    found = {}
    for record in kafka.read(topic):
        found.setdefault(record.key(), []).append(record.value() and json.loads(record.value()))
    return found


def test_keys_and_headers_reach_kafka_as_java_would_place_them_and_replay_alike(db, url, kafka, start_relay, tmp_path):
    topic = kafka.create_topic(partitions=7)
    sent = [b"", b"\0", b"\xff" * 1024, "é".encode(), FORM.encode(), *(Random(n).randbytes(n) for n in range(1, 30))]
    with db.transaction():
        relay.send_many(db, [relay.Outgoing(topic, n, key, {"h": key, "t": True}) for n in range(3) for key in sent])
    db.execute(
        "SELECT relay.send(%s, '3', key_bytes => %s, headers => jsonb_build_object('h', jsonb_build_object('base64', encode(%s, 'base64'))))",
        [topic, sent[2], sent[2]],
    )
    start_relay(), start_relay()
    wait_drained(db)
    assert {key for (key,) in rows(db, "SELECT key_bytes FROM relay.messages")} == set(sent)
    cli("replay", "--queue", topic, "--yes", url=url)
    wait_drained(db)
    assert by_key(kafka, topic) == {key: [0, 1, 2] * 2 for key in sent} | {sent[2]: [0, 1, 2, 3] * 2}
    records = list(kafka.read(topic))
    assert all(dict(record.headers())["h"] == record.key() for record in records)
    (program := tmp_path / "Partitions.java").write_text(PARTITIONS)
    kafka.run_java(program, *(part for record in records for part in (record.key().hex(), record.partition())))


def test_a_rejected_binary_key_is_held_and_no_other(db, url, kafka, send, start_relay):
    topic = kafka.create_topic(config={"max.message.bytes": "1000"})
    large = "x" * 2000
    send(topic, large, key=KEY)
    send(topic, large, key="é".encode())
    daemon = start_relay({"queue": "*", "retry": QUICK})
    wait_states(db, retrying=2)
    for turn in range(2):  # also by a relay that finds the failures there
        for key in (KEY, "é", FORM):
            send(topic, turn, key=key)
        wait_for(lambda turn=turn: states(db).get("delivered") == turn + 1)
        daemon.stop()
        daemon = start_relay({"queue": "*", "retry": QUICK})
    assert by_key(kafka, topic) == {FORM.encode(): [0, 1]}
    assert f"Key '{FORM}'" in cli("status", url=url, code=1, COLUMNS="400")
    kafka.configure_topic(topic, "max.message.bytes", 10_000)
    wait_drained(db)
    assert by_key(kafka, topic) == {KEY: [large, 0, 1], "é".encode(): [large, 0, 1], FORM.encode(): [0, 1]}


def test_the_commands_tell_a_binary_key_from_a_text_that_looks_like_it(db, url, kafka, send, start_relay):
    topic = kafka.create_topic(config={"cleanup.policy": "compact"})
    first = send("elsewhere", "binary", key=KEY)
    send("elsewhere", "text", key=FORM)
    assert [message["key"] for message in json.loads(cli("list", "--json", url=url))] == [FORM, FORM_OF_FORM]
    cli("discard", "--key", FORM, "--yes", url=url)
    assert rows(db, "SELECT id FROM relay.messages WHERE state = 'dead'") == [(first,)]
    cli("retry", "--key", FORM, "--yes", url=url)
    for key in (FORM, FORM_OF_FORM):
        cli("move", "--key", key, "--to", topic, "--yes", url=url)
    start_relay()
    wait_drained(db)
    send(topic, "newer text", key=FORM)
    wait_drained(db)
    assert "Replayed 1" in cli("replay", "--id", first, "--yes", url=url)  # it is still its key's newest
    wait_drained(db)

    for key in (keys.version_keys(KEY)[0], keys.version_keys(FORM.encode())[0]):
        db.execute("SELECT relay.is_newer('s', %s, 1)", [key])
    cli("purge", "--queue", topic, "--key", FORM, "--tombstone", "--versions", "s", "--yes", url=url)
    assert by_key(kafka, topic) == {KEY: ["binary", "binary", None], FORM.encode(): ["text", "newer text"]}
    assert rows(db, "SELECT key, key_bytes FROM relay.messages") == [(FORM, None)] * 2
    assert rows(db, "SELECT key FROM relay.versions") == [(FORM_OF_FORM,)]


def test_a_record_has_one_id_header_which_is_the_messages_id(db, kafka, topic, send, start_relay):
    other = kafka.create_topic()
    ids = [str(send(queue, 1, headers={"id": "own", "a": "id"})).encode() for queue in (topic, other)]
    start_relay({"queue": topic, "headers": {"id": "route"}}, {"queue": other, "id_header": "message-id"})
    wait_drained(db)
    assert [record.headers() for queue in (topic, other) for record in kafka.read(queue)] == [
        [("a", b"id"), ("id", ids[0])],
        [("a", b"id"), ("id", b"own"), ("message-id", ids[1])],
    ]


def test_a_pull_queue_keeps_a_binary_keys_order_and_bytes(db, url, send):
    db.execute("SELECT relay.create_queue('q')")
    for number, key in enumerate((KEY, KEY, "é", "é".encode())):
        send("q", number, key=key, headers={"h": KEY})
    with db.transaction(force_rollback=True):
        assert rows(db, "SELECT payload, key, key_bytes FROM relay.receive('q', 9)") == [(0, FORM, KEY), (2, "é", None)]
    worker, got = relay.Worker(url), {}
    worker.handler("q")(lambda _, m: got.update({m.payload: (m.key, m.key_bytes, m.headers["h"])}))
    testing.drain(worker)
    assert got == dict(enumerate([(FORM, KEY, KEY)] * 2 + [("é", "é".encode(), KEY)] * 2))
    testing.assert_sent(db, "q", key=KEY, count=2)
    testing.assert_sent(db, "q", key="é", count=2)
    testing.assert_not_sent(db, "q", key=FORM)


def test_an_inbox_has_the_bytes_also_from_its_retry_queue(db, url, kafka, topic):
    db.execute("SELECT relay.create_queue('again')")
    producer = Producer(kafka.client_settings)
    producer.produce(topic, b"1", KEY, headers={"id": "1", "h": KEY, "t": "\\xff", "n": None})
    producer.flush()
    inbox, got = relay.Inbox(url, kafka.client_settings, group=topic), []

    @inbox.handler(topic, retry_queue="again", max_attempts=1)
    def handle(_, message):
        got.append((message.key, message.key_bytes, message.headers, message.header_bytes))
        assert len(got) > 1

    with running(inbox):
        wait_states(db, delivered=1)
    texts, raw = (
        {"id": "1", "h": "\\x00\\xff", "t": "\\xff", "n": None},
        {"id": b"1", "h": KEY, "t": b"\\xff", "n": None},
    )
    assert got == [("\\x00\\xff", KEY, texts, raw)] * 2
    assert "Purged 1" in cli("purge", "--key", FORM, "--yes", url=url)


def test_an_inbox_keeps_each_keys_version_apart_and_knows_those_of_the_first_release(db, url, kafka, topic):
    db.execute("SELECT relay.is_newer(%s, %s, 5)", [f"{topic}/{topic}", "\\xfe"])
    sent = [(b"\xff", 9), (b"\\xff", 8), (b"bytes:ff", 7), (b"\xff", 6), (b"\xfe", 4), (b"\xfe", 6), (b"\xfd" * 999, 1)]
    producer = Producer(kafka.client_settings)
    for id, (key, version) in enumerate(sent):
        producer.produce(topic, str(version), key, partition=0, headers={"id": str(id)})
    producer.flush()
    inbox, got = relay.Inbox(url, kafka.client_settings, group=topic), []
    inbox.handler(topic, version=lambda m: m.payload)(lambda _, m: got.append((m.key_bytes, m.payload)))
    with running(inbox):
        wait_for(lambda: sent[-1] in got)
    assert got == sent[:3] + sent[5:]


def test_an_edit_of_either_column_replaces_the_key(db, send):
    send("q", 1, key=KEY)
    for edit, expected in (
        ("payload = '2'", (FORM, KEY, 3)),
        ("key_bytes = '\\xfe'", ("bytes:fe", b"\xfe", 2)),
        ("key = 'text'", ("text", None, 5)),
        ("key_bytes = '\\x00ff'", (FORM, KEY, 3)),
        ("key_bytes = NULL", (None, None, 1)),
    ):
        assert rows(db, f"UPDATE relay.outbox SET {edit} RETURNING key, key_bytes, size") == [expected]


def test_no_call_of_send_or_cancel_is_ambiguous(db):
    id = "'0b0c7c2e-5d1c-4a35-9d0e-3f6f0c1d2a77'"
    for payload in ("'1'", "'1'::text", "'1'::varchar", "'1'::json", "'1'::jsonb"):
        positional = ["'q'", payload, "'k'", "'{}'", "NULL", id, "NULL", "false"]
        for count in range(3, len(positional) + 1):
            db.execute(f"SELECT relay.send({', '.join(positional[:count])})")
        for rest in ("", ", NULL", ", key => 'k'"):
            db.execute(f"SELECT relay.send('q', {payload}{rest})")
        for rest in ("", ", key => NULL", ", headers => '{}'"):
            db.execute(f"SELECT relay.send('binary', {payload}, key_bytes => 'k'{rest})")
    for rest in ("tombstone => true", "payload_bytes => ''", "payload => NULL, tombstone => true", "payload => '1'"):
        db.execute(f"SELECT relay.send('q', key => 'k', {rest}), relay.send('binary', key_bytes => 'k', {rest})")
    assert rows(db, "SELECT DISTINCT queue, key_bytes FROM relay.outbox ORDER BY 1") == [("binary", b"k"), ("q", None)]
    for arguments in (id, f"{id}, 'q'", f"{id}, 'q', 'k'", "NULL, 'q', 'k'", "queue => 'q', key_bytes => 'k'"):
        assert one(db, f"SELECT relay.cancel({arguments})") == 0


@pytest.mark.parametrize("encoding", ["UTF8", "LATIN1", "SQL_ASCII"])
def test_the_key_that_is_shown_selects_its_message_and_no_other(encoding, new_database):
    some_key = st.binary(max_size=3) | st.text(max_size=2).map(str.encode)

    @settings(max_examples=40, suppress_health_check=list(HealthCheck))
    @given(st.sets(some_key, max_size=4))
    @example({KEY, FORM.encode(), FORM_OF_FORM.encode(), b"bytes:00FF", b"bytes:", "€".encode(), "é".encode()})
    def check(sent):
        with db.transaction(force_rollback=True):
            relay.send_many(db, [relay.Outgoing("q", 1, key) for key in sent])
            for shown, key in rows(db, "SELECT relay.shown_key(key, key_bytes), key_bytes FROM relay.outbox"):
                assert (keys.from_hex_form(shown) or shown.encode()) == key
                selection = json.dumps({"key": shown}, ensure_ascii=False)
                assert rows(db, "SELECT key_bytes FROM relay.find(%s)", selection) == [(key,)]

    with psycopg.connect(new_database(encoding=encoding), autocommit=True, client_encoding="UTF8") as db:
        check()
