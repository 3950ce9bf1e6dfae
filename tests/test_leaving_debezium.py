"""The recipe of docs/leaving-debezium.md, against real Debezium."""

import pytest

from helpers import cli, one, wait_drained
from stack import debezium
from stack.debezium import BYTES, JSON, STRINGS
from stack.process import wait_for

TABLE = "CREATE TABLE outboxevent (id uuid PRIMARY KEY, aggregatetype varchar(255), aggregateid {}, type varchar(255), payload {})"
WRITE = """
INSERT INTO outboxevent
SELECT gen_random_uuid(), %s, {}, 'Placed', CASE WHEN n %% 50 > 0 THEN {} END FROM generate_series(%s::int, %s::int) n
"""
KEYS = {
    "varchar(255)": r"""(ARRAY['order-', 'é "q" \ /', E'😀\x1f\x7f\\u001f\t'])[1 + n %% 3] || n %% 20""",
    "bigint": "nullif(n %% 20, 0)",
    "bytea": "int4send(n %% 20)",
}
PAYLOADS = {
    "jsonb": r"""jsonb_build_object('n', n, 'total', 1.10, 'text', E'é\n"<' || repeat('😀', n %% 2))""",
    "bytea": r"'\x00ff'::bytea || sha512(int4send(n))",
}


@pytest.fixture(scope="module")
def connect_worker(kafka):
    with debezium.Debezium(kafka.bootstrap) as worker:
        yield worker


@pytest.mark.parametrize(
    ("key", "key_converter", "payload", "value_converter"),
    [
        ("varchar(255)", STRINGS, "jsonb", STRINGS),
        ("varchar(255)", JSON, "jsonb", JSON),
        ("bytea", "org.apache.kafka.connect.converters.ByteArrayConverter", "bytea", BYTES),
        ("bigint", JSON, "bytea", JSON),
    ],
    ids=lambda given: given.rpartition(".")[2],
)
def test_the_same_rows_give_the_same_records(
    key, key_converter, payload, value_converter, db, url, kafka, connect_worker, start_relay
):
    name = db.info.dbname
    topic = kafka.create_topic(f"outbox.event.{name}", partitions=7)
    settings = {"key.converter": key_converter, "value.converter": value_converter}
    settings |= {f"{part}.converter.schemas.enable": "false" for part in ("key", "value")}

    def write(first, last):
        with db.transaction():
            db.execute(WRITE.format(KEYS[key], PAYLOADS[payload]), [name, first, last])
            db.execute("DELETE FROM outboxevent")

    def records():
        return [(r.partition(), r.key(), r.value(), dict(r.headers())["id"]) for r in kafka.read(topic)]

    db.execute(TABLE.format(key, payload))
    debezium.create_slot(url)
    with connect_worker.connector(url, settings):
        write(1, 100)
        converters = ("--key-converter", key_converter, "--value-converter", value_converter, "--no-schemas")
        cli("adopt", "outboxevent", "--preset", "debezium", *converters, url=url)
        write(101, 300)
        wait_for(lambda: kafka.count(topic) == 300)
    from_debezium = records()
    write(301, 400)
    assert one(db, "SELECT count(*) FROM relay.outbox") == 300
    start_relay("outbox.event.*")
    wait_drained(db)

    everything = records()
    assert len(everything) == 600
    differing = [(a, b) for a in from_debezium for b in everything if a[3] == b[3] and a != b]
    assert differing[:3] == []
    assert len(set(everything)) == 400  # the 200 that both sent are alike in every part
    assert set(from_debezium) < set(everything)
