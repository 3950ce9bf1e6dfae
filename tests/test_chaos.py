"""A short chaos run, and the checker on histories that are known to be bad."""

import json
import sys

import pytest

from helpers import ROOT
from runs.chaos.checker import Arrival, Report, Write, check
from runs.chaos_receivers.checker import check as check_receivers
from stack import tools

WRITES = {
    "a1": Write("q", "a", transaction=1, position=0, began=1, committed=4, outcome="done"),
    "a2": Write("q", "a", transaction=1, position=1, began=2, committed=4, outcome="done"),
    "concurrent": Write("q", "a", transaction=2, position=0, began=3, committed=5, outcome="done"),
    "a3": Write("q", "a", transaction=3, position=0, began=6, committed=7, outcome="done"),
    "scheduled": Write("q", "a", transaction=3, position=1, began=6, committed=7, outcome="done", not_before=100),
    "unknown": Write("q", "a", transaction=4, position=0, began=0),
    "failed": Write("q", "a", transaction=5, position=0, began=8, outcome="failed"),
}


@pytest.mark.parametrize(
    ("history", "found"),
    [
        ("a1 a2 concurrent a3 scheduled", {}),
        ("scheduled concurrent a1 a2 a3 unknown", {}),
        ("a1 a2 concurrent a3 a1 scheduled", {"duplicates": 1}),
        ("a1 concurrent a3 scheduled", {"lost": ["a2"]}),
        ("a1 a2 concurrent a3 scheduled failed stranger", {"phantom": ["failed", "stranger"]}),
        ("a2 a1 concurrent a3 scheduled", {"out_of_order": ["a1"]}),
        ("a1 a2 a3 concurrent scheduled", {"out_of_order": ["concurrent"]}),
    ],
)
def test_the_checker(history, found):
    report = check(WRITES, [Arrival(id, "a", 100) for id in history.split()])
    assert report == Report(report.delivered, **found)
    assert report.is_clean == (found.keys() <= {"duplicates"})


def test_the_checker_finds_a_duplicate_where_none_is_promised():
    arrivals = [Arrival(id, "a", 100) for id in ("a1", "a2", "concurrent", "a3", "a3", "scheduled")]
    assert check(WRITES, arrivals, exactly_once=["other"]).is_clean
    report = check(WRITES, arrivals, exactly_once=["q"])
    assert (report.repeated, report.is_clean) == (["a3"], False)


@pytest.mark.parametrize(
    ("history", "is_stale"),
    [
        ("a1 a2 concurrent a3", False),
        ("a1 a2 concurrent a3 a2 a3", False),
        ("a1 a2 concurrent a3 unknown", False),
        ("a1 a2 concurrent a3 a1", True),
        ("a1 a2 concurrent a3 unknown a3", True),
        ("a1 a2 a3 concurrent", True),
        ("a1 a2 concurrent", True),
        ("a1 a2 concurrent a3 failed", True),
        ("", True),
    ],
)
def test_the_checker_finds_a_compacted_key_that_does_not_end_on_its_newest(history, is_stale):
    writes = {id: write for id, write in WRITES.items() if id != "scheduled"}
    report = check(writes, [Arrival(id, "a", 100) for id in history.split()], compacted=["q"])
    assert (report.stale_keys, report.is_clean) == (["a"] * is_stale, not is_stale)


def test_the_checker_finds_an_early_message_and_a_wrong_key():
    assert check(WRITES, [Arrival("scheduled", "a", 99.99)]).early == ["scheduled"]
    assert check(WRITES, [Arrival("a1", "b", 100)]).phantom == ["a1"]


@pytest.mark.soak
@pytest.mark.timeout(400)
def test_a_short_chaos_run():
    said = tools.run(sys.executable, "-m", "runs.chaos", "--messages", 20_000, "--faults", 10, cwd=ROOT / "scripts")
    summary = json.loads(said)
    assert len(summary["by_kind"]) == 18
    assert summary["delivered"] > 10_000
    for report in (summary, summary["java_default_consumer"]):
        assert not any(report[name] for name in ("lost", "phantom", "early", "out_of_order", "repeated", "stale_keys"))


@pytest.mark.parametrize(
    ("effects", "dead", "found"),
    [
        ([1, 2], [3], {}),
        ([1], [3], {"lost": [2]}),
        ([1, 2, 2], [3], {"repeated": [2]}),
        ([1, 2, 3], [3], {"phantom": [3]}),
        ([2, 1], [3], {"out_of_order": [1]}),
        ([1], [2, 3], {"innocent_dead": [2]}),
        ([1, 2], [], {"guilty_not_dead": [3]}),
    ],
)
def test_the_checker_of_receivers(effects, dead, found):
    report = check_receivers({1: "works", 2: "is slow", 3: "crashes"}, [(number, "k") for number in effects], dead)
    assert {name: numbers for name, numbers in report.items() if numbers} == found


@pytest.mark.soak
@pytest.mark.timeout(400)
def test_a_short_chaos_run_of_captures():
    said = tools.run(sys.executable, "-m", "runs.chaos_capture", "--faults", 14, cwd=ROOT / "scripts")
    assert said.count("\nok ") == 8
