"""A route with `delivery: exactly-once` repeats nothing, whatever happens between Kafka's commit and PostgreSQL's."""

import json
from contextlib import closing
from datetime import timedelta
from functools import partial

import pytest
from confluent_kafka.admin import NewTopic

from helpers import (
    QUICK,
    Traffic,
    assert_complete,
    cli,
    fill,
    join,
    kafka_proxy,
    one,
    payloads,
    problems,
    rows,
    send,
    states,
    wait_drained,
    wait_states,
)
from relay.kafka.producer import Throttle
from relay.kafka.transaction import TransactionalProducer
from relay.store import transactions
from relay.store.connection import Direct
from relay.store.recording import Receipt
from stack import tools
from stack.kafka import Kafka
from stack.late_proxy import Hold, LateProxy, Request
from stack.postgres import Postgres, sql
from stack.process import wait_for
from stack.proxy import Proxy

ONCE = {"queue": "*", "delivery": "exactly-once", "retry": QUICK}
COMPACTED = {"cleanup.policy": "compact"}


@pytest.fixture
def proxy(kafka):
    with kafka_proxy(kafka, LateProxy) as proxy:
        yield proxy


def through(proxy):
    return f"127.0.0.1:{proxy.port}"


def caught(proxy, kind, cuts_sender=False):
    return proxy.hold(Hold(kind, cuts_sender))


def deliver(hold):
    hold.is_released.set()
    assert hold.is_delivered.wait(30)


def ids(db):
    return {id for (id,) in rows(db, "SELECT id FROM relay.transactional_ids")}


def test_the_mode_follows_the_topic_unless_the_route_says(db, url, kafka, start_relay):
    plain, asked = kafka.create_topic(), kafka.create_topic()
    compacted, declined = kafka.create_topic(config=COMPACTED), kafka.create_topic(config=COMPACTED)
    for topic in (plain, asked, compacted, declined):
        fill(db, topic, 100)
    daemon = start_relay(ONCE | {"queue": asked}, {"queue": declined, "delivery": "at-least-once"}, "*")
    wait_drained(db)
    expected = {
        plain: ("at-least-once", f"topic {plain} is not compacted"),
        asked: ("exactly-once", "its route says so"),
        compacted: ("exactly-once", f"topic {compacted} is compacted"),
        declined: ("at-least-once", "its route says so"),
    }
    shown = json.loads(cli("status", "--json", url=url))["queues"]
    assert {each["queue"]: (each["delivery"], each["delivery_reason"]) for each in shown} == expected
    checked = cli("check", "-c", daemon.config, COLUMNS="200")
    assert "the relay may use them" in checked
    for topic, (delivery, reason) in expected.items():
        assert f"{delivery}: {reason}" in checked
        assert_complete(kafka, topic, 100)
        assert (kafka.count(topic) > 100) == (delivery == "exactly-once")  # a commit takes an offset


def test_a_topic_that_becomes_compacted_under_traffic(db, url, kafka, topic, start_relay):
    start_relay()
    with Traffic(url, topic) as traffic:
        traffic.let_pass()
        kafka.configure_topic(topic, "cleanup.policy", "compact,delete")
        wait_for(lambda: ids(db))
        traffic.let_pass()
    wait_drained(db)
    assert_complete(kafka, topic, traffic.sent)


@pytest.mark.parametrize("cuts_sender", [True, False], ids=["cut", "silent"])
@pytest.mark.parametrize(
    "kind", [kind for kind in Request if kind is not Request.init_producer_id], ids=lambda k: k.name
)
def test_a_request_that_arrives_after_the_relay_has_gone_on(
    kind, cuts_sender, db, url, kafka, topic, proxy, start_relay
):
    start_relay(ONCE, bootstrap=through(proxy))
    with Traffic(url, topic) as traffic:
        traffic.let_pass(100)
        hold = caught(proxy, kind, cuts_sender)
        assert hold.is_caught.wait(30)
        goal = traffic.sent + 100
        wait_for(lambda: states(db).get("delivered", 0) > goal, every=0.2)
        deliver(hold)
        traffic.let_pass(100)
    wait_drained(db)
    assert_complete(kafka, topic, traffic.sent)


def test_a_late_fence_only_costs_a_transaction(db, url, kafka, topic, proxy, start_relay):
    hold = caught(proxy, Request.init_producer_id, cuts_sender=True)
    start_relay(ONCE, bootstrap=through(proxy))
    with Traffic(url, topic) as traffic:
        wait_for(lambda: states(db).get("delivered"))
        deliver(hold)
        traffic.let_pass()
    wait_drained(db)
    assert_complete(kafka, topic, traffic.sent)


def test_librdkafka_logs_a_lost_connection(kafka, topic, proxy):
    """The relay replaces a producer that may have repeated a request, and has no other way to know."""
    with closing(TransactionalProducer({"bootstrap.servers": through(proxy)}, topic, 20, Throttle())) as producer:
        producer.fence(30)
        for is_cut in (False, True):
            producer.begin()
            producer.client.produce(topic, b"0")
            if is_cut:
                caught(proxy, Request.end_txn, cuts_sender=True)
            producer.client.commit_transaction(20)
            assert producer.may_have_strays == is_cut


@pytest.mark.parametrize("fault", ["kill", "freeze"])
@pytest.mark.parametrize("is_committed", [True, False], ids=["committed", "open"])
def test_who_takes_over_learns_the_outcome(is_committed, fault, db, kafka, topic, proxy, start_relay):
    victim = start_relay(ONCE, bootstrap=through(proxy), lease="2s")
    hold = caught(proxy, Request.end_txn)
    fill(db, topic, 100)
    assert hold.is_caught.wait(30)
    getattr(victim, fault)()
    if is_committed:
        deliver(hold)
    fill(db, topic, 100, start=100)
    heir = start_relay(ONCE, lease="2s")
    wait_drained(db)
    assert f"committed={is_committed}".lower() in heir.log.lower()
    if not is_committed:
        deliver(hold)
    if fault == "freeze":
        victim.thaw()
        wait_for(lambda: one(db, "SELECT count(*) FROM relay.relays") == 2)
    fill(db, topic, 100, start=200)
    wait_drained(db)
    assert_complete(kafka, topic, 300)
    assert one(db, "SELECT count(*) FROM relay.pending_receipts") == 0


def test_postgresql_crashes_between_the_two_commits(kafka, topic, proxy, start_relay):
    with Postgres() as postgres:
        url = postgres.create_database()
        start_relay(ONCE, url=url, bootstrap=through(proxy), lease="2s")
        hold = caught(proxy, Request.end_txn)
        sql(url, f"SELECT relay.send('{topic}', n::text::jsonb, 'k') FROM generate_series(0, 99) n")
        assert hold.is_caught.wait(30)
        postgres.kill()
        deliver(hold)
        postgres.start()
        wait_for(lambda: sql(url, "SELECT count(*) FROM relay.outbox") == [(0,)])
    assert_complete(kafka, topic, 100)


def test_a_doubt_that_kafka_cannot_settle_can_be_given_up(db, kafka, topic, proxy, start_relay):
    victim = start_relay(ONCE, bootstrap=through(proxy), lease="1s")
    hold = caught(proxy, Request.end_txn)
    fill(db, topic, 100)
    assert hold.is_caught.wait(30)
    victim.kill()
    [id] = ids(db)
    db.execute("UPDATE relay.transactional_ids SET cluster = 'since-destroyed'")
    start_relay(ONCE)
    wait_for(lambda: {"in_doubt", "transaction_unknown"} <= set(problems(db)))
    assert states(db) == {"ready": 100}
    db.execute("SELECT relay.give_up_transaction(%s)", [id])
    wait_drained(db)
    assert_complete(kafka, topic, 100)


def test_an_operator_cannot_renumber_what_may_have_been_committed(db, url, topic, proxy, start_relay):
    victim = start_relay(ONCE, bootstrap=through(proxy), lease="8s")
    hold = caught(proxy, Request.end_txn)
    send(db, topic)
    assert hold.is_caught.wait(30)
    victim.kill()
    cli("discard", "--id", send(db, "unrelated"), "--yes", url=url)
    assert "may have delivered some of these" in cli("discard", "--queue", topic, "--yes", url=url, code=2)
    cli("purge", "--queue", topic, "--yes", url=url)
    start_relay(ONCE)  # which resolves the doubt, though the queue is empty
    wait_for(lambda: not rows(db, "SELECT FROM relay.pending_receipts"))


def test_the_outcome_is_known_after_one_of_the_topics_is_deleted(db, kafka, proxy, start_relay):
    doomed, kept = sorted(kafka.create_topic() for _ in range(2))
    victim = start_relay(ONCE, bootstrap=through(proxy), lease="1s")
    for topic in (doomed, kept):
        send(db, topic, 0)
    wait_drained(db)
    hold = caught(proxy, Request.end_txn)
    db.execute("SELECT relay.send(%s, '1'), relay.send(%s, '1')", [doomed, kept])
    assert hold.is_caught.wait(30)
    victim.kill()
    deliver(hold)
    kafka.admin.delete_topics([doomed])[doomed].result()
    start_relay(ONCE)
    wait_drained(db)
    assert_complete(kafka, kept, 2)


def test_a_pending_receipt_that_was_dropped_cannot_be_written_late(db):
    me, caller = join(db), Direct(db)
    id, group = transactions.claim_id(caller, me, "cluster", "prefix.", None)
    receipts = [Receipt("q", [(1, 1)], timedelta(hours=1))]
    transactions.drop_pending(caller, me, id, 1)
    assert not transactions.write_pending(caller, me, id, group, ["t"], 1, receipts)
    assert transactions.write_pending(caller, me, id, group, ["t"], 2, receipts)


def test_a_rejected_message_holds_only_its_key(db, kafka, topic, start_relay):
    """Compression keeps the relay from knowing beforehand, so Kafka fails the whole transaction."""
    small = kafka.create_topic(partitions=1, config={"max.message.bytes": "4000"})
    noise = one(db, "SELECT string_agg(md5(n::text), '') FROM generate_series(1, 1000) n")
    for queue in (topic, small):
        fill(db, queue, 200)
    bad = send(db, small, noise, "bad")
    send(db, small, "behind", "bad")
    for queue in (topic, small):
        fill(db, queue, 200, start=200)
    start_relay(ONCE, kafka={"compression.type": "lz4"})
    wait_states(db, delivered=800, retrying=1, blocked=1)
    assert rows(db, "SELECT id FROM relay.messages WHERE attempts > 0") == [(bad,)]
    db.execute("DELETE FROM relay.outbox WHERE key = 'bad' AND id <> %s", [bad])
    db.execute("DELETE FROM relay.outbox WHERE id = %s", [bad])
    wait_drained(db)
    for queue in (topic, small):
        assert_complete(kafka, queue, 400)


def test_a_certain_rejection_costs_no_transaction(db, kafka, start_relay):
    topic = kafka.create_topic(partitions=1, config=COMPACTED | {"max.message.bytes": "4000"})
    send(db, topic, "no key")
    send(db, topic, "x" * 5000, "large")
    fill(db, topic, 500)
    start_relay({"queue": "*", "retry": QUICK | {"max_attempts": 2}})
    wait_states(db, delivered=500, dead=2)
    errors = [error for (error,) in rows(db, "SELECT last_error FROM relay.messages WHERE state = 'dead' ORDER BY seq")]
    assert "without a key" in errors[0]
    assert "max.message.bytes is 4000" in errors[1]
    assert len(list(kafka.read(topic, isolation="read_uncommitted"))) == 500


def test_a_topic_that_takes_nothing_holds_only_its_queue(db, url, kafka, topic, start_relay, stack):
    # Records take 100 ms to arrive, and so are too old. The broker's own markers must not be, or it never ends the abort.
    sick = kafka.create_topic(config={"message.timestamp.before.max.ms": "90"})
    distant = stack.enter_context(kafka_proxy(kafka, partial(Proxy, round_trip=0.2)))
    start_relay(ONCE, bootstrap=through(distant))
    fill(db, sick, 100)
    fill(db, "missing", 1)
    with Traffic(url, topic) as traffic:
        wait_for(lambda: one(db, "SELECT max(attempts) FROM relay.outbox WHERE queue = %s", sick) > 2)
        traffic.let_pass()
    wait_for(lambda: not one(db, "SELECT count(*) FROM relay.outbox WHERE queue = %s", topic))
    assert one(db, "SELECT max(attempts) FROM relay.messages WHERE queue = %s", topic) == 0
    kafka.configure_topic(sick, "message.timestamp.before.max.ms", 10**9)
    wait_drained(db, left=1)
    assert_complete(kafka, topic, traffic.sent)
    assert_complete(kafka, sick, 100)


def test_an_offline_partition_or_too_few_replicas_hold_only_their_messages(db, url, start_relay):
    with Kafka(3) as kafka:
        healthy, half = (kafka.create_topic(on=on, config={"min.insync.replicas": "1"}) for on in ([1, 2], [1, 3]))
        strict = NewTopic("strict", 12, replica_assignment=[[1, 3]] * 12, config={"min.insync.replicas": "2"})
        kafka.admin.create_topics([strict])["strict"].result()
        start_relay(ONCE, bootstrap=kafka.bootstrap)
        with Traffic(url, healthy) as flowing, Traffic(url, half) as halved, Traffic(url, "strict") as stopped:
            wait_for(lambda: states(db).get("delivered", 0) > 500)
            kafka.brokers[2].kill()
            failing = "SELECT count(*) FROM relay.outbox WHERE queue = 'strict' AND attempts > 3"
            wait_for(lambda: one(db, failing) == 12, every=0.2)
            goal = flowing.sent + 100
            delivered = "SELECT count(*) FROM relay.messages WHERE queue = %s AND state = 'delivered'"
            wait_for(lambda: one(db, delivered, healthy) > goal, every=0.2)
            assert len(ids(db)) <= 6  # two stuck on each topic, and two that work
        kafka.brokers[2].start()
        wait_drained(db)
        for topic, traffic in ((healthy, flowing), (half, halved), ("strict", stopped)):
            assert_complete(kafka, topic, traffic.sent)


def test_relays_that_come_and_go_use_the_same_ids(db, kafka, topic, start_relay):
    for number, ending in enumerate(("stop", "kill", "stop", "kill")):
        daemon = start_relay(ONCE, lease="1s")
        send(db, topic, number, "k")
        wait_drained(db)
        getattr(daemon, ending)()
    assert len(ids(db)) == 1
    assert_complete(kafka, topic, 4)


def test_a_restored_copy_has_ids_of_its_own(db, url, postgres, new_database, kafka, topic, start_relay):
    daemon = start_relay(ONCE)
    send(db, topic, 0)
    wait_drained(db)
    daemon.stop()
    copy = new_database(migrated=False)
    tools.run(postgres.bin / "psql", copy, "-v", "ON_ERROR_STOP=1", input=postgres.tool("pg_dump", url))
    start_relay(ONCE, url=copy)
    sql(copy, f"SELECT relay.send('{topic}', '1')")
    wait_for(lambda: sql(copy, "SELECT count(*) FROM relay.outbox") == [(0,)])
    [(used,)] = sql(copy, "SELECT id FROM relay.transactional_ids WHERE relay IN (SELECT id FROM relay.relays)")
    assert used not in ids(db)
    assert sorted(payloads(kafka, topic)) == [0, 1]


def test_one_broker_with_the_default_transaction_log(db, url, start_relay):
    with Kafka(settings={"transaction.state.log.replication.factor": 3}) as kafka:
        plain, compacted = kafka.create_topic(), kafka.create_topic(config=COMPACTED)
        for topic in (plain, compacted):
            fill(db, topic, 10)
        daemon = start_relay(plain, compacted, bootstrap=kafka.bootstrap)
        wait_drained(db, left=10)
        fix = "transaction.state.log.replication.factor"
        assert fix in cli("check", "-c", daemon.config, code=1, COLUMNS="400")
        wait_for(lambda: "topic_unavailable" in problems(db))
        assert fix in cli("status", url=url, code=1, COLUMNS="400")
        assert kafka.count(compacted) == 0
