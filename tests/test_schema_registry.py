"""The code of docs/schema-registry.md, on a real registry."""

from confluent_kafka import Producer

from helpers import rows, running, wait_drained
from manual import snippet
from stack.process import wait_for
from stack.registry import Registry


def test_avro_and_protobuf_reach_an_inbox(db, url, kafka, start_relay, stack, monkeypatch):
    registry = stack.enter_context(Registry())
    listening = [each.laddr.ip for each in registry.processes()[0].net_connections() if each.status == "LISTEN"]
    assert {address.removeprefix("::ffff:") for address in listening} == {"127.0.0.1"}
    environment = {"DATABASE_URL": url, "KAFKA_BOOTSTRAP_SERVERS": kafka.bootstrap, "SCHEMA_REGISTRY_URL": registry.url}
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    kafka.create_topics(["orders", "takings"], partitions=7)
    db.execute("CREATE TABLE booked_orders (id int, cents int); CREATE TABLE booked_takings (day text, units int)")
    page = {}
    for part in ("write_order =", "write_money =", "relay.Inbox("):
        exec(snippet("schema-registry.md", part), page)
    subjects = {f"{topic}-{part}" for topic in ("orders", "takings") for part in ("key", "value")}
    assert set(page["registry"].get_subjects()) == subjects

    start_relay()
    wait_drained(db)
    [relayed] = kafka.read("orders")
    direct = Producer(kafka.client_settings | {"partitioner": "murmur2_random"})
    key = page["write_id"](42, page["as_key"]("orders"))
    direct.produce(
        "orders", page["write_order"]({"cents": 1250}, page["as_value"]("orders")), key, headers=relayed.headers()
    )
    direct.flush()
    first, second = ((record.partition(), record.key(), record.value()) for record in kafka.read("orders"))
    assert first == second

    with running(page["inbox"]):
        wait_for(lambda: rows(db, "TABLE booked_takings"))
        kafka.wait_consumed("books", "orders")
    assert (rows(db, "TABLE booked_orders"), rows(db, "TABLE booked_takings")) == ([(42, 1250)], [("2027-1-6", 12)])
