"""The parts of capture from the log that do no I/O, held against PostgreSQL and against garbage."""

import json
from contextlib import suppress

import psycopg
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers import capture_from_log, one, rows
from relay.capture.catalog import Catalog
from relay.capture.decoder import Batch, Decoder
from relay.capture.layout import find_places
from relay.capture.pgoutput import KIND, MalformedError
from relay.capture.rendering import renderer
from relay.store import streaming
from relay.store.connection import Direct
from relay.store.queries import query

TEXT = st.text(st.sampled_from([*'"\\,;(){}[] \n\t\x01\x7f=>é😀NUL0', "T", "+"]), max_size=8) | st.just("NULL")
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXT
JSON = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3))
JSON_TEXT = JSON.map(json.dumps) | st.sampled_from(
    ['{"a":1,"a":2}', "[-0, -0.0, 1.50E+1, 1e-7, 0e5]", ' "\\u00e9\\/" ']
)
FAR = st.sampled_from(["infinity", "-infinity", "0044-03-15 12:00 BC", "12345-01-01 00:00"])
MOMENTS = st.datetimes().map(str) | FAR
VALUES = {
    "bool": st.sampled_from("tf"),
    "int2": st.integers(-(2**15), 2**15 - 1),
    "int8": st.integers(-(2**63), 2**63 - 1),
    "oid": st.integers(0, 2**32 - 1),
    "float4": st.floats(width=32, allow_subnormal=False),
    "float8": st.floats(),
    "numeric": st.decimals(-(10**30), 10**30) | st.sampled_from(["NaN", "Infinity", "-0.00", "1e-20"]),
    "money": st.integers(-(10**9), 10**9),
    **dict.fromkeys(("text", "varchar", "char(9)", "name", "word"), TEXT),
    "bytea": st.binary(max_size=5).map(lambda value: f"\\x{value.hex()}"),
    "uuid": st.uuids(),
    **dict.fromkeys(("date", "timestamp", "timestamptz", "moment"), MOMENTS),
    **dict.fromkeys(("time", "timetz"), st.times()),
    "interval": st.tuples(st.integers(-99, 99), st.integers(-(10**6), 10**6)).map(
        lambda n: f"{n[0]} mons {n[1] / 8} s"
    ),
    **dict.fromkeys(("json", "jsonb"), JSON_TEXT),
    "inet": st.ip_addresses(),
    "varbit": st.text("01", max_size=5),
    "mood": st.sampled_from(["sad", 'so "so"']),
    "box": st.just("(1,2),(3,4.5)"),
    "point": st.just("(1,2)"),
    "xml": st.just('<a b="c"/>'),
    "tsvector": st.just("a:1 'b c'"),
    "int2vector": st.sampled_from(["", "1 2"]),
    "oidvector": st.just("1 2"),
    "hstore": st.sampled_from(["", 'bb=>NULL, a=>"", "\\\\\\""=>"x=>,"']),
    "int4range": st.sampled_from(["empty", "[1,5]", "(,3)"]),
    "tstzrange": st.just("[2027-01-01 00:00+09,)"),
    "nummultirange": st.just("{[1.0,2), [5,)}"),
}
FORMS = [
    "a",
    "ARRAY[a, b]",
    "ARRAY[[a, b], [b, a]]",
    "(ARRAY[a])[2:1]",
    "array_fill(a, ARRAY[2], ARRAY[0])",
    "ROW(a, ARRAY[b])::pair_{n}",
    "ARRAY[ROW(b, ARRAY[a])::pair_{n}, NULL]",
]


def test_json_is_that_of_to_jsonb(db):
    db.execute("CREATE EXTENSION hstore; CREATE TYPE mood AS ENUM ('sad', 'so \"so\"')")
    db.execute("CREATE DOMAIN word AS text; CREATE DOMAIN moment AS timestamptz")
    psycopg.ClientCursor(db).execute(query("prepare_to_stream"), {"timeout": "1s"})
    db.execute("RESET search_path")
    for n, (type, values) in enumerate(VALUES.items()):
        db.execute(f'CREATE TYPE pair_{n} AS ("the ""one" {type}, b {type}[])')
        forms = [form.format(n=n) for form in (FORMS[:1] if type.endswith("2vector") or type == "oidvector" else FORMS)]
        each = ", ".join(
            f"(format('%%s', {f}), to_jsonb({f})::text, relay.describe_type(pg_typeof({f})))" for f in forms
        )
        statement = (
            f"SELECT v.* FROM (SELECT %s::text::{type} AS a, %s::text::{type} AS b) given, LATERAL (VALUES {each}) v"
        )
        check_type(db, statement, values.map(str))


def check_type(db, statement, values):
    @settings(max_examples=25)
    @given(values, values | st.none())
    def holds(a, b):
        for text, expected, described in rows(db, statement, a, b):
            assert [each.decode() for each in renderer(described)([text.encode()] * 2)] == [expected] * 2

    holds()


@pytest.mark.parametrize(
    "text", [b'"\\u0000"', b'{"\\u0000": 1}', b'"\\ud800"', b"1e999999", b"[" * 5000 + b"]" * 5000], ids=range(5)
)
def test_json_that_jsonb_refuses_is_refused(text):
    with pytest.raises(ValueError, match=r"u0000|surrogate|overflows|nested"):
        renderer({"kind": "json"})([text])


@given(st.data())
@settings(max_examples=600)
def test_no_column_is_ever_taken_for_another(data):
    """Each column is renamed at most once between two looks, as the reader assumes where one has been dropped too."""
    table, renamed = dict(enumerate("abcd", 1)), set()
    layouts = [dict(table)]
    for new in range(5, 5 + data.draw(st.integers(0, 5))):
        step, number = data.draw(st.sampled_from(["add", "drop", "rename"])), data.draw(st.sampled_from([*table, 0]))
        name = data.draw(st.sampled_from(sorted(set("abcdefghij") - set(table.values()))))
        if step == "add":
            table[new] = name
        elif step == "drop":
            table.pop(number, None)
        elif number and number not in renamed:
            table[number] = name
            renamed.add(number)
        layouts.append(dict(table))
    then = data.draw(st.sampled_from(layouts))
    wanted = data.draw(st.lists(st.integers(1, 4), min_size=1, unique=True))
    places = find_places(wanted, list(then.values()), layouts[0], table)
    assert all(list(then)[place] == number for number, place in places.items())
    assert set(range(1, max(wanted) + 1)) - table.keys() or set(places) == set(wanted)


def test_a_damaged_stream_is_refused_by_name_or_read(db, url):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, a text[], j json, n numeric)")
    capture_from_log(url, "t", "q", "a,j,n", envelope=True)
    db.execute("""INSERT INTO t VALUES (1, '{x}', '{"a": [1]}', 'NaN'), (2, NULL, NULL, 1)""")
    db.execute("UPDATE t SET id = -id; SELECT relay.backfill('t'); DELETE FROM t; TRUNCATE t")
    peek = "SELECT data FROM relay.stream, pg_logical_slot_peek_binary_changes(slot, NULL, NULL, 'proto_version', '1', 'publication_names', 'outbox_relay')"
    messages = [b"w".ljust(KIND, b"\0") + data for (data,) in rows(db, peek)]
    me, caller = one(db, "SELECT gen_random_uuid()"), Direct(db)
    position = streaming.claim(caller, me).position
    known = streaming.captures(
        caller,
        me,
        None,
        [oid for (oid,) in rows(db, "SELECT atttypid FROM pg_attribute WHERE attrelid = 't'::regclass")],
    )

    def read(stream):
        catalog = Catalog()
        catalog.follow(known.captures)
        batches = [event for event in Decoder(position).decode(stream) if isinstance(event, Batch)]
        return [change for batch in batches for change in catalog.changes(batch).get("q", [])]

    assert len(read(messages)) == 10

    @settings(max_examples=1500)
    @given(st.integers(0, len(messages) - 1), st.integers(KIND, 130), st.integers(0, 200), st.binary(max_size=3))
    def survives(which, at, cut, put):
        damaged = messages[which][:at] + put + messages[which][at + (cut if cut > 100 else cut % 4) :]
        with suppress(MalformedError):
            assert all(
                isinstance(change[1], bytes) for change in read([*messages[:which], damaged, *messages[which + 1 :]])
            )

    survives()


def test_a_migration_and_its_rollback_leave_the_columns_unclear():
    before, now = {1: "id", 2: "junk", 3: "name"}, {1: "id", 3: "name"}
    assert 3 not in find_places([1, 3], ["id", "nick", "name"], before, now)
    assert find_places([1, 3], ["id", "junk", "name"], before, {}) == {1: 0, 3: 2}
