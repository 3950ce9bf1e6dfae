"""Follows the tutorial, from its first file to the page."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from urllib.request import HTTPCookieProcessor, build_opener

from helpers import ROOT
from stack.postgres import sql
from stack.process import Program, free_port, wait_for

PAGE = (ROOT / "docs/tutorial.md").read_text()


def test_the_tutorial(new_database, postgres, kafka, stack, tmp_path):
    url, port = new_database(migrated=False), free_port()
    path = os.pathsep.join(map(str, (Path(sys.executable).parent, postgres.bin, os.environ["PATH"])))
    environment = {"DATABASE_URL": url, "KAFKA_BOOTSTRAP_SERVERS": kafka.bootstrap, "PATH": path}
    for text, name in re.findall(r"```(?:python|yaml)\n(# (\S+)\n.*?)```", PAGE, re.DOTALL):
        (tmp_path / name).write_text(text)

    def run(command):
        done = subprocess.run(
            command, shell=True, cwd=tmp_path, env=os.environ | environment, capture_output=True, text=True
        )
        assert done.returncode == 0 or "relay status" in command, done.stdout + done.stderr
        return " ".join(done.stdout.split())

    _, *blocks = re.findall(r"```console\n(.*?)```", PAGE.replace("9470", str(port)), re.DOTALL)  # the first installs
    for command, shown in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", "".join(blocks), re.MULTILINE):
        expected = " ".join(shown.split())
        if command.endswith("&"):
            line = command.removesuffix("&").replace("relay web", f"relay web --listen 127.0.0.1:{port}")
            shell = f"cd {shlex.quote(str(tmp_path))} && exec {line}"
            program = stack.enter_context(Program("sh", "-c", shell, port=None, **environment))
            wait_for(lambda program=program, expected=expected: expected in program.log)
        elif "relay list" in command or "reservations" in command:  # they show what happens a moment later
            wait_for(lambda command=command, expected=expected: expected in run(command), expected)
        else:
            assert expected in run(command)

    browser = build_opener(HTTPCookieProcessor())
    [link] = re.findall(r"Sign in at (\S+)", program.log)
    wait_for(lambda: "web.started" in program.log and "Move to another queue…" in browser.open(link).read().decode())
    wait_for(lambda: kafka.count("tutorial.orders") == 2)
    kafka.wait_consumed("warehouse", "tutorial.orders")
    assert sql(url, "SELECT * FROM reservations") == [(1, "kettle")]
