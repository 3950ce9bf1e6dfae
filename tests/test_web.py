"""The web page over HTTP: who gets in, what it shows, and what it changes. test_web_browser.py acts out its uses."""

import html
import json
import logging
import os
import re
import subprocess
import sys
from urllib.request import HTTPCookieProcessor, build_opener
from uuid import UUID, uuid4

import psycopg
import pytest
import yaml
from starlette.testclient import TestClient

from helpers import ROOT, cli, fill, one, rows, send, states
from relay.admin.status import read_status
from relay.config.model import Database
from relay.web import app as application
from relay.web import source
from relay.web.app import create_app
from stack.process import wait_for
from stack.proxy import Proxy
from stack.web import Web
from web_helpers import CAPTURES, SCREENS, TOKEN, deliver, fail, reference


@pytest.fixture
def serve(stack):
    def serve(urls, is_read_only=False, token=TOKEN):
        urls = urls if isinstance(urls, dict) else {"": urls}
        app = create_app({name: Database(url=url) for name, url in urls.items()}, TOKEN, is_read_only)
        return stack.enter_context(TestClient(app, headers={"Authorization": f"Bearer {token}"} if token else {}))

    return serve


@pytest.fixture
def client(url, serve):
    return serve(url)


def words(response):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", response.text)).split())


def wait_words(client, address, expected):
    try:
        return wait_for(lambda: expected in (text := words(client.get(address))) and text, timeout=30, every=0.1)
    except TimeoutError:
        assert expected in words(client.get(address))


def preview(client, expected, form=None, **query):
    """Returns the task's address."""
    address = str(client.post("/preview", params=query, data=form).url)
    wait_words(client, address, expected)
    return address


def confirm(client, task, expected, **form):
    address = str(client.post(task.replace("/task", "/confirm"), data={"confirmed": "yes"} | form).url)
    wait_words(client, address, expected)
    return address


ROUTES = application._FOR_LOOKING + application._FOR_CHANGING
CHANGES = [route.path for route in application._FOR_CHANGING if "POST" in route.methods]


@pytest.mark.parametrize("token", [None, "wrong"])
def test_nothing_but_the_style_is_served_without_the_token(token, db, url, serve):
    send(db, "private", "private")
    client = serve(url, token=token)
    client.cookies.update(dict.fromkeys(serve(url).get(f"/sign-in?token={TOKEN}").history[0].cookies, "9999999999.0"))
    answers = {(route.path, method): client.request(method, route.path) for route in ROUTES for method in route.methods}
    assert {path for (path, _), answer in answers.items() if answer.status_code != 401} == {
        "/style.css",
        "/live.js",
        "/icon.svg",
    }
    for answer in answers.values():
        assert "private" not in answer.text
        assert answer.headers["Content-Security-Policy"].startswith("default-src 'none'; script-src 'self'; ")


def test_signing_in_and_out(url, serve, monkeypatch):
    client = serve(url, token=None)
    assert client.get("/sign-in?token=é").status_code == 401
    for onward, reached in [("./messages?queue=a", "./messages?queue=a"), ("//127.0.0.1:1/", "./"), (".//x", "./")]:
        answer = client.post("/sign-in", data={"token": TOKEN, "next": onward}, follow_redirects=False)
        assert answer.headers["Location"] == reached
    cookie = answer.headers["Set-Cookie"]
    assert ("HttpOnly" in cookie, "SameSite=lax" in cookie, TOKEN in cookie, "Secure" in cookie) == (1, 1, 0, 0)
    [proof] = re.findall(r'name="proof" value="(\w+)"', client.get("/schedules").text)
    client.post("/sign-out", data={"proof": proof})
    assert client.get("/").status_code == 401

    behind_tls = client.get(f"/sign-in?token={TOKEN}", headers={"X-Forwarded-Proto": "https"}, follow_redirects=False)
    assert "Secure" in behind_tls.headers["Set-Cookie"]
    monkeypatch.setattr("relay.web.access._SIGNED_IN_FOR", -1)
    expired = client.get(f"/sign-in?token={TOKEN}", follow_redirects=False).headers["Set-Cookie"].partition(";")[0]
    assert client.get("/", headers={"Cookie": expired}).status_code == 401


def test_a_change_must_be_a_post_from_the_page_itself(db, url, serve):
    client = serve(url, token=None)
    [proof] = re.findall(r'name="proof" value="(\w+)"', client.get(f"/sign-in?token={TOKEN}&next=./schedules").text)
    for path in CHANGES:
        assert client.get(f"{path}?queue=q").status_code == 405
        for form, site in [({}, "same-origin"), ({"proof": "0"}, "same-origin"), ({"proof": proof}, "same-site")]:
            assert client.post(f"{path}?queue=q", data=form, headers={"Sec-Fetch-Site": site}).status_code == 403
    assert client.post("/pause?queue=q", data={"proof": proof, "more": "x" * 300_000}).status_code == 413
    assert serve(url).post("/pause?queue=q", headers={"Origin": "http://127.0.0.1:1"}).status_code == 403
    assert rows(db, "TABLE relay.pauses") == []
    client.post("/pause?queue=q", data={"proof": proof})
    assert rows(db, "TABLE relay.pauses") == [("q",)]


def test_read_only_offers_nothing_and_writes_nothing(db, url, serve):
    fill(db, "q", 5)
    deliver(db, "q", as_receipt=True)
    id = fail(db, send(db, "q", 1, "k"))
    db.execute("SELECT relay.pause('q')")
    client = serve(url, is_read_only=True)
    stored = "SELECT xmin::text, xmax::text, seq FROM relay.outbox UNION ALL SELECT xmin::text, xmax::text, 0 FROM relay.receipts"
    before = rows(db, stored)
    wait_words(client, "/", f"relay retry --id {id}")
    for address in (*SCREENS, "queue?name=q", f"message?id={id}"):
        answer = client.get(f"/{address}")
        assert (answer.status_code, re.findall(r'method="post" action="([^"]*)', answer.text)) == (200, ["./sign-out"])
    assert {client.post(f"{path}?action=replay&queue=q").status_code for path in CHANGES} == {403}
    assert (rows(db, stored), rows(db, "TABLE relay.pauses")) == (before, [("q",)])


@pytest.mark.parametrize(
    ("address", "status", "cause"),
    [
        ("messages?id=7", 400, "'7' is not a message's id"),
        ("messages?state=stuck", 400, "'stuck' is not a state"),
        ("messages?since=yesterday", 400, "'yesterday' is neither a duration"),
        ("messages?from=5", 400, "not a place in that search"),
        ("messages?from=[", 400, "json"),
        ("messages?key=%00", 400, "nicode"),
        ("message?id=7&queue=q&seq=x", 400, "must be a whole number"),
        (f"message?id={UUID(int=1)}", 404, "did not find"),
        (f"payload?id={UUID(int=1)}", 404, "has gone"),
        ("queue", 400, "names no queue"),
        ("queue?name=%00", 400, "NUL"),
        ("queue?name=q&database=eu", 404, "no database named 'eu'"),
        ("task?id=1", 404, "no longer known"),
    ],
    ids=str,
)
def test_a_bad_address_is_told_its_cause(address, status, cause, shared_client):
    answer = shared_client.get(f"/{address}")
    assert (answer.status_code, cause in words(answer)) == (status, True), words(answer)


@pytest.fixture(scope="module")
def shared_client(postgres):
    app = create_app({"": Database(url=postgres.create_database(template="migrated", migrated=False))}, TOKEN)
    with TestClient(app, headers={"Authorization": f"Bearer {TOKEN}"}) as client:
        wait_words(client, "/", "The outbox is empty")
        yield client


def test_empty_screens_say_what_to_do(shared_client):
    advice = ["relay.send(", "relay.send(", "relay run", "relay.schedule(", "relay capture"]
    for address, what in zip(SCREENS, advice, strict=True):
        assert what in words(shared_client.get(f"/{address}"))


def test_an_action_needs_a_selection(shared_client):
    assert "No message is selected" in words(shared_client.post("/preview?action=purge"))
    assert "must be one of" in words(shared_client.post("/preview?action=drop&queue=q"))
    preview(shared_client, "name one queue", {"tombstone": "on"}, action="purge", key="k")


def test_a_link_finds_a_message_that_has_moved_on(db, client):
    id = send(db, "typo", "wanted", "k")
    address = f"/message?{reference(db, id)}"
    db.execute("UPDATE relay.outbox SET queue = 'right'")
    deliver(db, "right")
    assert f"{id} delivered" in words(client.get(address))


def test_large_and_binary_payloads_are_cut_but_can_be_had_whole(db, client):
    db.execute("SELECT relay.set_max_message_bytes(16777216)")
    text, data = json.dumps(["é" * 10] * 640_000, ensure_ascii=False), os.urandom(2**20) * 16
    ids = [
        one(db, "SELECT relay.send('q', %s::text)", text),
        one(db, "SELECT relay.send('q', payload_bytes => %b)", data),
        one(db, "SELECT relay.send('q', '1', headers => jsonb_build_object('h', repeat('x', 5000000)))"),
    ]
    for _ in ("waiting", "delivered"):
        assert len(client.get("/messages").text) < 20_000
        pages = [client.get(f"/message?id={id}") for id in ids]
        assert all(len(page.text) < 300_000 for page in pages)
        assert "only its beginning" in words(pages[0])
        assert data[:16].hex(" ") in pages[1].text
        assert [client.get(f"/payload?id={id}").content for id in ids[:2]] == [text.encode(), data]
        deliver(db, "q")


def test_only_what_was_previewed_is_done_and_only_once(db, client, caplog):
    caplog.set_level(logging.INFO, "relay")
    fill(db, "q", 3, keys=1)
    deliver(db, "q")
    task = preview(client, "This would replay 3 messages", action="replay", queue="q", key="k0")
    fill(db, "q", 1, keys=1, start=3)
    deliver(db, "q")
    assert states(db) == {"delivered": 4}
    for _ in range(2):
        assert confirm(client, task, "Replayed 3 messages") == task
    assert rows(db, "SELECT payload FROM relay.outbox ORDER BY seq") == [(0,), (1,), (2,)]
    logged = [record.getMessage() for record in caplog.records if "web.action" in record.getMessage()]
    assert [re.sub(r"task=\w+ ", "", line) for line in logged] == [
        'web.action_started action=replay queue=q key="(given)" matched=3 client=testclient',
        "web.action_ended action=replay outcome=done count=3 left=0",
    ]

    task = preview(client, "This would move 3 messages to a", {"to": "a"}, action="move", queue="q")
    confirm(client, task, "This would move 3 messages to b", to="b")
    confirm(client, task, "This would move 3 messages to a", to="a")  # the first preview has been dropped
    assert rows(db, "SELECT DISTINCT queue FROM relay.outbox") == [("q",)]


def test_a_pick_is_that_message_and_not_its_replay(db, client):
    id, other, gone = (send(db, "q", n, "k") for n in range(3))
    deliver(db, "q")
    picks = {"pick": [reference(db, each) for each in (other, id, gone)]}
    db.execute("UPDATE relay.history SET messages = messages[1:2]")
    confirm(client, preview(client, "Left out: 1 message that moved", picks, action="replay"), "Replayed 2 messages")
    assert rows(db, "SELECT id FROM relay.outbox ORDER BY seq") == [(id,), (other,)]
    preview(client, "Left out: 2 messages in another state", picks, action="discard")
    picks = {"pick": [reference(db, id, "delivered"), reference(db, other, "ready")]}
    confirm(client, preview(client, "This would purge 2 messages", picks, action="purge"), "Purged 2 messages")
    assert set(rows(db, "SELECT id, state FROM relay.messages")) == {(id, "ready"), (other, "delivered")}
    picks = {"pick": [reference(db, id), reference(db, other)]}
    deliver(db, "q")
    assert "only originals" in words(client.get(preview(client, "would replay 1 message", picks, action="replay")))


def test_older_values_of_a_compacted_topic_are_sent_only_when_allowed(db, client):
    db.execute("INSERT INTO relay.destinations VALUES ('q', 'q', 'exactly-once', 'compacted', true)")
    ids = [send(db, "q", n, "k") for n in range(3)]
    deliver(db, "q")
    picks = {"pick": [reference(db, id) for id in ids[:2]]}
    task = preview(client, "There is nothing to replay", picks, action="replay")
    assert "Left alone: 2 messages" in words(client.get(task))
    task = confirm(client, task, "This would replay 2 messages", allow_older="on")
    confirm(client, task, "Replayed 2 messages", allow_older="on")
    assert rows(db, "SELECT payload FROM relay.outbox ORDER BY seq") == [(0,), (1,)]


def test_an_action_shows_its_progress_and_can_be_stopped(db, connect, client):
    fill(db, "q", 5000)
    task = preview(client, "This would discard 5,000 messages", action="discard", queue="q")
    locker = connect()
    locker.execute("SELECT FROM relay.outbox WHERE seq = 2500 FOR UPDATE")
    confirm(client, task, "Discarded 2,000 of 5,000 messages so far")
    assert "running" in words(client.get("/activity"))
    client.post(task.replace("/task", "/stop"))
    wait_words(client, task, "Stopped after 2,000 messages")
    locker.commit()
    assert states(db) == {"dead": 2000, "ready": 3000}


def test_a_hanging_handler_has_a_button_that_takes_its_message_back(db, client):
    db.execute("SELECT relay.create_queue('jobs', lease => '1 hour')")
    id = send(db, "jobs")
    db.execute("SELECT relay.receive('jobs')")
    troubles = [
        {"kind": "slow_handler", "queue": "jobs", "id": str(id), "seconds": 99},
        {"kind": "partition_stuck", "topic": "t", "partition": 0, "offset": 0, "id": None, "attempts": 3, "error": "e"},
    ]
    db.execute(
        "INSERT INTO relay.receivers VALUES (1, 'infinity', 'w', 'g', '{jobs}', '{t}', 1, %s)", [json.dumps(troubles)]
    )
    wait_words(client, "/", "Take it back")
    take_back, skip = (html.unescape(each) for each in re.findall(r'action="\.(/preview[^"]*)', client.get("/").text))
    task = str(client.post(take_back).url)
    wait_words(client, task, "This would take back 1 message")
    confirm(client, task, "Took back 1 message")
    assert states(db) == {"retrying": 1}

    task = str(client.post(skip).url)
    wait_words(client, task, "This would set aside 1 record")
    confirm(client, task, "Set aside")
    wait_for(lambda: rows(db, 'DELETE FROM relay.skips RETURNING scope, partition, "offset"') == [("g/t", 0, 0)])
    wait_words(client, task, "Set aside 1 record")


def test_captures_and_problems_of_an_unknown_kind(url, serve, monkeypatch):
    monkeypatch.setattr(source, "read_status", lambda caller: read_status(caller) | CAPTURES)
    client = serve(url)
    shown = wait_words(client, "/captures", "250,000 of about 1,000,000 rows")
    assert all(part in shown for part in ("Lag1.5 MiB", "holds48 MiB", "envelope", "not started", "7 rows so far"))
    assert "The slot has been lost. Capture the table again." in words(client.get("/"))


def test_many_tabs_share_each_reading(db, url, serve, monkeypatch):
    calls = []

    class Counting(source.Session):
        def call(self, name, /, **given):
            calls.append((self._database.url, name))
            return super().call(name, **given)

    monkeypatch.setattr(source, "Session", Counting)
    monkeypatch.setattr(source, "_REFRESH_GAP", 3600)
    send(db, "q")
    client = serve(url)
    wait_words(client, "/", "No relay is running")
    for address in (*SCREENS, "queue?name=q") * 10:
        assert client.get(f"/{address}", headers={"Relay-Refresh": "1"}).status_code == 200
    assert [calls.count((url, name)) for name in ("status", "browse", "queue_details")] == [1, 1, 1]


def test_a_database_that_is_away_or_silent_holds_up_no_other(
    postgres, db, url, new_database, serve, stack, monkeypatch
):
    monkeypatch.setattr(source, "_SLOW_AFTER", 1)
    monkeypatch.setattr(source, "_REFRESH_GAP", 0.1)
    send(db, "here")
    other = new_database()
    proxy = stack.enter_context(Proxy(postgres.port))
    client = serve({"us": proxy.front(other), "eu": url, "new": new_database(migrated=False)})
    wait_words(client, "/messages?database=us", "There are no messages")
    shown = wait_words(client, "/", "The database new cannot be read")
    assert "run relay migrate" in shown
    assert client.post("/pause?queue=here").status_code == 404  # it must say where

    proxy.silence()
    wait_words(client, "/", "The database us has not answered yet")
    task = preview(client, "This would discard 1 message", database="eu", action="discard", queue="here")
    confirm(client, task, "Discarded 1 message")
    assert "us has not answered yet" in wait_words(client, "/", "eu here has 1 dead message")

    proxy.refusing = True
    proxy.cut()
    assert "No problems" not in wait_words(client, "/", "The database us is away")
    assert (client.get("/messages?database=us").status_code, client.get("/messages?database=eu").status_code) == (
        503,
        200,
    )
    proxy.refusing = False
    wait_for(lambda: "The database us" not in words(client.get("/")))


def test_it_needs_only_the_rights_of_an_admin(postgres, db, url, serve):
    role = f"operator_{uuid4().hex[:8]}"
    db.execute(f"CREATE ROLE {role} LOGIN; SELECT relay.grant('admin', '{role}')")
    fill(db, "q", 3, keys=1)
    deliver(db, "q")
    db.execute("UPDATE relay.history SET delivered_at = now() - interval '21 s'")
    id = fail(db, send(db, "q", 1, "k0"))
    send(db, "q", 2, "k0")
    client = serve(url.replace("postgres@", f"{role}@"))
    wait_words(client, "/", "is stuck")
    for address in (*SCREENS, "queue?name=q", f"message?id={id}", f"payload?id={id}"):
        assert client.get(f"/{address}").status_code == 200, words(client.get(f"/{address}"))
    wait_words(client, "/queue?name=q", "peak 0.3/s")
    confirm(client, preview(client, "would discard 1", {"pick": reference(db, id)}, action="discard"), "Discarded 1")


def test_a_database_that_is_not_in_utf8(new_database, serve):

    url = new_database(encoding="SQL_ASCII")
    with psycopg.connect(url, autocommit=True, client_encoding="UTF8") as db:
        good = one(db, "SELECT relay.send('q', %s::text, 'é')", '"' + "é" * 100 + '"')
        bad = one(
            db, r"""SELECT relay.send('q', convert_from('"\377"', 'SQL_ASCII'), convert_from('k\377', 'SQL_ASCII'))"""
        )
    client = serve(url)
    assert "k?" in words(client.get("/messages"))
    assert "é" * 100 in words(client.get(f"/message?id={good}"))
    assert '"?"' in words(client.get(f"/message?id={bad}"))


def test_the_command(url):
    with Web("--read-only", RELAY_DATABASE_URL=url, RELAY_WEB_TOKEN=TOKEN) as web:
        assert "cannot listen on" in cli("web", "--listen", f"127.0.0.1:{web.port}", url=url, code=2)
        assert (web.stop(), TOKEN in web.log, "read_only=True" in web.log) == (0, False, True)
    assert "[default: 127.0.0.1:9470]" in cli("web", "--help", COLUMNS="200")


def test_the_compose_file_serves_it_on_the_hosts_loopback(url):
    service = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]["web"]
    command, option, address = service["command"]
    assert (command, service["ports"]) == ("web", [f"127.0.0.1:9470:{address.removeprefix('0.0.0.0:')}"])
    with Web(option, "127.0.0.1:0", DATABASE_URL=url, RELAY_CONFIG=str(ROOT / "config/relay.yaml")) as web:
        assert b"Overview" in build_opener(HTTPCookieProcessor).open(web.sign_in_link).read()


def test_without_the_extra_only_this_command_is_missed(url):
    program = "import sys; sys.modules.update(starlette=None, uvicorn=None, jinja2=None); from relay.cli.main import main; main()"
    run = {"env": os.environ | {"RELAY_DATABASE_URL": url}, "capture_output": True, "text": True}
    status, web = (subprocess.run([sys.executable, "-c", program, name], **run) for name in ("status", "web"))
    assert (status.returncode, web.returncode) == (0, 2)
    assert 'pip install ".[web]"' in web.stderr


def test_ticks_are_taken_in_one_step_and_never_their_twins(db, client):
    db.execute("SELECT relay.send('q', to_json(n), 'k', id => %s) FROM generate_series(1, 3) n", [id := uuid4()])
    picks = {"pick": [f"id={id}&queue=q&seq={seq}" for (seq,) in rows(db, "SELECT seq FROM relay.outbox LIMIT 2")]}
    confirm(client, preview(client, "would discard 2", picks, action="discard"), "Discarded 2 messages")
    assert rows(db, "SELECT count(*), count(DISTINCT xmin::text) FROM relay.outbox WHERE stage = 'dead'") == [(2, 1)]


def test_a_purge_takes_no_more_than_was_previewed(db, client):
    fill(db, "q", 5)
    db.execute("UPDATE relay.outbox SET stage = 'dead' WHERE payload::text = '0'")
    task = preview(client, "would purge 1 message", action="purge", state="dead")
    db.execute("UPDATE relay.outbox SET stage = 'dead'")
    confirm(client, task, "5 match now")
    assert states(db) == {"dead": 5}


def test_a_purge_takes_no_other_than_was_previewed(db, client):
    fill(db, "q", 2)
    make_dead = "UPDATE relay.outbox SET stage = CASE payload::text WHEN %s THEN 'dead' ELSE 'push' END::relay.stage"
    db.execute(make_dead, ["0"])
    task = preview(client, "would purge 1 message", action="purge", state="dead")
    db.execute(make_dead, ["1"])
    confirm(client, task, "Nothing was changed. Other messages match now")
    assert states(db) == {"dead": 1, "ready": 1}


def test_an_erasure_says_what_it_would_leave_and_does_not_keep_the_key(db, client):
    send(db, "q", 1, "private")
    preview(client, "Left: 1 undelivered message in q", action="purge", key="private")
    confirm(client, preview(client, "would purge 1", action="purge", key="private", queue="q"), "Purged 1")
    assert words(client.get("/activity")).count("key (erased)") == 1


def test_a_backtick_stays_in_an_advised_command(db, client):
    db.execute("SELECT relay.pause('a`b')")
    wait_words(client, "/", "relay resume 'a`b'")


def test_a_button_means_its_own_queue_key_and_pause(db, client):
    id = send(db, "a*", 1, "bytes:6162")
    send(db, "ab", 1, "bytes:6162"), send(db, "a*", 1, "ab")
    screen = html.unescape(client.get(f"/message?{reference(db, id)}").text)
    [erase] = [address for address in re.findall(r'action="\./(preview[^"]*)"', screen) if "key=" in address]
    task = str(client.post(erase).url)
    wait_words(client, task, "would purge 1 message")
    confirm(client, task, "Purged 1 message")
    assert rows(db, "SELECT queue, key FROM relay.messages ORDER BY seq") == [("ab", "bytes:6162"), ("a*", "ab")]
    db.execute("SELECT relay.pause('*'), relay.pause('billing')")
    client.post("/resume", params={"queue": "*"})
    assert rows(db, "SELECT pattern FROM relay.pauses") == [("billing",)]


def test_a_short_token_is_refused(url):
    assert "at least 16 characters" in cli("web", url=url, code=2, RELAY_WEB_TOKEN="short")
