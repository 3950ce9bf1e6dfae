"""The recipe of docs/leaving-debezium.md, against real Debezium."""

import pytest

from helpers import ROOT, one, wait_drained
from stack import debezium
from stack.process import wait_for

TABLE = "CREATE TABLE outboxevent (id uuid PRIMARY KEY, aggregatetype varchar(255), aggregateid varchar(255), type varchar(255), payload jsonb)"
WRITE = """
INSERT INTO outboxevent
SELECT gen_random_uuid(), %s, (ARRAY['order-', 'é "q" \\ /'])[1 + n %% 2] || n %% 20, 'Placed',
       CASE WHEN n %% 50 > 0 THEN jsonb_build_object('n', n, 'total', 1.10, 'text', E'é\\n"<') END
FROM generate_series(%s::int, %s::int) n
"""


@pytest.fixture(scope="module")
def connect_worker(kafka):
    with debezium.Debezium(kafka.bootstrap) as worker:
        yield worker


@pytest.mark.parametrize("converter", [debezium.STRINGS, debezium.JSON])
def test_the_same_rows_give_the_same_records(converter, db, url, kafka, connect_worker, start_relay):
    name = converter.rpartition(".")[2]
    topic = kafka.create_topic(f"outbox.event.{name}", partitions=7)
    settings = {f"{part}.converter": converter for part in ("key", "value")}
    settings |= {f"{part}.converter.schemas.enable": "false" for part in ("key", "value")}

    def write(first, last):
        with db.transaction():
            db.execute(WRITE, [name, first, last])
            db.execute("DELETE FROM outboxevent")

    def records():
        return [(r.partition(), r.key(), r.value(), dict(r.headers())["id"]) for r in kafka.read(topic)]

    db.execute(TABLE)
    debezium.create_slot(url)
    with connect_worker.connector(url, settings):
        write(1, 100)
        db.execute((ROOT / "examples/from_debezium.sql").read_text().replace("('StringConverter')", f"('{name}')"))
        write(101, 300)
        wait_for(lambda: kafka.count(topic) == 300)
    from_debezium = records()
    write(301, 400)
    assert one(db, "SELECT count(*) FROM relay.outbox") == 300
    start_relay("outbox.event.*")
    wait_drained(db)

    everything = records()
    assert len(everything) == 600
    assert len(set(everything)) == 400  # the 200 that both sent are alike in every part
    assert set(from_debezium) < set(everything)
