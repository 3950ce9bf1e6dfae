"""Puts each problem that relay.status() finds into words, with its fix."""

import re
from collections.abc import Callable
from shlex import quote
from typing import NamedTuple

from relay.admin.words import count, size, span
from relay.failure import Cause
from relay.store.operating import Problem
from relay.trouble import Kind

_SHOWN_AS_STUCK = 5  # of each queue
_ADVISED_COMMAND = re.compile(r"`relay (?!run\b|worker\b)[a-z-]+")
_RESUMES = "the relay resumes by itself"
_BACKFILL_AGAIN = (
    "then `relay backfill --restart`. Rows that went without a message stay downstream until you delete them"
)
_OUTAGE_FIXES = {
    Cause.unreachable: f"bring Kafka back; {_RESUMES}",
    Cause.missing_topic: "create the topic; after a typo, `relay move {selected} --to QUEUE`",
    Cause.forbidden: "grant the relay's Kafka user Write and Describe on the topic, and for exactly-once Read too",
    Cause.no_transactions: "mend what the error names, or give its route `delivery: at-least-once`",
    Cause.illegal_name: "give its route a legal topic, or `relay move {selected} --to QUEUE`",
    Cause.offline: f"bring its broker back; {_RESUMES}",
    Cause.no_answer: f"look at the broker and the network to it; {_RESUMES}",
}
# What a relay reports of itself comes with its own summary.
_RELAY_FIXES = {
    Kind.database_unreachable: "run `relay check` where it runs",
    Kind.database_busy: f"end the lock or the shortage that the error names; {_RESUMES}",
    Kind.database_error: f"mend what the error names; {_RESUMES}. For a right: SELECT relay.grant('run', 'ROLE')",
    Kind.relay_cut_off: "run `relay check` where it runs",
    Kind.transaction_unknown: f"bring Kafka's brokers back, or mend what the error names; {_RESUMES}",
    Kind.log_unreadable: "run `relay check` where it runs, which names the setting or the right that is missing",
    Kind.too_many_stuck_keys: "mend the cause and `relay retry {selected} --state retrying`, or discard those messages",
    Kind.too_many_queues: "empty or merge some queues, or divide them among relays with different routes",
    Kind.kafka_slow: "raise the quota, or look at the broker and the network to it; messages go on at its pace",
    Kind.failing_while_locked: "mend the cause; the message shows its attempts again once that transaction has ended",
    Kind.housekeeping: "mend what the error names. Delivery goes on, but the database grows meanwhile",
}


class Words(NamedTuple):
    summary: str
    fix: str


def explain(problem: Problem) -> Words:
    kind = problem["kind"]
    if kind in _EXPLAINERS:
        return _EXPLAINERS[kind](problem)
    # A later release may report a kind that this one does not know.
    summary = f"The relay {problem['relay']} reports: {problem['summary']}." if "relay" in problem else f"{kind}."
    return Words(summary, _RELAY_FIXES.get(kind, "see `relay status --json`").format(selected=_selected(problem)))


def _selected(p: Problem) -> str:
    return f"--queue {quote(p.get('queue') or '')}"


def _session(p: Problem) -> str:
    return f"pid {p['pid']}, {p['application'] or 'unnamed'}" if p["pid"] else "a prepared transaction"


def _end_session(p: Problem) -> str:
    return f"end it, or `SELECT pg_terminate_backend({p['pid']})`" if p["pid"] else "end that transaction"


def _stuck_message(p: Problem) -> Words:
    what = f"A message of {p['queue']}" if p["key"] is None else f"Key {p['key']!r} of {p['queue']}"
    behind = f" {count(p['behind'])} behind it." if p["behind"] else ""
    others = f" {p['failing_in_queue']:,} are failing in this queue." if p["failing_in_queue"] > _SHOWN_AS_STUCK else ""
    return Words(
        f"{what} is stuck: message {p['id']} failed {count(p['attempts'], 'time')}: {p['error']}.{behind}{others}",
        f"mend the cause and `relay retry --id {p['id']}`, or set it aside: `relay discard --id {p['id']}`",
    )


def _outage(p: Problem) -> Words:
    what = p["queue"] if p["kind"] == "topic_unavailable" else f"Part of {p['queue']}"
    fix = _OUTAGE_FIXES.get(p["cause"], f"mend what the error names; {_RESUMES}")
    return Words(f"{what} is waiting: {p['error']}.", fix.format(selected=_selected(p)))


def _table_locked(p: Problem) -> Words:
    verb = "holds" if p["granted"] else "is waiting for"
    return Words(
        f"A transaction ({_session(p)}) {verb} a lock that stops writes to {', '.join(p['tables'])}.", _end_session(p)
    )


def _old_transaction(p: Problem) -> Words:
    age = "" if p["seconds"] is None else f", open for {span(p['seconds'])},"
    return Words(f"An old transaction ({_session(p)}){age} holds vacuum back.", _end_session(p))


def _skip_command(p: Problem, topic: str) -> str:
    record = f"--topic {quote(topic)} --partition {p['partition']} --offset {p['offset']}"
    return f"`relay skip --group {quote(p['group'])} {record}`"


def _slow_handler(p: Problem) -> Words:
    is_record = "offset" in p
    what = f"offset {p['offset']} of partition {p['partition']}" if is_record else f"message {p['id']}"
    take_it = _skip_command(p, p["queue"]) if is_record else f"`relay take-back {p['id']}`"
    return Words(
        f"The handler of {p['queue']} in {p['receiver']} has run unusually long, {span(p['seconds'])}, on {what}.",
        f"if it hangs, {take_it}, and give the handler a timeout",
    )


def _partition_stuck(p: Problem) -> Words:
    record = f"offset {p['offset']}" + (f" (id {p['id']})" if p["id"] else "")
    return Words(
        f"The inbox {p['group']} is stuck on partition {p['partition']} of {p['topic']}: the record at {record} "
        f"failed {count(p['attempts'], 'time')}: {p['error']}.",
        f"mend the cause, and it goes on by itself; or set the record aside: {_skip_command(p, p['topic'])}",
    )


def _of_capture(p: Problem) -> str:
    return f"{quote(p['table'])} --queue {quote(p['to'])}"


def _capture_outdated(p: Problem) -> Words:
    options = f"--columns {quote(','.join(p['columns']) or 'A,B')} --via {p['via']}{' --envelope' * p['envelope']}"
    again = f"mend that if need be, and run `relay capture {_of_capture(p)} {options}`, {_BACKFILL_AGAIN}"
    return Words(
        f"The capture of {p['table']} to {p['to']} no longer fits: {p['error']}.",
        f"`relay uncapture {_of_capture(p)}`" if p["is_dropped"] else again,
    )


def _row_unsent(p: Problem) -> Words:
    others = f" {p['count']:,} rows of the table are unsent." if p["count"] > 1 else ""
    return Words(
        f"The row {p['key']!r} of {p['table']} was not sent to {p['to']}: {p['error']}.{others}",
        f"change or delete the row; or mend the cause and `relay backfill {_of_capture(p)} --restart`",
    )


_EXPLAINERS: dict[str, Callable[[Problem], Words]] = {
    "stuck_message": _stuck_message,
    "topic_unavailable": _outage,
    "partition_unavailable": _outage,
    "slow_handler": _slow_handler,
    "partition_stuck": _partition_stuck,
    "topic_unreadable": lambda p: Words(
        f"The inbox {p['group']} cannot read the topic {p['topic']}: {p['error']}.",
        "create the topic, mend its name or the inbox's rights, or bring Kafka back",
    ),
    "no_connection": lambda p: Words(
        f"The handlers in {p['receiver']} cannot begin their transactions: {p['error']}.",
        "mend what the error names, or lower its concurrency; no attempt is counted meanwhile",
    ),
    "unserved": lambda p: Words(
        f"Nobody serves the pull queue {p['queue']}: {count(p['count'])} waiting.",
        "start a worker that has a handler for it",
    ),
    "bad_schedule": lambda p: Words(
        f"The schedule {p['schedule']} sends nothing: {p['error']}.",
        "call relay.schedule() again, or relay.unschedule()",
    ),
    "tick_overdue": lambda p: Words(
        f"The tick of the schedule {p['schedule']} is {span(p['seconds'])} overdue.",
        "start a relay or a worker, any of which sends it; or end a transaction that is changing the schedule",
    ),
    "table_locked": _table_locked,
    "old_transaction": _old_transaction,
    "no_relay": lambda p: Words(
        f"No relay is running: {count(p['count'])} waiting.",
        "start one with `relay run`; if one has been started, its log and /readyz say what it waits for",
    ),
    "relay_silent": lambda p: Words(
        f"The relay {p['relay']} has not been heard from for {span(p['seconds'])}, and its share waits.",
        f"restart it; other relays take over in {span(p['seconds_left'])}, when its lease runs out",
    ),
    "unrouted": lambda p: Words(
        f"{p['queue']} is unrouted: no running relay has a route for it. {count(p['count'])} waiting.",
        f"add a route, declare it as a pull queue, or `relay move {_selected(p)} --to QUEUE`",
    ),
    "stalled": lambda p: Words(
        f"{p['queue']} has stood still for {span(p['seconds'])}, and no relay says why.",
        "look at the relays' logs and /readyz, and restart them",
    ),
    "in_doubt": lambda p: Words(
        f"A relay has gone in the middle of a Kafka transaction, and {', '.join(p['queues'])} waits for its outcome.",
        "a running relay asks Kafka within seconds. If Kafka can never tell, "
        f"`SELECT relay.give_up_transaction('{p['transactional_id']}')` has its messages sent again, perhaps twice",
    ),
    "row_locked": lambda p: Words(
        f"Message {p['id']} of {p['queue']} is due, but a transaction has its row locked.", _end_session(p)
    ),
    "misnumbered": lambda _: Words(
        "The sequence relay.seq is behind the stored messages, as after a move by logical replication.",
        "start a relay, which mends it before it publishes, or `SELECT relay.mend_numbering()`",
    ),
    "dead": lambda p: Words(
        f"{p['queue']} has {count(p['count'], 'dead message')}.",
        f"`relay list {_selected(p)} --state dead`, then `relay retry` or `relay purge` with the same options",
    ),
    "dropped_queue": lambda p: Words(
        f"{p['queue']} has messages that were being sent while that pull queue was dropped.",
        f"declare it again with relay.create_queue(), or `relay move {_selected(p)} --to QUEUE`",
    ),
    "paused": lambda p: Words(f"{p['queue']} is paused.", f"`relay resume {quote(p['queue'])}`"),
    "old_prepared_transaction": lambda p: Words(
        f"The transaction {p['gid']!r}, prepared {span(p['seconds'])} ago, holds vacuum back.",
        "finish it with COMMIT PREPARED or ROLLBACK PREPARED",
    ),
    "capture_outdated": _capture_outdated,
    "adoption_outdated": lambda p: Words(
        f"The adopted table {p['table']} no longer fits: {p['error']}.",
        "run `relay adopt` on it again, and on any table that inherits from it",
    ),
    "row_unsent": _row_unsent,
    "slot_lost": lambda p: Words(
        f"The slot {p['name']} is lost, and no change is read from the log: {p['loss']}.",
        f"run `relay capture --via log` again for each table, which makes a new slot, {_BACKFILL_AGAIN}",
    ),
    "slot_unread": lambda p: Words(
        f"No relay is reading the log, and the slot {p['name']} holds {size(p['held_bytes'])} of WAL.",
        "start a relay, or `relay uncapture` the tables before the disk is full",
    ),
    "slot_behind": lambda p: Words(
        f"The slot {p['name']} holds {size(p['held_bytes'])} of WAL, and its reader is {size(p['lag_bytes'])} behind.",
        "let the relay catch up, and end any long transaction: the slot keeps the WAL since that began",
    ),
    "slot_unused": lambda p: Words(
        f"The slot {p['name']} was made for a capture that has not begun.",
        "if no `relay capture` is running, run it again; or `relay uncapture` any table, which drops the slot",
    ),
}


def aimed_at(database: str, advice: str) -> str:
    """A command that is advised for one database must not act on them all."""
    return _ADVISED_COMMAND.sub(rf"\g<0> --database {database}", advice) if database else advice
