"""How long each screen of `relay web` takes with 10M messages, and what open tabs cost the database."""

import time
from concurrent.futures import ThreadPoolExecutor
from urllib.request import Request, urlopen
from uuid import uuid4

from runs.bench.rig import Figures, Results, Rig
from stack.postgres import Postgres, sql
from stack.process import wait_for
from stack.web import Web

_TOKEN = uuid4().hex
_REFRESH_GAP = 2  # as in the page's script
_TABS_OPEN_FOR = 20
_PAYLOAD = """('{"order": ' || n || ', "note": "' || repeat(md5(n::text), 2) || '"}')::json"""
# Without the trigger, for speed. The first message has failed, and holds its key.
_WAITING = f"""
INSERT INTO relay.outbox (seq, size, queue, key, payload, attempts, last_error, fault, due_at)
SELECT n, 100, 'orders', 'k' || n %% 10000, {_PAYLOAD}, (n = 1)::int, CASE WHEN n = 1 THEN 'too large' END,
       CASE WHEN n = 1 THEN 'message'::relay.fault END, CASE WHEN n = 1 THEN now() END
FROM generate_series(1, %(count)s) n
"""
_HISTORY = f"""
INSERT INTO relay.history
SELECT now() - (%(count)s - first) * interval '0.3 ms', now() + '1 day', first, first + 99, 100, 'orders', ARRAY(
    SELECT (n, now(), NULL, gen_random_uuid(), 0, 'k' || n %% 10000, NULL, {_PAYLOAD},
            NULL, NULL, NULL, NULL)::relay.delivered
    FROM generate_series(first, first + 99) n)
FROM generate_series(1, %(count)s, 100) first
"""


def fetch(web: Web, address: str, form: bytes | None = None, is_refresh: bool = False) -> tuple[str, str]:
    """The address that answered, and its page."""
    headers = {"Authorization": f"Bearer {_TOKEN}"} | ({"Relay-Refresh": "1"} if is_refresh else {})
    with urlopen(Request(web.url + address, form, headers), timeout=60) as response:
        return response.url.removeprefix(web.url), response.read().decode()


def screens(web: Web, url: str, count: int, is_waiting: bool) -> Figures:
    """The slowest of three requests, in milliseconds. None is answered from another's search."""
    middle = count // 200 * 100 + 1
    by_number = (
        "SELECT id FROM relay.outbox WHERE queue = 'orders' AND stage = 'push' AND seq = %s"
        if is_waiting
        else "SELECT (messages[1]).id FROM relay.history WHERE queue = 'orders' AND first_seq = %s"
    )
    [(id,)] = sql(url, by_number, [middle])
    addresses = {
        "overview": "",
        "queue": "queue?name=orders",
        "processes": "processes",
        "schedules": "schedules",
        "captures": "captures",
        "messages": "messages",
        "by queue": "messages?queue=orders",
        "by key": "messages?key=k7",
        "by absent id": f"messages?id={uuid4()}",
        "by time": "messages?since=40m&until=20m",
        "retrying": "messages?state=retrying",
        "blocked": "messages?state=blocked",
        "dead": "messages?state=dead",
        "delivered": "messages?state=delivered",
        "message": f"message?id={id}&queue=orders&seq={middle}",
    }
    figures = {name: max(_timed(web, address) for _ in range(3)) for name, address in addresses.items()}
    began = time.monotonic()
    action = "discard" if is_waiting else "replay"
    task, _ = fetch(web, f"preview?action={action}", f"pick=id%3D{id}%26queue%3Dorders%26seq%3D{middle}".encode())
    figures["preview's screen"] = 1000 * (time.monotonic() - began)
    wait_for(lambda: f"This would {action} 1 message" in fetch(web, task)[1], "the preview", timeout=600, every=0.25)
    return figures | {"preview's count": 1000 * (time.monotonic() - began)}


def _timed(web: Web, address: str) -> float:
    time.sleep(0 if address.startswith("message") else _REFRESH_GAP / 2)  # so that some meet a status that is due
    began = time.monotonic()
    fetch(web, address)
    return 1000 * (time.monotonic() - began)


def cost_of_tabs(postgres: Postgres, web: Web, addresses: list[str], seconds: float) -> float:
    """PostgreSQL's milliseconds of CPU a second, while a tab at each address asks as the page's script does."""
    end = time.monotonic() + seconds

    def tab(number: int) -> None:
        time.sleep(_REFRESH_GAP * number / len(addresses))
        while time.monotonic() < end:
            fetch(web, addresses[number], is_refresh=True)
            time.sleep(_REFRESH_GAP)

    began, before = time.monotonic(), postgres.cpu_seconds()
    with ThreadPoolExecutor(len(addresses)) as threads:
        list(threads.map(tab, range(len(addresses))))
    return 1000 * (postgres.cpu_seconds() - before) / (time.monotonic() - began)


def measure(postgres: Postgres, count: int, seconds: float, is_waiting: bool) -> Figures:
    name = f"web_{uuid4().hex[:8]}"
    url = postgres.create_database(name)
    sql(f"{url}?options=-csession_replication_role%3Dreplica", _WAITING if is_waiting else _HISTORY, {"count": count})
    sql(url, "SELECT setval('relay.seq', %s)", [count])
    sql(url, "VACUUM ANALYZE")
    sql(url, "CHECKPOINT")
    with Web(RELAY_DATABASE_URL=url, RELAY_WEB_TOKEN=_TOKEN) as web:
        wait_for(lambda: "has not answered" not in fetch(web, "")[1], "the first status")
        figures = screens(web, url, count, is_waiting)
        for screen, address in (("overview", ""), ("queue", "queue?name=orders")):
            for tabs in (1, 10):
                figures[f"CPU, {tabs} on {screen}"] = cost_of_tabs(postgres, web, [address] * tabs, seconds)
    sql(postgres.url(), f"DROP DATABASE {name} WITH (FORCE)")
    return {name: round(value, 1) for name, value in figures.items()}


def web(rig: Rig) -> Results:
    count, seconds = rig.scaled(10_000_000), max(_REFRESH_GAP, _TABS_OPEN_FOR * rig.scale)
    return {place: measure(rig.postgres, count, seconds, place == "waiting") for place in ("waiting", "history")}


CASES = {"web": web}
