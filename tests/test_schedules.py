"""Recurring messages."""

import json
from datetime import datetime
from itertools import pairwise
from zoneinfo import ZoneInfo

import psycopg
import pytest

import relay
from helpers import cli, one, payloads, problems, rows, running, wait_drained
from relay.cron import next_tick
from relay.store import schedules
from relay.store.connection import Direct
from stack.process import wait_for

EVERY_SECOND = "* * * * * *"


def ticks(db):
    return [
        tick for (tick,) in rows(db, "SELECT (headers ->> 'relay-tick')::timestamptz FROM relay.messages ORDER BY seq")
    ]


def settle(db):
    while not schedules.tick(Direct(db)):
        pass


def test_one_message_for_each_tick_however_many_send_them(db, url, kafka, topic, start_relay, stack):
    db.execute("SELECT relay.create_queue('other')")
    relays = [start_relay(), start_relay()]
    for _ in range(2):
        worker = relay.Worker(url)
        worker.handler("other")(print)
        stack.enter_context(running(worker))
    db.execute("SELECT relay.schedule('beat', %s, %s, '7', key => 'k', headers => '{\"a\": 1}')", [EVERY_SECOND, topic])
    wait_for(lambda: len(ticks(db)) >= 5)
    assert [one(db, "SELECT relay.unschedule('beat')") for _ in range(2)] == [True, False]
    wait_drained(db)
    assert {(after - before).total_seconds() for before, after in pairwise(ticks(db))} == {1}
    assert payloads(kafka, topic) == [7] * len(ticks(db))
    assert one(
        db, "SELECT bool_and(key = 'k' AND created_at >= (headers ->> 'relay-tick')::timestamptz) FROM relay.messages"
    )
    assert all(each.is_running for each in relays)


def test_a_worker_alone_sends_ticks(db, url):
    db.execute("SELECT relay.create_queue('q'); SELECT relay.schedule('beat', '* * * * * *', 'q', '{}')")
    worker, got = relay.Worker(url), []
    worker.handler("q")(lambda tx, message: got.append(message.headers["relay-tick"]))
    with running(worker):
        wait_for(lambda: len(set(got)) >= 2)


def test_a_single_catch_up_after_downtime(db):
    db.execute("SELECT relay.schedule('yearly', '0 0 1 1 *', 'q', '{}')")
    db.execute("UPDATE relay.schedules SET since = '2020-06-01Z'")
    assert problems(db) == []
    settle(db)
    db.execute("SELECT relay.schedule('yearly', ' 0  0 1 1 * ', 'q', '{}')")  # as an application does at each start
    settle(db)
    assert [tick.year for tick in ticks(db)] == [2021]
    assert one(db, "SELECT next_at > now() FROM relay.schedules")


def local_ticks(cron, start, count, zone="Europe/Berlin"):
    at, found = datetime.fromisoformat(start).timestamp(), []
    for _ in range(count):
        at = next_tick(cron, zone, at)
        found.append(f"{datetime.fromtimestamp(at, ZoneInfo(zone)):%d %H:%M %z}")
    return found


def test_daylight_saving_neither_skips_nor_repeats_a_time_of_day():
    assert local_ticks("30 2 * * *", "2027-03-27T00:00Z", 3) == ["27 02:30 +0100", "28 03:00 +0200", "29 02:30 +0200"]
    assert local_ticks("30 2 * * *", "2027-10-30T12:00Z", 2) == ["31 02:30 +0200", "01 02:30 +0100"]
    assert local_ticks("30 2 * * *", "2027-10-31T01:10Z", 1) == ["01 02:30 +0100"]  # asked within the repeated hour
    assert local_ticks("30 2 * * * 15", "2027-10-30T12:00Z", 2) == ["31 02:30 +0200", "01 02:30 +0100"]
    assert local_ticks("30 * * * *", "2027-10-31T00:00Z", 3) == ["31 02:30 +0200", "31 02:30 +0100", "31 03:30 +0100"]


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("'* * * *', 'q', '1'", "not a cron expression"),
        ("'@daily', 'q', '1'", "not a cron expression"),
        ("'* * * * *', 'q', '1', 'Europe/Berlim'", "not a time zone"),
        ("'* * * * *', '', '1'", "queue name"),
        ("'* * * * *', 'q', '1', headers => '[]'", "flat JSON object"),
    ],
)
def test_a_mistake_is_refused(arguments, said, db):
    with pytest.raises(psycopg.DataError, match=said):
        db.execute(f"SELECT relay.schedule('s', {arguments})")


@pytest.mark.parametrize("is_seen_by_a_relay", [False, True])
def test_status_has_the_next_tick_and_what_is_wrong(is_seen_by_a_relay, db, url):
    db.execute(
        "SELECT relay.schedule('good', '0 0 1 1 *', 'q', '1', 'asia/tokyo'), relay.schedule('bad', '61 * * * *', 'q', '1')"
    )
    if is_seen_by_a_relay:
        settle(db)
    status = json.loads(cli("status", "--json", url=url, code=1))
    [bad, good] = status["schedules"]
    assert (bad["next_at"], datetime.fromisoformat(good["next_at"]).astimezone(ZoneInfo("UTC")).hour) == (None, 15)
    assert ["bad minute" in problem["summary"] for problem in status["problems"]] == [True]
    assert "Asia/Tokyo" in cli("status", url=url, code=1)
