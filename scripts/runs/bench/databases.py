"""One relay that serves many databases: what they cost at rest, with one of them busy, and with all of them."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from urllib.request import urlopen

import psycopg

from runs.bench.drains import arrival_times
from runs.bench.rig import RELAY, Figures, Results, Rig, load
from stack.daemon import Relay
from stack.postgres import Postgres, sql
from stack.process import free_port, wait_for

_SETTLE, _IDLE_FOR, _SCRAPE_GAP = 15, 30, 15
_BACKLOG = 1_000_000
_MOST_CONNECTIONS = """
SELECT coalesce(max(n), 0) FROM (
    SELECT count(*) AS n FROM pg_stat_activity WHERE application_name = 'outbox-relay' GROUP BY datname) each
"""


class Estate:
    """The databases are on a server of their own, which allows enough connections."""

    def __init__(self, rig: Rig, stack: ExitStack, count: int) -> None:
        self._rig = rig
        settings = {"max_connections": 5 * count + 20, "shared_buffers": "2GB", "max_wal_size": "16GB", "fsync": "off"}
        self._postgres = stack.enter_context(Postgres(None, None, **settings))
        self._postgres.create_database("migrated")
        names = [f"tenant{number}" for number in range(count)]
        self._urls = {name: self._postgres.create_database(name, False, "migrated") for name in names}

    @contextmanager
    def _serving(self, urls: str | Mapping[str, str], route: Mapping[str, str] = {}) -> Iterator[tuple[Relay, int]]:
        port = free_port()
        with Relay(urls, self._rig.kafka.bootstrap, {"queue": "*", **route}, http=f"127.0.0.1:{port}") as relay:
            wait_for(lambda: _is_ready(port), "every database to be served", 300, every=0.5)
            yield relay, port
            relay.stop()

    def idle(self, delivery: str) -> Figures:
        """After each database has had a message, and while the metrics are scraped."""
        with self._rig.fresh() as (_, [topic]), self._serving(self._urls, {"delivery": delivery}) as (relay, port):
            for url in self._urls.values():
                sql(url, "SELECT relay.send(%s, '1', 'key')", [topic])
            self._wait_archived()
            time.sleep(_SETTLE)
            most, started, before = 0, time.monotonic(), (relay.cpu_seconds(), self._postgres.cpu_seconds())
            with psycopg.connect(self._postgres.url(), autocommit=True) as watcher:
                for second in range(_IDLE_FOR):
                    if second % _SCRAPE_GAP == 0:
                        urlopen(f"http://127.0.0.1:{port}/metrics").read()
                    most = max(most, *watcher.execute(_MOST_CONNECTIONS).fetchall()[0])
                    time.sleep(1)
            own, postgres = relay.cpu_seconds() - before[0], self._postgres.cpu_seconds() - before[1]
            seconds = time.monotonic() - started
            return {
                "peak MiB": relay.peak_mib(),
                "% of a core": 100 * own / seconds,
                "PostgreSQL's %": 100 * postgres / seconds,
                "connections to a database": most,
                "threads": relay.processes()[0].num_threads(),
            }

    def one_busy(self, is_alone: bool) -> Figures:
        count, url = self._rig.scaled(_BACKLOG), self._urls["tenant0"]
        with self._rig.fresh() as (_, topics):
            sql(url, "SELECT relay.pause('*')")
            load(url, RELAY, topics, count)
            sql(url, "CHECKPOINT")
            with self._serving(url if is_alone else self._urls) as (relay, _):
                time.sleep(_SETTLE * min(1, 2 * self._rig.scale))
                sql(url, "SELECT relay.resume('*')")
                memory = self._drain(relay, topics, count)
            first, last = arrival_times(self._rig, topics, count)
        return {"msg/s": count / (last - first), "peak MiB": memory}

    def all_busy(self) -> Figures:
        each = max(self._rig.scaled(_BACKLOG) // len(self._urls), 1)
        count = each * len(self._urls)
        with self._rig.fresh() as (_, topics):
            for url in self._urls.values():
                sql(url, "SELECT relay.pause('*')")
                sql(url, _FILL, [topics[0], each])
            with self._serving(self._urls) as (relay, _):
                for url in self._urls.values():
                    sql(url, "SELECT relay.resume('*')")
                memory = self._drain(relay, topics, count)
            times = [record.timestamp()[1] / 1000 for record in self._rig.kafka.read(*topics)]
        return {"msg/s": count / (max(times) - min(times)), "peak MiB": memory, "duplicates": len(times) - count}

    def _drain(self, relay: Relay, topics: list[str], count: int) -> float:
        """Returns the relay's peak of memory."""
        wait_for(lambda: self._rig.kafka.count(*topics) >= count, "the drain", 900, every=0.5)
        self._wait_archived()
        return relay.peak_mib()

    def _wait_archived(self) -> None:
        for url in self._urls.values():
            wait_for(partial(_is_empty, url), "the archive", 900, every=0.2)


_FILL = """
INSERT INTO relay.outbox (queue, key, payload)
SELECT %s, 'key-' || n %% 10000, to_json(repeat(md5(n::text), 7)) FROM generate_series(1, %s) n
"""


def _is_empty(url: str) -> bool:
    return not sql(url, "SELECT 1 FROM relay.outbox LIMIT 1")


def _is_ready(port: int) -> bool:
    try:
        return bool(urlopen(f"http://127.0.0.1:{port}/readyz").read())
    except OSError:
        return False


def databases(count: int) -> Callable[[Rig], Results]:
    def case(rig: Rig) -> Results:
        with ExitStack() as stack:
            estate = Estate(rig, stack, count)
            trials: dict[str, Callable[[], Figures]] = {
                "idle": partial(estate.idle, "at-least-once"),
                "idle, exactly once": partial(estate.idle, "exactly-once"),
                "one busy, alone": partial(estate.one_busy, is_alone=True),
                "one busy, among the rest": partial(estate.one_busy, is_alone=False),
                "all busy": estate.all_busy,
            }
            return rig.alternate(trials)

    return case


CASES = {"databases-30": databases(30), "databases-300": databases(300)}
