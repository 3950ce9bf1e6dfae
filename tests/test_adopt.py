"""An outbox table that the application has already."""

import json
import shlex
from uuid import uuid4

import psycopg
import pytest

from helpers import cli, in_thread, one, waiting
from manual import snippet
from relay import testing
from stack import tools
from stack.postgres import Postgres, sql
from stack.process import wait_for

EVENTS = """CREATE TABLE events (
    number serial, uuid uuid DEFAULT gen_random_uuid(), topic text DEFAULT 'orders', entity int DEFAULT 7, kind text,
    body text, raw bytea, meta jsonb, sent_at timestamptz)"""
PLAIN = "queue => 'q', payload => 'body'"


@pytest.fixture
def events(db):
    db.execute(EVENTS)


def adopt(db, arguments=PLAIN, table="events"):
    return one(db, f"SELECT relay.adopt_table(%s, {arguments})", table)


def values(db):
    return [message.value for message in testing.sent(db)]


def test_the_manuals_command_brings_in_pending_rows_in_order_and_can_be_undone(events, db, url):
    db.execute("INSERT INTO events (number, body, sent_at) VALUES (3, 'c', NULL), (1, 'a', now()), (2, 'b', NULL)")
    _, *command = shlex.split(snippet("existing-outbox.md", "relay adopt").replace("\\\n", ""))
    assert "2 pending rows" in cli(*command, url=url)
    assert "adopted already" in cli(*command, url=url, code=2)
    db.execute(f"CREATE ROLE {db.info.dbname} LOGIN; GRANT INSERT ON events TO {db.info.dbname}")
    id, as_writer = uuid4(), url.replace("postgres@", f"{db.info.dbname}@")
    sql(as_writer, "INSERT INTO events (number, uuid, kind, body) VALUES (0, %s, 'placed', 'd')", [id])
    db.execute("UPDATE events SET body = 'edited'; DELETE FROM events")
    last = testing.sent(db)[-1]
    assert (last.id, last.queue, last.key, last.headers) == (str(id), "shop.orders", "7", {"type": "placed"})

    assert json.loads(cli("adopt", "events", "--undo", "--json", url=url))["adopted"] is False
    db.execute("INSERT INTO events (body) VALUES ('e'); DROP TABLE events")
    assert values(db) == [b"b", b"c", b"d"]
    assert "does not exist" in cli("adopt", "events", "--undo", url=url, code=2)


@pytest.mark.parametrize(
    ("type", "value", "sent"),
    [
        ("text", "é \\x00", "é \\x00".encode()),
        ("json", '{"a":  1.10}', b'{"a":  1.10}'),
        ("json", '"\\u0000"', b'"\\u0000"'),
        ("jsonb", '{"a":  1.10}', b'{"a": 1.10}'),
        ("bytea", b"\0\xff", b"\0\xff"),
    ],
)
def test_a_payload_goes_as_it_is_stored(type, value, sent, db):
    db.execute(f"CREATE DOMAIN mine AS {type}; CREATE TABLE events (key bytea, payload mine)")
    adopt(db, "'q', 'payload', 'key'")
    db.execute("INSERT INTO events VALUES (%s, %s), (%s, NULL)", [b"\xff", value, b"\xff"])
    assert [(message.key_bytes, message.value) for message in testing.sent(db)] == [(b"\xff", sent), (b"\xff", None)]


def test_headers_come_from_an_object_and_from_columns(events, db):
    adopt(db, PLAIN + """, headers => 'meta', header_columns => '{"raw": "raw", "it''s": "entity"}'""")
    meta = {"n": 1, "nested": {"a": [1]}, "binary": {"base64": "AP8="}}
    db.execute(
        "INSERT INTO events (body, meta, raw) VALUES ('', %s, %s), ('', NULL, NULL)", [json.dumps(meta), b"\xff" * 99]
    )
    assert [message.headers for message in testing.sent(db)] == [
        {"n": 1, "nested": '{"a": [1]}', "binary": b"\0\xff", "raw": b"\xff" * 99, "it's": "7"},
        {"raw": None, "it's": "7"},
    ]


DEBEZIUM = "preset => 'debezium', queue => 'q', key => 'kind', id => 'uuid', key_converter => 'StringConverter'"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("queue => 'q'", "the column that gives the payload"),
        ("payload => 'body'", "give the queue"),
        ("queue => '{topic', payload => 'body'", "give the queue"),
        ("queue => '{topc}', payload => 'body'", "no column 'topc' to give the queue. It has number, uuid, topic"),
        ("queue => 'q', payload => 'sent_at'", "timestamp with time zone, and the payload must be text or json"),
        (PLAIN + ", id => 'number'", "the id must be uuid"),
        (PLAIN + ", key => 'meta'", "the key must be"),
        (PLAIN + ", headers => 'kind'", "the headers must be json"),
        (PLAIN + ", preset => 'other'", "only preset"),
        (PLAIN + ", pending => 'true'", "need an order"),
        (PLAIN + ", order_by => '{number}'", "for pending rows"),
        (PLAIN + ", pending => 'sent IS NULL', order_by => '{number}'", 'column "sent" does not exist'),
        (PLAIN + ", pending => 'true', order_by => '{number}'", "tombstone needs a key"),
        (DEBEZIUM + ", payload => 'body'", "name the key.converter and the value.converter"),
        (
            DEBEZIUM + ", payload => 'body', value_converter => 'io.confluent.connect.avro.AvroConverter'",
            "not understood",
        ),
        (DEBEZIUM + ", payload => 'body', value_converter => 'my.own.StringConverter'", "not understood"),
        (DEBEZIUM + ", payload => 'body', value_converter => 'JsonConverter'", "schemas.enable=false"),
        (DEBEZIUM + ", payload => 'body', value_converter => 'ByteArrayConverter'", "not a converter for the text"),
        (DEBEZIUM + ", payload => 'raw', value_converter => 'StringConverter'", "not a converter for the bytea"),
    ],
)
def test_what_is_not_understood_is_refused(arguments, cause, events, db):
    db.execute("INSERT INTO events (body) VALUES ('a'), (NULL)")
    with pytest.raises(psycopg.DataError, match=cause):
        adopt(db, arguments)
    db.execute("INSERT INTO events (body) VALUES ('b')")
    assert waiting(db) == 0


def test_a_row_that_is_open_during_the_adoption_is_sent_once(events, db, url, connect):
    writer = connect()
    writer.execute("INSERT INTO events (body) VALUES ('open')")
    command = ("adopt", "events", "--queue", "q", "--payload", "body", "--pending", "true", "--order-by", "number")
    adopting = in_thread(lambda: cli(*command, url=url))
    wait_for(lambda: one(db, "SELECT count(*) FROM pg_locks WHERE relation = 'events'::regclass AND NOT granted"))
    db.execute("INSERT INTO events (body) VALUES ('meanwhile')")  # the adoption gives way to it
    writer.commit()
    adopting.result()
    db.execute("INSERT INTO events (body) VALUES ('later')")
    assert values(db) == [b"open", b"meanwhile", b"later"]


@pytest.mark.parametrize("version", [14, 18])
def test_odd_names_partitions_renames_and_a_restore(version):
    with Postgres(version, fsync="off") as server, psycopg.connect(server.create_database(), autocommit=True) as db:
        db.execute("""CREATE TABLE "A %s'" (n int, "b'%s"" x" text, secret text) PARTITION BY RANGE (n)""")
        db.execute("""CREATE TABLE part (secret text, "b'%s"" x" text, n int)""")
        db.execute("""ALTER TABLE "A %s'" ATTACH PARTITION part DEFAULT; INSERT INTO part VALUES ('no', 'a', 1)""")
        names = ['''"A %s'"''', "'%s\\{n}", """b'%s" x"""]
        db.execute("SELECT relay.adopt_table(%s, %s, %s, pending => 'n = 1 -- all', order_by => '{n}')", names)
        db.execute("""ALTER TABLE "A %s'" RENAME TO events; ALTER TABLE events RENAME "b'%s"" x" TO body""")
        with pytest.raises(psycopg.errors.DependentObjectsStillExist):
            db.execute("ALTER TABLE events DROP body")
        db.execute("INSERT INTO events VALUES (2, 'b', 'no')")
        restored = server.create_database(migrated=False)
        dump = server.tool("pg_dump", server.url(db.info.dbname))
        tools.run(server.bin / "psql", restored, "-v", "ON_ERROR_STOP=1", input=dump)
        sql(restored, "INSERT INTO events VALUES (3, 'c', 'no')")
        sent = sql(restored, "SELECT queue, payload_bytes FROM relay.messages ORDER BY seq")
    assert sent == [("'%s\\1", b"a"), ("'%s\\2", b"b"), ("'%s\\3", b"c")]


def test_a_table_with_heirs_and_a_view_are_refused(events, db):
    db.execute("CREATE TABLE heir () INHERITS (events); CREATE VIEW seen AS TABLE events")
    for table, cause in (("events", "inherit from"), ("seen", "not a table"), ("relay.outbox", "not a table")):
        with pytest.raises(psycopg.DataError, match=cause):
            adopt(db, table=table)


def test_layouts_that_would_go_wrong_are_refused(db):
    for n, by in enumerate(("sent_at", "(sent_at IS NULL)", "stage")):
        db.execute(f"CREATE TABLE by_{n} (body text, sent_at timestamptz, stage relay.stage) PARTITION BY LIST ({by})")
        with pytest.raises(psycopg.DataError, match="whether a row has been sent"):
            db.execute(f"SELECT relay.adopt_table('by_{n}', 'q', 'body')")
    db.execute("CREATE TABLE tied (k text, body text, n int); INSERT INTO tied VALUES ('k', 'a', 1), ('k', 'b', 1)")
    adopt = "SELECT relay.adopt_table('tied', 'q', 'body', 'k', pending => 'true', order_by => %s)"
    with pytest.raises(psycopg.DataError, match="equal in the columns"):
        db.execute(adopt, [["n"]])
    assert one(db, adopt, ["n", "ctid"]) == 2
    db.execute("ALTER TABLE tied DROP k CASCADE")
    assert "inserts fail" in one(db, "SELECT relay.status()::text")


def test_the_tables_owner_can_still_add_a_partition(db, url):
    role = f"owner_{url.rpartition('/')[2]}"
    db.execute(f"CREATE ROLE {role}; CREATE SCHEMA app AUTHORIZATION {role}; SET ROLE {role}")
    db.execute("CREATE TABLE app.t (id int PRIMARY KEY, body text) PARTITION BY RANGE (id); RESET ROLE")
    db.execute("SELECT relay.adopt_table('app.t', 'q', 'body'), relay.capture('app.t', 'q', '{body}')")
    db.execute(
        f"SET ROLE {role}; CREATE TABLE app.rest PARTITION OF app.t DEFAULT; INSERT INTO app.t VALUES (1, 'x'); RESET ROLE"
    )
    assert one(db, "SELECT count(*) FROM relay.outbox") == 2
    db.execute("ALTER TABLE app.rest ENABLE REPLICA TRIGGER relay_adopted")
    db.execute(f"CREATE ROLE other_{role}; GRANT USAGE ON SCHEMA relay TO other_{role}")
    db.execute(f"GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA relay TO other_{role}; SET ROLE other_{role}")
    assert one(db, "SELECT relay.adoption_problems() ->> 'error'") == "its trigger is disabled"
