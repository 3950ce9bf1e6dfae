"""Where logical decoding goes wrong for the unwary, on the oldest and the newest PostgreSQL, the newest over TLS."""

import shutil
import time

import psycopg
import pytest
import trustme

from helpers import capture_from_log, changes, cli, one, problems, rows
from stack.postgres import Postgres, sql
from stack.process import UNPRIVILEGED, wait_for


@pytest.fixture(scope="module", params=[14, 18])
def postgres(request):
    server = Postgres(request.param, fsync="off", wal_level="logical")
    if request.param == 18:
        pem = server.folder / "server.pem"
        trustme.CA().issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
        pem.chmod(0o600)
        if UNPRIVILEGED:
            shutil.chown(pem, UNPRIVILEGED["user"])
        server.settings |= {"ssl": "on", "ssl_cert_file": pem, "ssl_key_file": pem}
    with server:
        server.create_database("migrated")
        yield server


def is_18(db):
    return db.info.server_version >= 180000


def status_text(db):
    return one(db, "SELECT relay.status()::text")


def test_no_capture_makes_an_update_fail(db, url):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, a int, twice int GENERATED ALWAYS AS (2 * a) STORED)")
    db.execute("CREATE TABLE keyless (a int); CREATE TABLE u (id int PRIMARY KEY, a int)")
    refused = [("keyless", "a", "no primary key")]
    if is_18(db):
        db.execute("CREATE TABLE v (id int PRIMARY KEY, a int, virtual int GENERATED ALWAYS AS (a))")
        for call in ("capture('v', 'q', '{virtual}')", "adopt_table('v', 'q', 'a', 'virtual')"):
            with pytest.raises(psycopg.DataError, match="virtual generated"):
                db.execute(f"SELECT relay.{call}")
        db.execute("CREATE PUBLICATION theirs FOR TABLE u (id)")
        refused += [("v", "a", "virtual generated column"), ("u", "a", "column list")]
    else:
        refused += [("t", "twice", "generated")]
    for table, columns, cause in refused:
        with pytest.raises(psycopg.DataError, match=cause):
            capture_from_log(url, table, "q", columns)
    assert rows(db, "SELECT * FROM pg_replication_slots") == []
    capture_from_log(url, "t", "q", "a,twice" if is_18(db) else "a")
    for table in {"t", *(table for table, _, _ in refused)}:
        values = "(a) VALUES (1)" if table == "keyless" else "(id, a) VALUES (1, 1)"
        db.execute(f"INSERT INTO {table} {values}; UPDATE {table} SET a = 2; DELETE FROM {table}")


def test_large_values_copy_a_huge_transaction_and_an_idle_slot(postgres, db, url, kafka, topic, start_relay):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, n int, big text); ALTER TABLE t ALTER big SET STORAGE EXTERNAL")
    capture_from_log(url, "t", topic, "n,big")
    start_relay(lease="2s")
    big = "x" * 100_000
    db.execute("INSERT INTO t VALUES (0, 0, %s)", [big])
    db.execute("UPDATE t SET n = 1")
    assert changes(kafka, topic, 2)[1] == ("0", "update", {"n": 1, "big": big})
    assert one(db, "SELECT ssl FROM pg_stat_ssl JOIN pg_stat_replication USING (pid)") == is_18(db)

    with db.cursor().copy("COPY t (id) FROM STDIN") as copy:
        copy.write("".join(f"{id}\n" for id in range(1, 30_001)))
    wait_for(lambda: kafka.count(topic) >= 30_002)
    headers = [dict(record.headers()) for record in kafka.read(topic)]
    assert len({each["id"] for each in headers}) == len({each["version"] for each in headers}) == 30_002

    sql(postgres.url(), "CREATE TABLE elsewhere AS SELECT generate_series(1, 10000); DROP TABLE elsewhere")
    written, reader = one(db, "SELECT pg_current_wal_lsn()"), one(db, "SELECT active_pid FROM pg_replication_slots")
    wait_for(lambda: one(db, "SELECT confirmed_flush_lsn >= %s FROM pg_replication_slots", written))
    time.sleep(3.5)  # past wal_sender_timeout
    assert one(db, "SELECT active_pid FROM pg_replication_slots") == reader


def test_partitions_key_changes_truncate_and_changed_columns(db, url, kafka, start_relay):
    parted, plain = kafka.create_topic(), kafka.create_topic()
    db.execute("CREATE TABLE p (id int PRIMARY KEY, a text) PARTITION BY RANGE (id)")
    db.execute("CREATE TABLE low PARTITION OF p FOR VALUES FROM (0) TO (10)")
    db.execute("CREATE TABLE high (a text, id int NOT NULL); ALTER TABLE p ATTACH PARTITION high DEFAULT")
    db.execute("CREATE TABLE t (junk int, id int PRIMARY KEY, name text, other text)")
    capture_from_log(url, "p", parted, "a")
    capture_from_log(url, "t", plain, "name,other")
    db.execute("INSERT INTO p VALUES (1, 'x'); UPDATE p SET id = 2; UPDATE p SET id = 20; UPDATE p SET a = 'y'")
    with pytest.raises(psycopg.Error, match="TRUNCATE would remove"):
        db.execute("TRUNCATE low")
    # The relay meets all of this only afterwards.
    db.execute("INSERT INTO t VALUES (0, 1, 'public', 'o')")
    db.execute("ALTER TABLE t RENAME name TO old; ALTER TABLE t ADD name text DEFAULT 'private'; UPDATE t SET junk = 1")
    db.execute("ALTER TABLE t DROP junk; UPDATE t SET other = 'p'")
    db.execute("ALTER TABLE t DROP other; UPDATE t SET old = 'still public'")
    start_relay()
    assert [change[:2] for change in changes(kafka, parted, 6)] == [
        *(("1", "insert"), ("1", "delete"), ("2", "insert"), ("2", "delete"), ("20", "insert"), ("20", "update"))
    ]
    assert [payload for _, _, payload in changes(kafka, plain, 4)] == [{"name": "public"}] * 3 + [
        {"name": "still public"}
    ]
    assert "a captured column has been dropped" in status_text(db)
    capture_from_log(url, "t", plain, "old")
    db.execute("TRUNCATE t; ALTER TABLE p DETACH PARTITION low")
    wait_for(lambda: "was truncated" in status_text(db))
    assert "its partitions changed" in status_text(db)


@pytest.mark.parametrize("loss", ["dropped", "removed the WAL", "read from it"])
def test_a_lost_slot_is_reported_and_never_skipped(db, url, kafka, topic, start_relay, loss):
    db.execute("CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE u (id int PRIMARY KEY)")
    capture_from_log(url, "t", topic, "id")
    capture_from_log(url, "u", topic, "id")
    assert not is_18(db) or one(db, "SELECT failover FROM pg_replication_slots")
    db.execute("INSERT INTO t VALUES (1)")
    if loss == "dropped":
        db.execute("SELECT pg_drop_replication_slot(slot) FROM relay.stream")
    elif loss == "read from it":
        db.execute("SELECT pg_replication_slot_advance(slot, pg_current_wal_lsn()) FROM relay.stream")
    else:
        db.execute("ALTER SYSTEM SET max_slot_wal_keep_size = '1MB'")
        outgrow = "SELECT pg_reload_conf(), pg_current_xact_id(), pg_switch_wal(); CHECKPOINT"
        wait_for(lambda: db.execute(outgrow) and "slot_lost" in problems(db))
        db.execute("ALTER SYSTEM RESET max_slot_wal_keep_size")
        db.execute("SELECT pg_reload_conf()")
    assert loss in status_text(db)
    assert rows(db, "SELECT * FROM relay.claim_stream(gen_random_uuid())") == []
    capture_from_log(url, "t", topic, "id")
    assert (problems(db).count("capture_outdated"), "slot_lost" in problems(db)) == (1, False)  # the other table
    if loss == "dropped":
        start_relay()
        assert "has stopped" in cli("backfill", "u", url=url, code=2)
        db.execute("SELECT relay.backfill('t')")
        assert changes(kafka, topic, 1) == [("1", "backfill", {"id": 1})]


def test_a_restore_keeps_a_trigger_and_stops_a_capture_from_the_log(postgres, db, url):
    db.execute("CREATE TABLE line (id int PRIMARY KEY, gone int, name text, secret text); ALTER TABLE line DROP gone")
    db.execute("SELECT relay.capture('line', 'trigger', '{name}')")
    capture_from_log(url, "line", "log", "name")
    postgres.tool("pg_dump", "-Fc", "-f", postgres.folder / "dump", url)
    db.execute("DROP SCHEMA relay CASCADE; DROP TABLE line; DROP PUBLICATION outbox_relay")
    postgres.tool("pg_restore", "--exit-on-error", "-d", url, postgres.folder / "dump")
    db.execute("INSERT INTO line VALUES (1, 'public', 'private'); DELETE FROM line")
    assert "slot_lost" in problems(db)
    assert "secret" not in status_text(db)
    cli("uncapture", "line", url=url)
    assert rows(db, "SELECT queue, payload FROM relay.messages ORDER BY seq") == [
        ("trigger", {"name": "public"}),
        ("trigger", None),
    ]
    assert rows(db, "SELECT * FROM pg_replication_slots") == []


def test_no_old_row_is_made_up_and_a_dropped_tables_changes_still_go(db, url):
    db.execute(
        "CREATE TABLE p (id int PRIMARY KEY, a text) PARTITION BY RANGE (id); CREATE TABLE t (LIKE p INCLUDING ALL)"
    )
    capture_from_log(url, "p", "audit", "a", envelope=True)
    capture_from_log(url, "t", "q", "a")
    db.execute("CREATE TABLE later PARTITION OF p DEFAULT; INSERT INTO p VALUES (1, 'x'); DELETE FROM p")
    table = one(db, "SELECT 't'::regclass::oid")
    db.execute("INSERT INTO t VALUES (1, 'x')")
    db.execute("DROP TABLE t")
    cli("uncapture", table, url=url)
    assert rows(db, "SELECT queue, headers ->> 'op' FROM relay.messages ORDER BY 1") == [
        ("audit", "insert"),
        ("q", "insert"),
    ]
    assert "row_unsent" in problems(db)
