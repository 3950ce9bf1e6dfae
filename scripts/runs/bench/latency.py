"""Writers driven by pgbench, and the time from their inserts to a consumer."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import quantiles

from confluent_kafka import TopicPartition

from runs.bench.rig import Contender, Figures, Rig
from stack.process import Program, wait_for


@contextmanager
def pgbench(rig: Rig, url: str, statement: str, *options: object) -> Iterator[Program]:
    script = rig.postgres.folder / "script.sql"
    script.write_text(f"\\set key random(1, 10000)\n{statement};\n")
    with Program(rig.postgres.bin / "pgbench", "-n", "-M", "prepared", "-f", script, *options, url) as program:
        yield program


def commits_a_second(program: Program) -> float:
    wait_for(lambda: not program.is_running, "pgbench", timeout=900, every=0.2)
    return float(re.findall(r"^tps = ([\d.]+)", program.log, re.MULTILINE)[0])


def timed_insert(contender: Contender, queue: str, each: int = 1, delay: float = 0) -> str:
    """Messages of 240 bytes that hold the time at which they are due."""
    due = f"clock_timestamp() + '{delay} s'"
    payload = f"""'[' || date_part('epoch', {due}) || ', "' || repeat(md5(random()::text), 7) || '"]'"""
    insert = contender.insert(f"'{queue}'", "'key-' || (:key + n)", payload)
    if delay:
        insert = insert.replace("headers)", "headers, deliver_at)") + f", {due}"
    return f"{insert} FROM generate_series(1, {each}) n"


def measure_latency(
    rig: Rig, contender: Contender, url: str, topic: str, rate: int, queue: str = "", delay: float = 0, seconds: int = 8
) -> Figures:
    return measure_delays(rig, url, topic, timed_insert(contender, queue or topic, delay=delay), rate, seconds, delay)


def measure_delays(
    rig: Rig, url: str, topic: str, statement: str, rate: int, seconds: int, delay: float = 0, before: bytes = b"["
) -> Figures:
    """One message a transaction, at random intervals. Its time stands after `before`. The first second is left out."""
    os.sync()  # or the write-back of an earlier load stalls every commit for a while
    ends = rig.kafka.ends(topic)
    consumer = rig.kafka.consumer([])
    consumer.assign([TopicPartition(*place, end) for place, end in ends.items()])
    consumer.poll(0.5)
    delays, started = [], time.time()
    with pgbench(rig, url, statement, "-R", rate, "-T", seconds, "-c", 8) as writers:
        while (record := consumer.poll(0.7 + delay)) is not None or writers.is_running:
            if record is not None:
                due = float((record.value() or b"").partition(before)[2].partition(b",")[0])
                if due > started + 1:
                    delays.append(time.time() - due)
    consumer.close()
    cuts = quantiles(delays, n=100, method="inclusive")
    return {"p50 ms": cuts[49] * 1000, "p99 ms": cuts[98] * 1000}
