"""An operator at the web page, in Chromium."""

import json
import re
import sys
import threading
from datetime import timedelta
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlencode

import pytest
import uvicorn
from playwright.sync_api import expect

from helpers import ROOT, fill, in_thread, one, payloads, rows, send, states, wait_drained, wait_states
from relay.config.model import Database
from relay.web.app import create_app
from stack.browser import chromium
from stack.process import Program, free_port, wait_for
from stack.proxy import Proxy
from stack.web import Web
from web_helpers import SCREENS, TOKEN, fail

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")  # Playwright keeps an event loop running, which other tests must not meet
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    """It must run with no error, break no policy, and ask only loopback for anything."""
    faults = []
    with browser.new_context() as context:
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("dialog", faults.append)
        page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda asked: asked.url.startswith("http://127.0.0.1:") or faults.append(asked.url))
        yield page
    assert faults == []


@pytest.fixture
def serve(stack, monkeypatch):
    monkeypatch.setattr("relay.web.source._REFRESH_GAP", 0.1)

    def serve(url):
        port = free_port()
        server = uvicorn.Server(uvicorn.Config(create_app({"": Database(url=url)}, TOKEN), port=port, log_config=None))
        thread = threading.Thread(target=server.run, daemon=True)
        thread.start()
        stack.callback(thread.join, 30)
        stack.callback(setattr, server, "should_exit", True)
        wait_for(lambda: server.started)
        return f"http://127.0.0.1:{port}/"

    return serve


@pytest.fixture
def root(url, serve, page):
    """Where the page is, which the browser has signed in to."""
    root = serve(url)
    page.goto(f"{root}sign-in?token={TOKEN}")
    return root


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def sees(page, text):
    expect(page.locator("main")).to_contain_text(text)


def test_without_the_token(db, url, page):
    send(db, "private")
    with Web(RELAY_DATABASE_URL=url) as web:
        assert page.goto(f"{web.url}messages?state=ready").status == 401
        page.get_by_label("Token").fill("a guess")
        page.keyboard.press("Enter")
        sees(page, "That is not the token")
        assert "private" not in page.content()
        page.get_by_label("Token").fill(web.sign_in_link.partition("=")[2])
        page.keyboard.press("Enter")
        sees(page, "private")
        assert page.url == f"{web.url}messages?state=ready"
        press(page, "Sign out")
        assert page.goto(web.url).status == 401
        page.goto(web.sign_in_link)
        sees(page, "No relay is running")
        assert (page.url, page.context.cookies(web.url)) == (web.sign_in_link.partition("sign-in")[0], [])
        web.stop()
        expect(page.get_by_role("alert")).to_contain_text("relay web does not answer")


def test_a_stuck_key(db, kafka, start_relay, page, root):
    topic = kafka.create_topic(partitions=1, config={"max.message.bytes": "4000"})
    large = one(db, "SELECT string_agg(md5(n::text), '') FROM generate_series(1, 500) n")
    bad, *_ = (send(db, topic, payload, "ada") for payload in (large, "second", "third"))
    start_relay({"queue": "*", "retry": {"initial": "1h", "max": "1h"}})
    sees(page, f"The key ada of {topic} is stuck after 1 failure, with 2 messages behind it")
    page.get_by_role("link", name=topic).click()
    expect(page.locator("#stuck tbody tr")).to_contain_text(["second", "third"])
    expect(page.locator("#route")).to_contain_text(re.compile(rf"Topic\s*{topic}\s*Delivery\s*at-least-once"))
    page.get_by_role("link", name="View", exact=True).click()
    sees(page, "too large")
    expect(page.locator("#neighbours .badge")).to_have_text(["retrying", "blocked", "blocked"])

    press(page, "Discard…")
    sees(page, "This would discard 1 message")
    assert states(db) == {"retrying": 1, "blocked": 2}
    press(page, "Discard 1 message")
    wait_states(db, dead=1, delivered=2)
    page.get_by_role("link", name="Back to the overview").click()
    sees(page, "has 1 dead message")
    db.execute("""UPDATE relay.outbox SET payload = '"mended"' WHERE id = %s""", [bad])
    press(page, "Retry…")
    press(page, "Retry 1 message")
    wait_drained(db)
    assert payloads(kafka, topic) == ["second", "third", "mended"]
    page.get_by_role("link", name="Back to the overview").click()
    sees(page, "No problems")


def test_a_mistyped_queue_by_keyboard_alone(db, kafka, topic, start_relay, page, root):
    def tab_to(name):
        target = page.get_by_role("button", name=name)
        expect(target).to_be_visible()
        wait_for(lambda: page.keyboard.press("Tab") or target.evaluate("it => it === document.activeElement"), every=0)
        page.keyboard.press("Enter")

    start_relay(topic)
    fill(db, "ordres", 5, keys=1)
    sees(page, "ordres is unrouted")
    tab_to("Move to another queue")
    expect(page.get_by_label("To the queue")).to_be_focused()
    page.keyboard.type(f"{topic}\n")
    sees(page, f"This would move 5 messages to {topic}")
    tab_to("Move 5 messages")
    sees(page, "Moved 5 messages")
    wait_drained(db)
    assert payloads(kafka, topic) == [0, 1, 2, 3, 4]


def test_a_replay_of_a_selection_and_of_a_search(db, kafka, topic, start_relay, page, root):
    start_relay()
    fill(db, topic, 60, keys=1)
    wait_drained(db)
    page.get_by_role("link", name="Messages", exact=True).click()
    page.get_by_label("Key").fill("k0")
    page.get_by_label("State").select_option("delivered")
    press(page, "Search")
    expect(page).to_have_url(f"{root}messages?state=delivered&key=k0")
    page.get_by_role("link", name="Next page").click()
    expect(page.locator("tbody .clip")).to_have_text([str(n) for n in range(9, -1, -1)])
    expect(page.get_by_role("button", name="Replay…")).to_be_disabled()
    page.get_by_label("Select all").check()
    page.get_by_label("Select message").first.uncheck()
    press(page, "Replay…")
    press(page, "Replay 9 messages")
    sees(page, "Replayed 9 messages")
    wait_drained(db)

    page.goto(f"{root}messages?queue={topic}&since=1h")
    press(page, "Replay all…")
    press(page, "Replay 60 messages")
    sees(page, "Replayed 60 messages")
    wait_drained(db)
    assert payloads(kafka, topic) == [*range(60), *range(9), *range(60)]
    page.get_by_role("link", name="Activity").first.click()
    expect(page.locator("tbody tr")).to_contain_text([f"queue {topic}", "9 selected messages"])


def test_an_erasure(db, kafka, start_relay, page, root):
    topic = kafka.create_topic(partitions=1, config={"cleanup.policy": "compact"})
    key = " ada\r\n@example.com"
    start_relay()
    id, *_ = (send(db, topic, n, each) for n, each in enumerate((key, key, "bo")))
    wait_drained(db)
    wait_for(lambda: rows(db, "SELECT FROM relay.destinations WHERE is_compacted"))
    page.goto(f"{root}message?id={id}")
    press(page, "Erase this key…")
    page.get_by_label("tombstone").check()
    press(page, "Purge 2 messages")
    sees(page, "This would purge 2 messages, and send the key")
    press(page, "Purge 2 messages")
    sees(page, "Purged 3 messages")
    sees(page, "does not reach Kafka's own copies")
    assert rows(db, "SELECT key FROM relay.messages") == [("bo",)]
    *_, last = kafka.read(topic)
    assert (last.key(), last.value()) == (key.encode(), None)
    assert page.goto(f"{root}message?id={id}").status == 404


def test_a_live_update_keeps_what_is_typed_ticked_and_selected(postgres, db, url, serve, page, stack):
    proxy = in_thread(stack.enter_context, Proxy(postgres.port)).result()  # its event loop cannot start in Playwright's
    send(db, "q", "first")
    page.goto(f"{serve(proxy.front(url))}sign-in?token={TOKEN}&next=./messages")
    page.keyboard.press("/")
    page.keyboard.type("half a na")
    send(db, "q", "second")
    sees(page, "second")
    page.keyboard.type("me")
    page.get_by_label("Select message").first.check()
    db.execute("DELETE FROM relay.outbox; SELECT relay.send('q', '\"third\"')")

    proxy.refusing = True
    proxy.cut()
    sees(page, "The database is away")
    proxy.refusing = False
    expect(page.get_by_text("The database is away")).to_be_hidden()
    expect(page.get_by_label("Queue")).to_have_value("half a name")
    expect(page.locator("tbody tr")).to_contain_text(["first", "second"])
    expect(page.get_by_label("Select message").first).to_be_checked()

    page.get_by_label("Select message").first.uncheck()
    page.get_by_text("third").select_text()
    db.execute("DELETE FROM relay.outbox")
    page.wait_for_timeout(2500)  # longer than the gap between updates
    assert page.evaluate("getSelection().toString()").strip() == '"third"'
    page.get_by_role("heading", name="Messages").click()
    sees(page, "There are no messages")


def test_a_long_search_stops_and_goes_further_when_asked(db, page, root, monkeypatch):
    monkeypatch.setattr("relay.web.messages._SEARCH_FOR", timedelta(0))
    fill(db, "q", 200)
    send(db, "q", "the needle", "needle")
    page.goto(f"{root}messages?key=needle")
    sees(page, "Nothing found so far")
    page.get_by_role("link", name="Search further").click()
    sees(page, "the needle")


def test_users_text_stays_text_and_fits_a_phone(db, page, root):
    text = "\"'></script><img src=x onerror=alert(1)>{{7*7}}`&amp;\u202e" + "w" * 120
    db.execute("SELECT relay.schedule(%(t)s, '0 0 1 1 *', %(t)s, '1'), relay.pause(%(t)s)", {"t": text})
    db.execute("SELECT relay.add_member(gen_random_uuid(), %(t)s, ARRAY[%(t)s], '1 hour')", {"t": text})
    id = one(db, "SELECT relay.send(%s, %s, %s, %s)", text, json.dumps({text: text}), text, json.dumps({text: text}))
    fail(db, id, text)
    db.execute("UPDATE relay.outbox SET traceback = last_error")
    send(db, text, text, text)

    def check():
        sees(page, "<img src=x onerror=alert(1)>{{7*7}}`&amp;\\u202e")
        assert page.locator("main img, main script").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") == 360, page.url

    page.set_viewport_size({"width": 360, "height": 700})
    for address in (
        *SCREENS[:4],
        f"messages?{urlencode({'key': text})}",
        f"queue?{urlencode({'name': text})}",
        f"message?id={id}",
    ):
        page.goto(root + address)
        check()
    press(page, "Erase this key…")
    check()
    press(page, "Purge 2 messages")
    sees(page, "Purged 2 messages")
    page.goto(f"{root}activity")
    check()


@pytest.mark.parametrize("strips", [True, False])
def test_under_a_prefix_behind_a_proxy(strips, db, url, serve, page, stack):
    prefix, behind, strays = "/ops/relay", serve(url), []

    class Front(BaseHTTPRequestHandler):
        def do_GET(self):
            if not self.path.startswith(f"{prefix}/"):
                strays.append(self.path)
            connection = HTTPConnection(behind.removeprefix("http://").strip("/"))
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            headers = {name: value for name, value in self.headers.items() if name != "Host"}
            connection.request(self.command, self.path.removeprefix(prefix) if strips else self.path, body, headers)
            answer = connection.getresponse()
            self.send_response_only(answer.status)
            for header in answer.getheaders():
                self.send_header(*header)
            self.send_header("Connection", "close")
            self.end_headers()
            self.wfile.write(answer.read())

        do_POST = do_GET

    front = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Front))
    threading.Thread(target=front.serve_forever, args=(0.05,), daemon=True).start()
    stack.callback(front.shutdown)
    send(db, "a/b")
    page.goto(f"http://127.0.0.1:{front.server_port}{prefix}/sign-in?token={TOKEN}")
    page.get_by_role("link", name="a/b").click()
    press(page, "Pause")
    sees(page, "a/b is paused")
    page.get_by_role("button", name="Resume", exact=True).first.click()
    expect(page.get_by_role("button", name="Pause", exact=True)).to_be_visible()
    expect(page.locator("#live")).to_have_css("cursor", "pointer")
    assert (strays, rows(db, "TABLE relay.pauses")) == ([], [])
    assert [cookie["path"] for cookie in page.context.cookies()] == [prefix]


def test_the_demos_shop_gives_each_screen_something_to_show(db, url, kafka, page, root, stack):
    environment = {"DATABASE_URL": url, "KAFKA_BOOTSTRAP_SERVERS": kafka.bootstrap}
    stack.enter_context(Program(sys.executable, ROOT / "examples/busy_shop.py", **environment))
    sees(page, "no VAT rate for Atlantis")
    page.goto(f"{root}messages?state=retrying&key=customer-7")
    page.locator("tbody .lead a").click()
    expect(page.locator("#traceback")).to_contain_text("raise LookupError")
    expect(page.locator("#headers")).to_contain_text("checkout")
    page.goto(f"{root}processes")
    expect(page.locator("#workers")).to_contain_text("emails, invoices, reports")
    expect(page.locator("#inboxes")).to_contain_text("loyalty")
    page.goto(f"{root}schedules")
    sees(page, "Europe/Berlin")


def test_searching_again_or_going_back_selects_nothing_else(db, page, root):
    for queue, key in (("a*", "k\n1"), ("a*", "k\n1"), ("a*", "k\n1"), ("a*", "k1"), ("ab", "k\n1")):
        send(db, queue, 0, key)
    page.goto(f"{root}messages?queue=a*&exact=1&key=k%0A1&state=ready")
    page.get_by_label("State").select_option("")
    press(page, "Search")
    page.wait_for_url(lambda url: "state" not in url)
    expect(page.locator("[name=pick]")).to_have_count(3)
    page.locator("[name=pick]").first.check()
    press(page, "Purge…")
    press(page, "Purge 1 message")
    sees(page, "Purged 1 message")
    page.go_back()
    page.go_back()
    expect(page.locator("[name=pick]")).to_have_count(2)
    expect(page.locator("[name=pick]:checked")).to_have_count(0)


def test_what_is_typed_outlasts_an_empty_outbox(db, page, root):
    page.get_by_label("Find a queue").fill("ord")
    send(db, "q")
    sees(page, "No relay is running")
    db.execute("DELETE FROM relay.outbox")
    sees(page, "The outbox is empty")
    expect(page.get_by_label("Find a queue")).to_have_value("ord")
