"""Capture by trigger, and the backfill."""

import json

import psycopg
import pytest

from helpers import cli, in_thread, one, problems, rows
from stack.process import wait_for


@pytest.fixture(autouse=True)
def table(db):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, a text, secret text)")


def capture(db, source="t", columns=("a",)):
    db.execute("SELECT relay.capture(%s, queue => 'q', columns => %s)", [source, list(columns)])


def stream(db):
    return rows(db, "SELECT key, payload FROM relay.messages ORDER BY seq")


def replica(db):
    return {key: payload for key, payload in dict(stream(db)).items() if payload is not None}


def test_each_change_is_a_message_with_only_the_named_columns_and_a_rising_version(db, connect):
    capture(db)
    db.execute("CREATE ROLE capture_writer; GRANT ALL ON t TO capture_writer; SET ROLE capture_writer")
    db.execute(
        "INSERT INTO t VALUES (1, 'x', 'hidden'); UPDATE t SET a = NULL; UPDATE t SET id = 2; DELETE FROM t; RESET ROLE"
    )
    assert stream(db) == [("1", {"a": "x"}), ("1", {"a": None}), ("1", None), ("2", {"a": None}), ("2", None)]
    versions = [int(version) for (version,) in rows(db, "SELECT headers ->> 'version' FROM relay.outbox ORDER BY seq")]
    assert versions == sorted(set(versions))
    db.execute("SELECT relay.uncapture('t'); INSERT INTO t VALUES (3); TRUNCATE t; DROP TABLE t")
    assert len(stream(db)) == 5


def test_shifted_keys_and_the_applications_own_triggers_end_in_the_right_state(db):
    capture(db)
    db.execute("INSERT INTO t VALUES (1, 'one'), (2, 'two'); UPDATE t SET id = id - 1")
    assert replica(db) == {"0": {"a": "one"}, "1": {"a": "two"}}
    db.execute(
        "CREATE FUNCTION meddle() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN "
        "UPDATE t SET a = upper(a) WHERE id IN (3, 4); DELETE FROM t WHERE id = 5; RETURN NULL; END $$;"
        "CREATE TRIGGER a_first AFTER INSERT ON t FOR EACH ROW EXECUTE FUNCTION meddle();"
        "INSERT INTO t VALUES (3, 'three'), (4, 'four'), (5, 'five'); DROP TRIGGER a_first ON t;"
        "CREATE FUNCTION put_back(id int) RETURNS void LANGUAGE sql AS $$ INSERT INTO t VALUES (id, 'back') $$;"
        "WITH gone AS (DELETE FROM t WHERE id = 0 RETURNING id) SELECT put_back(id) FROM gone;"
        "INSERT INTO t VALUES (1, 'upsert') ON CONFLICT (id) DO UPDATE SET a = excluded.a"
    )
    assert replica(db) == {"0": {"a": "back"}, "1": {"a": "upsert"}, "3": {"a": "THREE"}, "4": {"a": "FOUR"}}


def test_a_table_feeds_several_queues_and_an_envelope_has_before_and_after(db, url):
    db.execute("INSERT INTO t VALUES (9, 'old')")
    capture(db)
    assert "now captured by trigger" in cli(
        "capture", "t", "--queue", "audit", "--columns", "id, a", "--envelope", url=url
    )
    assert "already" in cli(
        "capture", "t", "--queue", "audit", "--columns", "a", "--columns", "id", "--envelope", url=url
    )
    assert "2 rows sent" in cli("backfill", "t", url=url)
    db.execute("INSERT INTO t VALUES (1, 'x'); UPDATE t SET a = 'y' WHERE id = 1; DELETE FROM t WHERE id = 1")
    sent = "SELECT headers ->> 'op', payload FROM relay.messages WHERE queue = %s ORDER BY seq"
    assert rows(db, sent, "q") == [
        ("backfill", {"a": "old"}),
        ("insert", {"a": "x"}),
        ("update", {"a": "y"}),
        ("delete", None),
    ]
    x, y = {"id": 1, "a": "x"}, {"id": 1, "a": "y"}
    assert [payload for _, payload in rows(db, sent, "audit")] == [
        {"op": "backfill", "before": None, "after": {"id": 9, "a": "old"}},
        {"op": "insert", "before": None, "after": x},
        {"op": "update", "before": x, "after": y},
        {"op": "delete", "before": y, "after": None},
    ]
    cli("uncapture", "t", "--queue", "audit", url=url)
    db.execute("DELETE FROM t")
    assert (len(rows(db, sent, "q")), len(rows(db, sent, "audit"))) == (5, 4)
    with pytest.raises(psycopg.Error, match="TRUNCATE would remove"):
        db.execute("TRUNCATE t")


@pytest.mark.parametrize(
    "write", ["INSERT INTO t VALUES (%s + 10)", "INSERT INTO t VALUES (%s) ON CONFLICT (id) DO UPDATE SET a = 'x'"]
)
def test_serializable_writers_do_not_fail_each_other(db, connect, write):
    db.execute("INSERT INTO t SELECT generate_series(0, 3); ANALYZE t")
    capture(db)
    writers = [connect(), connect()]
    for writer in writers:
        writer.isolation_level = psycopg.IsolationLevel.SERIALIZABLE
    for id in range(4):
        writers[id % 2].execute(write, [id])
    for writer in writers:
        writer.commit()
    assert len(stream(db)) == 4


def test_a_plan_made_for_a_small_table_never_scans_it(db):
    db.execute("INSERT INTO t SELECT generate_series(1, 10); ANALYZE t")
    capture(db)
    with db.transaction():
        scanned = "SELECT pg_stat_get_xact_tuples_returned('t'::regclass)"
        before = one(db, scanned)
        for count in (10, 500):
            db.execute(f"INSERT INTO t SELECT generate_series(1, {count}) ON CONFLICT (id) DO UPDATE SET a = 'x'")
            db.execute("DELETE FROM t")
        assert one(db, scanned) - before < 2000


def test_a_row_that_cannot_be_a_message_is_named_and_harms_no_write(db, url):
    db.execute("CREATE TABLE u (id text PRIMARY KEY, a text, j json)")
    db.execute(
        "INSERT INTO u VALUES ('big', repeat('x', 1100000), NULL), (repeat('k', 2000), NULL, NULL), "
        """('nul', NULL, '"\\u0000"'), ('plain', NULL, NULL), ('deep', NULL, (repeat('[', 9000) || repeat(']', 9000))::json)"""
    )
    capture(db, "u", ["a", "j"])
    cli("backfill", "u", url=url)
    db.execute("UPDATE u SET id = id")
    said = cli("status", url=url, code=1)
    assert all(
        words in said
        for words in ("'big' of", "over the limit of 1000000", "of 1024", "'nul' of", "JSON form", "levels deep")
    )
    assert {key for key, _ in stream(db)} == {"plain"}
    db.execute("UPDATE u SET a = 'small' WHERE id = 'big'; DELETE FROM u WHERE a IS NULL")
    assert replica(db) == {"big": {"a": "small", "j": None}}
    assert "row_unsent" not in problems(db)


def test_quoted_names_composite_keys_and_partitions(db, url):
    name, column = '''"My %s Table"''', """it's "x" $body$ %I"""
    db.execute(
        f"""CREATE TABLE {name} ("Zone" text, "at" timestamptz, "it's ""x"" $body$ %I" int, PRIMARY KEY ("Zone", at)) PARTITION BY LIST ("Zone")"""
    )
    db.execute(
        f"CREATE TABLE east PARTITION OF {name} FOR VALUES IN ('e'); INSERT INTO {name} VALUES ('e', '2027-01-01Z', 1)"
    )
    capture(db, name, [column])
    db.execute(
        f"""CREATE TABLE west ("it's ""x"" $body$ %I" int, at timestamptz NOT NULL, "Zone" text NOT NULL); ALTER TABLE {name} ATTACH PARTITION west DEFAULT"""
    )
    assert "1 row sent" in cli("backfill", name, "--rows", 1, url=url, PGTZ="Asia/Tokyo")
    db.execute(f"""SET timezone = 'America/Lima'; UPDATE {name} SET "Zone" = 'w'""")
    east, west = (json.dumps([zone, "2027-01-01T00:00:00+00:00"]) for zone in "ew")
    assert stream(db) == [(east, {column: 1}), (east, None), (west, {column: 1})]
    for target in (name, "east"):
        with pytest.raises(psycopg.Error, match="TRUNCATE would remove"):
            db.execute(f"TRUNCATE {target}")
    assert "its partitions changed" in cli("status", url=url, code=1)
    capture(db, name, [column])
    assert "its partitions changed" not in cli("status", url=url, code=1)
    db.execute(f"ALTER TABLE {name} DETACH PARTITION east; TRUNCATE east")
    assert "its partitions changed" in cli("status", url=url, code=1)


def test_a_lasting_snapshot_does_not_send_a_row_that_another_deleted(db, connect):
    db.execute("INSERT INTO t VALUES (1, 'old'), (2, 'old')")
    capture(db)
    writer = connect()
    writer.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    db.execute("DELETE FROM t")
    writer.execute("SAVEPOINT s; INSERT INTO t VALUES (1, 'new'), (2, 'new'); DELETE FROM t WHERE id = 2 AND a = 'new'")
    writer.commit()
    assert replica(db) == {"1": {"a": "new"}}


def test_keys_that_are_equal_but_spelt_differently(db):
    db.execute("CREATE TABLE n (id numeric PRIMARY KEY, a text)")
    capture(db, "n")
    db.execute("INSERT INTO n VALUES (1.0, 'x'); UPDATE n SET id = 1.00")
    assert replica(db) == {"1.00": {"a": "x"}}


def test_alter_table_is_either_harmless_or_refused(db, url):
    db.execute("CREATE TABLE u (id int PRIMARY KEY, a text, b text, other text)")
    capture(db, "u", ["a", "b"])
    for change in ("DROP a", "ALTER a TYPE varchar", "DROP CONSTRAINT u_pkey", "DROP id"):
        with pytest.raises(psycopg.Error, match=r"function"):
            db.execute(f"ALTER TABLE u {change}")
    for change in ("ADD extra int", "DROP other", "RENAME a TO renamed", "RENAME id TO number", "RENAME TO v"):
        db.execute(f"ALTER TABLE u {change}")
    db.execute("INSERT INTO v VALUES (1, 'x', 'y', 5)")
    cli("backfill", "v", url=url)
    assert stream(db) == [("1", {"a": "x", "b": "y"})] * 2


def test_after_drop_column_cascade_writes_and_the_stream_go_on_loudly(db, url):
    capture(db, columns=["a", "secret"])
    warnings = []
    db.execute(
        "ALTER TABLE t RENAME a TO moved; ALTER TABLE t ADD a text DEFAULT 'private'; ALTER TABLE t RENAME id TO n"
    )
    db.execute("ALTER TABLE t DROP secret CASCADE")
    db.add_notice_handler(lambda notice: warnings.append(notice.message_primary))
    db.execute("INSERT INTO t VALUES (1, 'x'); UPDATE t SET n = 2; SELECT relay.backfill('t'); DELETE FROM t")
    assert stream(db) == [("1", {"a": "x"}), ("1", None), *[("2", {"a": "x"})] * 2, ("2", None)]
    assert "call relay.capture() again" in warnings[0]
    assert "--columns moved " in cli("status", url=url, code=1)
    capture(db, columns=["moved"])
    assert "capture_outdated" not in problems(db)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("ALTER TABLE t DROP id CASCADE", "column has been dropped"),
        ("ALTER TABLE t DROP CONSTRAINT t_pkey CASCADE", "primary key has changed"),
        ("CREATE TABLE child () INHERITS (t)", "inherits from it"),
        ("ALTER TABLE t DISABLE TRIGGER USER", "gone or disabled"),
        ("DROP TABLE t CASCADE; CREATE TABLE t (id int, a text)", "table has been dropped"),
    ],
)
def test_whatever_parts_a_stream_from_its_table_is_reported_and_writes_go_on(db, change, cause):
    db.execute("INSERT INTO t VALUES (1)")
    capture(db)
    db.execute(f"{change}; UPDATE t SET a = 'x'; DELETE FROM t")
    assert cause in one(db, "SELECT relay.status()::text")


def test_what_cannot_be_captured(db, url):
    db.execute("CREATE TABLE keyless (a text); CREATE TABLE deferred (a text PRIMARY KEY DEFERRABLE)")
    db.execute("CREATE TABLE parent (a text PRIMARY KEY); CREATE TABLE child () INHERITS (parent)")
    for source, columns, cause in (
        ("keyless", ["a"], "no primary key"),
        ("deferred", ["a"], "DEFERRABLE"),
        ("parent", ["a"], "inherit from"),
        ("t", ["b"], "no column 'b'"),
        ("t", [], "name the columns"),
    ):
        with pytest.raises(psycopg.DataError, match=cause):
            capture(db, source, columns)
    assert "is not captured" in cli("backfill", "t", url=url, code=2)
    assert "does not exist" in cli("backfill", "typo", url=url, code=2)


def test_a_backfill_resumes_gives_way_and_never_brings_back_a_deleted_row(db, url, connect):
    db.execute("INSERT INTO t SELECT n, 'old' FROM generate_series(1, 100) n")
    capture(db)
    assert rows(db, "SELECT * FROM relay.backfill('t', 30)") == [(30, False)]
    writer = connect()
    writer.execute(
        "DELETE FROM t WHERE id = 50; UPDATE t SET id = 1000 WHERE id = 51; UPDATE t SET a = 'new' WHERE id = 52"
    )
    backfilling = in_thread(lambda: cli("backfill", "t", "--rows", 30, url=url))
    wait_for(lambda: one(db, "SELECT count(*) FROM pg_locks WHERE NOT granted"), every=0.005)
    writer.execute("UPDATE t SET a = 'new' WHERE id = 31")  # which the waiting batch has locked
    writer.commit()
    assert "99 rows sent" in backfilling.result()
    assert replica(db) == {str(id): {"a": a} for id, a in rows(db, "SELECT id, a FROM t")}
    before = len(stream(db))
    cli("backfill", "t", url=url)
    cli("backfill", "t", "--restart", url=url)
    assert len(stream(db)) == before + 99
