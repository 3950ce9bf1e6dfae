"""Puts each problem that relay.status() finds into words, with its fix."""

from collections.abc import Mapping
from shlex import quote
from typing import Any

from relay.cli.display import count, span


def explain(problem: Mapping[str, Any]) -> tuple[str, str]:
    p = problem
    queue, selected = p.get("queue"), f"--queue {quote(p.get('queue', ''))}"
    match p["kind"]:
        case "stuck_message":
            what = f"Key {p['key']!r} of {queue} is stuck" if p["key"] is not None else f"A message of {queue} is stuck"
            behind = f" {count(p['behind'])} behind it." if p["behind"] else ""
            others = f" {p['failing_in_queue']:,} are failing in this queue." if p["failing_in_queue"] > 5 else ""
            return (
                f"{what}: message {p['id']} failed {count(p['attempts'], 'time')}: {p['error']}.{behind}{others}",
                f"mend the cause and `relay retry --id {p['id']}`, or set it aside: `relay discard --id {p['id']}`",
            )
        case "topic_unavailable" if "cannot be reached" in p["error"]:
            return f"{queue} is waiting: {p['error']}.", "bring Kafka back; the relay resumes by itself"
        case "topic_unavailable":
            return (
                f"{queue} is waiting: {p['error']}.",
                f"create the topic or grant Write on it; after a typo, `relay move {selected} --to QUEUE`",
            )
        case "partition_unavailable":
            return f"Part of {queue} is waiting: {p['error']}.", "bring its broker back; the relay resumes by itself"
        case "no_relay":
            return f"No relay is running: {count(p['count'])} waiting.", "start one with `relay run`"
        case "unrouted":
            return (
                f"{queue} is unrouted: no running relay has a route for it. {count(p['count'])} waiting.",
                f"add a route, declare it as a pull queue, or `relay move {selected} --to QUEUE`",
            )
        case "relay_cut_off":
            return f"The relay {p['relay']} cannot reach Kafka.", "run `relay check` where it runs"
        case "dead":
            return (
                f"{queue} has {count(p['count'], 'dead message')}.",
                f"`relay list {selected} --state dead`, then `relay retry` or `relay purge` with the same options",
            )
        case "dropped_queue":
            return (
                f"{queue} has messages that were being sent while that pull queue was dropped.",
                f"declare it again with relay.create_queue(), or `relay move {selected} --to QUEUE`",
            )
        case "paused":
            return f"{queue} is paused.", f"`relay resume {quote(p['queue'])}`"
        case "old_transaction":
            age = f", open for {span(p['seconds'])}," if p["seconds"] is not None else ""
            return (
                f"An old transaction (pid {p['pid']}, {p['application'] or 'unnamed'}){age} holds vacuum back.",
                f"end it, or `SELECT pg_terminate_backend({p['pid']})`",
            )
        case "old_prepared_transaction":
            return (
                f"The transaction {p['gid']!r}, prepared {span(p['seconds'])} ago, holds vacuum back.",
                "finish it with COMMIT PREPARED or ROLLBACK PREPARED",
            )
        case _:
            return (
                f"The capture of {p['table']} no longer fits: a column or trigger is gone, or its partitions changed.",
                "call relay.capture() on it again; rows that came or went with a partition were not sent",
            )
