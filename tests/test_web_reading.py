"""What the web page reads from the database, and how it lays out payloads and charts."""

import html
import json
import re

from hypothesis import given
from hypothesis import strategies as st

from helpers import fill, one, rows
from relay.store import browsing
from relay.store.connection import Direct
from relay.store.operating import Selection, State, find
from relay.web import payloads, trends
from web_helpers import deliver, fail


def mixed_outbox(db):
    db.execute("SELECT relay.create_queue('pull')")
    for round_number in range(6):
        for queue in ("a", "ab", "b"):
            fill(db, queue, 7, keys=3)
            deliver(db, queue, as_receipt=round_number > 3)
    for queue in ("a", "ab", "b", "pull"):
        fill(db, queue, 20, keys=3)
        db.execute("SELECT relay.send(%s, '1', 'k1', deliver_at => now() + '1 day')", [queue])
    fail(db, one(db, "SELECT id FROM relay.waiting WHERE queue = 'ab' ORDER BY seq LIMIT 1"))
    db.execute("""SELECT relay.act('discard', '{"queue": "b", "key": "k2"}'), relay.receive('pull')""")


def test_the_pages_of_any_search_add_up_to_what_the_command_lists(db):
    mixed_outbox(db)
    caller = Direct(db)
    middle = one(db, "SELECT delivered_at FROM relay.history ORDER BY 1 OFFSET 5 LIMIT 1")
    ids = rows(db, "SELECT DISTINCT ON (state) id FROM relay.messages")
    selections = [Selection(queue=queue, state=state) for queue in (None, "a", "*b") for state in (None, *State)]
    selections += [
        Selection(key="k1"),
        Selection(queue="a*", key="k2"),
        Selection(since=middle),
        Selection(until=middle),
    ]
    for selection in selections + [Selection(id) for (id,) in ids]:
        for most, patience in ((9, "1 min"), (4, "0")):
            listed, place = [], None
            while True:
                place, lines = browsing.browse(caller, selection, most, one(db, "SELECT %s::interval", patience), place)
                assert len(lines) == most or place is None or patience == "0"
                listed += [(line["id"], line["state"]) for line in lines]
                if place is None:
                    break
            assert listed == [(str(each.id), each.state) for each in find(caller, selection, 1000)], selection
    assert len(ids) == len(State)


def test_a_message_is_shown_among_those_of_its_key_wherever_they_are(db):
    mixed_outbox(db)
    caller = Direct(db)
    of_key = [seq for (seq,) in rows(db, "SELECT seq FROM relay.messages WHERE queue = 'b' AND key = 'k2' ORDER BY 1")]
    for place, seq in enumerate(of_key):
        message = browsing.message_at(caller, "b", seq, 10).details
        for most, is_whole in ((2, False), (50, True)):
            found = browsing.neighbours(caller, message, most)
            assert [line["seq"] for line in found.lines] == of_key[max(0, place - most) : place + most + 1]
            assert found.is_whole == is_whole


TEXT = st.text(st.characters(codec="ascii", min_codepoint=32, max_codepoint=126))
JSON = st.recursive(
    st.none() | st.integers() | st.floats(allow_nan=False) | TEXT,
    lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner),
    max_leaves=12,
)


@given(JSON, st.integers(0, 100))
def test_json_is_laid_out_as_the_standard_library_does_and_any_part_of_it_too(value, cut):
    data = json.dumps(value).encode()
    whole, part = (payloads.as_json(each, len(data)) for each in (data, data[:cut]))
    assert html.unescape(re.sub("</?span[^>]*>", "", whole.html)) == json.dumps(value, indent=2)
    assert (whole.is_cut, part.is_cut) == (False, cut < len(data))
    assert "<" not in re.sub("</?span[^>]*>", "", part.html)


def test_a_number_keeps_its_digits():
    assert "0.10000000000000000000001" in payloads.as_json(b"[0.10000000000000000000001]", 27).html


def test_a_chart_begins_with_history_and_breaks_where_nothing_is_known(db):
    fill(db, "q", 50)
    deliver(db, "q")
    db.execute("UPDATE relay.history SET delivered_at = now() - interval '21 s'")
    kept = trends.Trends()
    kept.add(1000, [{"queue": "q", "delivered_per_second": 3, "oldest_due_seconds": 9}])
    kept.add_past(browsing.past_rates(Direct(db), trends.PAST_STEP, 6))
    assert kept.chart("rate", "q", 300).line == "M600 50.0L500 100.0L400 16.7h0"
    kept.add(1200, [])
    assert kept.chart("lag", "q", 300).line == "M600 100.0h0M0 10.0h0"
