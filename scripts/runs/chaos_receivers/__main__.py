"""Runs three processes, each with a worker and an inbox, breaks them and their database, and checks their effects."""

import argparse
import json
import sys
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from random import Random
from threading import Event

import psycopg

from runs.chaos import faults
from runs.chaos_receivers.checker import GUILTY, check
from stack.daemon import Relay
from stack.kafka import Kafka
from stack.postgres import Postgres, sql
from stack.process import Program, exit_on_sigterm, wait_for
from stack.proxy import Proxy

_SETUP = """
CREATE TABLE effects (step bigserial, number integer, key text);
SELECT relay.create_queue(name, '2 s', '100 ms', '1 s', max_attempts => 3) FROM unnest('{jobs,later}'::text[]) name
"""
# A number's parity gives its queue. A lot whose outcome is unknown can be sent again.
_SEND = """
INSERT INTO relay.outbox (queue, key, payload)
SELECT (ARRAY['jobs', 'events'])[1 + n %% 2], n %% 1000, json_build_array(n, behaviour)
FROM unnest(%s::integer[], %s::text[]) given (n, behaviour) WHERE relay.first_seen('chaos', n)
"""
_DEAD = """
SELECT (coalesce(payload, convert_from(payload_bytes, 'UTF8')::jsonb) ->> 0)::integer
FROM relay.messages WHERE state = 'dead'
"""
_LOT, _SECONDS_A_FAULT = 100, 4


def main() -> int:
    parser = argparse.ArgumentParser("scripts/chaos-receivers", description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--messages", type=int, default=100_000)
    parser.add_argument("--faults", type=int, default=80)
    parser.add_argument("--guilty", type=int, default=4, help="of each kind, for the worker and for the inbox")
    options = parser.parse_args()
    exit_on_sigterm()
    random, started = Random(options.seed), time.monotonic()
    sent = _behaviours(random, options.messages, options.guilty)
    tally: Counter[str] = Counter()

    with ExitStack() as stack:
        postgres, kafka = stack.enter_context(Postgres()), stack.enter_context(Kafka())
        url = postgres.create_database()
        sql(url, _SETUP)
        kafka.create_topic("events", 6)
        stack.enter_context(Relay(url, kafka.bootstrap, lease="2s"))
        proxies = [stack.enter_context(Proxy(postgres.port)) for _ in range(3)]
        processes = [stack.enter_context(_process(proxy.front(url), kafka.bootstrap)) for proxy in proxies]

        def restart_cleanly(random: Random) -> None:
            process = random.choice(processes)
            process.stop()
            process.start()

        def after_reviving(fault: faults.Fault) -> faults.Fault:
            def revive_and_inflict(random: Random) -> None:
                _revive(processes)
                fault(random)

            return revive_and_inflict

        kinds = {"kill": faults.kill(processes), "freeze": faults.freeze(processes), "rebalance": restart_cleanly}
        kinds |= {"kill PostgreSQL": faults.kill([postgres]), "cut from PostgreSQL": faults.cut(proxies)}
        kinds = {name: after_reviving(fault) for name, fault in kinds.items()}
        thread, over = stack.enter_context(ThreadPoolExecutor(1)), Event()
        stack.callback(over.set)
        nemesis = thread.submit(faults.inflict, kinds, random, tally, options.faults, over)
        _send(url, sent, seconds=options.faults * _SECONDS_A_FAULT)
        nemesis.result()

        def is_over() -> bool:
            _revive(processes)
            is_consumed = sum(kafka.committed("chaos", "events").values()) == kafka.count("events")
            return is_consumed and not sql(url, "SELECT 1 FROM relay.outbox WHERE stage <> 'dead' LIMIT 1")

        for _ in range(2):  # a record can be on its way from one to the other during the first look
            wait_for(is_over, "the receivers to finish", timeout=600, every=0.5)
        if crashed := [process.log[-2000:] for process in processes if "Traceback" in process.log]:
            raise SystemExit(f"A receiver crashed:\n{crashed[0]}")
        effects = sql(url, "SELECT number, key FROM effects ORDER BY step")
        dead = [number for (number,) in sql(url, _DEAD)]

    report = check(sent, effects, dead)
    summary = {"seed": options.seed, "seconds": round(time.monotonic() - started), "by_kind": tally}
    print(json.dumps(summary | {"effects": len(effects), "dead": len(dead)} | report, indent=2))
    return int(any(report.values()))


def _behaviours(random: Random, messages: int, guilty: int) -> dict[int, str]:
    sent = dict(enumerate(random.choices(("works", "fails once", "is slow"), (4000, 4, 1), k=messages)))
    for first in (0, 1):
        sent |= zip(random.sample(range(first, messages, 2), guilty * len(GUILTY)), GUILTY * guilty, strict=True)
    return sent


def _process(url: str, bootstrap: str) -> Program:
    names = [f"runs.chaos_receivers.application:{name}" for name in ("worker", "inbox")]
    command = (sys.executable, "-m", "relay", "worker", *names, "--stop-timeout", "1s")
    return Program(*command, DATABASE_URL=url, BOOTSTRAP=bootstrap, PYTHONPATH=":".join(sys.path))


def _revive(processes: Sequence[Program]) -> None:
    for process in processes:
        if not process.is_running:
            process.launch()


def _send(url: str, sent: dict[int, str], seconds: float) -> None:
    numbers = list(sent)
    while lot := numbers[:_LOT]:
        with suppress(psycopg.OperationalError):
            sql(url, _SEND, [lot, [sent[number] for number in lot]])
            del numbers[:_LOT]
        time.sleep(seconds * _LOT / len(sent))


if __name__ == "__main__":
    raise SystemExit(main())
