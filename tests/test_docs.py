"""Runs the snippets of the README and the manual, page by page."""

import re
import textwrap

import pytest

from helpers import ROOT, jdbc, rows, run_java
from relay.cli.main import app
from relay.config.loading import load
from relay.config.model import Config
from relay.kafka.settings import problem
from stack import tools

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
JAVA = "class Send { public static void main(String[] url) throws Exception { var connection = java.sql.DriverManager.getConnection(url[0]);\n%s } }"
OWN_TESTS = {"schema-registry.md", "tutorial.md"}  # run where their servers are
# How many messages each page's snippets leave in the outbox or its history.
MESSAGES = {"README.md": 1, "sending.md": 7, "python.md": 5, "pull-queues.md": 2, "capture.md": 1}


@pytest.mark.parametrize("page", [page for page in PAGES if page.name not in OWN_TESTS], ids=lambda page: page.name)
def test_snippets(page, postgres, db, url, tmp_path, monkeypatch):
    environment = {"DATABASE_URL": url, "KAFKA_BOOTSTRAP_SERVERS": "127.0.0.1:1"}
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    db.execute("CREATE TABLE orders (id serial, total numeric)")
    namespace = {}
    for language, text in re.findall(r"```(\w+)\n(.*?)```", page.read_text(), re.DOTALL):
        (file := tmp_path / f"Send.{language}").write_text(JAVA % text if language == "java" else textwrap.dedent(text))
        if language == "python":
            exec(text, namespace)
        elif language == "sql":
            tools.run(postgres.bin / "psql", url, "-v", "ON_ERROR_STOP=1", "-f", file)
        elif language == "java":
            run_java(file, ["jdbc"], jdbc(url))
        elif language == "yaml":
            assert load(Config, file, environment | {f"RELAY_{k}": v for k, v in environment.items()}, problem).routes
    assert rows(db, "SELECT count(*) FROM relay.messages") == [(MESSAGES.get(page.name, 0),)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            assert anchor in re.findall(r"^#+-(.*)", path.read_text().lower().replace(" ", "-"), re.MULTILINE)


def test_every_command_and_log_event_is_documented():
    manual = "".join(page.read_text() for page in PAGES)
    source = "".join(file.read_text() for file in (ROOT / "relay").rglob("*.py"))
    events = set(re.findall(r'logs\.(?:event|trouble)\(\s*"([\w.]+)"', source))
    names = [f"`{event}`" for event in events] + [f"`relay {command.name}" for command in app.registered_commands]
    assert len(names) > 20
    assert [name for name in names if name not in manual] == []
