"""The ways to get it running: a wheel, a git URL, the demo and the compose file."""

import json
import os
import re
import shutil
import sys
import tomllib

import psycopg
import pytest
import yaml

from helpers import ROOT, cli, payloads, wait_drained
from stack import tools
from stack.postgres import sql
from stack.process import Program, free_port


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout(source, new_database, kafka, topic, tmp_path):
    copy, site = tmp_path / "copy", tmp_path / "venv"
    shutil.copytree(ROOT / "relay", copy / "relay", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    pip = (sys.executable, "-m", "pip")
    if source == "wheel":
        tools.run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, copy)
        [package] = tmp_path.glob("*.whl")
    else:
        for step in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m copy"):
            tools.run("git", *step.split(), cwd=copy)
        package = f"git+file://{copy}"
    tools.run(sys.executable, "-m", "venv", "--without-pip", site)
    tools.run(*pip, "--python", site / "bin/python", "install", "--no-compile", "-c", ROOT / "constraints.txt", package)
    shutil.rmtree(copy)
    for folder in ("templates", "static"):
        shipped = {file.name for file in site.glob(f"lib/*/site-packages/relay/web/{folder}/*")}
        assert shipped == {file.name for file in (ROOT / "relay/web" / folder).iterdir()}

    url = new_database(migrated=False)
    settings = {"RELAY_DATABASE_URL": url, "RELAY_KAFKA_BOOTSTRAP_SERVERS": kafka.bootstrap, "RELAY_QUEUES": "*"}
    tools.run(site / "bin/relay", "migrate", env=settings, cwd=tmp_path)
    program = (
        f"import psycopg, relay\nwith psycopg.connect({url!r}) as c: relay.send(c, {topic!r}, 7)\nprint(relay.__file__)"
    )
    assert str(site) in tools.run(site / "bin/python", "-c", program, env={}, cwd=tmp_path)
    tools.run(site / "bin/relay", "run", "--once", env=settings, cwd=tmp_path)
    assert payloads(kafka, topic) == [7]


def test_the_image_has_every_extra_that_a_deployment_can_ask_for():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    [installed] = re.findall(r"/src\[(.*)\]", (ROOT / "Dockerfile").read_text())
    assert set(installed.split(",")) == set(extras) - {"dev", "bench"}


def test_the_demo():
    said = tools.run(sys.executable, "-m", "runs.demo", cwd=ROOT / "scripts")
    assert sorted(re.findall(r'^kafka: .*"order":(\d)', said, re.MULTILINE)) == ["1", "3", "4"]
    assert 'key=ada {"event":"review_requested"}' in said


def test_the_compose_file_is_valid_and_its_commands_work_outside_containers(new_database, kafka, stack):
    [compose, *_] = tools.conda("docker-compose").parent.glob("**/docker-compose")
    services = json.loads(tools.run(compose, "config", "--format", "json", cwd=ROOT))["services"]
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", ())} == {"127.0.0.1"}
    assert all("healthcheck" in services[name] for name in ("postgres", "kafka", "relay"))

    url, port = new_database(migrated=False), free_port()
    local = {"DATABASE_URL": url, "KAFKA_BOOTSTRAP_SERVERS": kafka.bootstrap, "RELAY_HTTP": f"127.0.0.1:{port}"}

    def outside(text):
        return text.replace("/app", str(ROOT)).replace("9464", str(port))

    environment = {name: outside(value) for name, value in services["relay"]["environment"].items()} | local
    command = services["topics"]["command"]
    topic = kafka.create_topic(command[command.index("--topic") + 1])
    tools.run(sys.executable, "-m", "relay", *services["migrate"]["command"], env=os.environ | environment)
    stack.enter_context(Program(sys.executable, "-m", "relay", *services["relay"]["command"], port=port, **environment))
    tools.run(sys.executable, *map(outside, services["relay"]["healthcheck"]["test"][2:]))
    tools.run(sys.executable, *map(outside, services["shop"]["command"]), env=os.environ | environment)
    with psycopg.connect(url, autocommit=True) as db:
        wait_drained(db)
    assert len(payloads(kafka, topic)) == 1 + len(sql(url, "SELECT * FROM orders")) == 4


def test_the_sidecar_manifest_probes_only_healthz():
    config, deployment = yaml.safe_load_all((ROOT / "config/kubernetes.yaml").read_text())
    [sidecar] = deployment["spec"]["template"]["spec"]["initContainers"]
    assert {probe["httpGet"]["path"] for name, probe in sidecar.items() if name.endswith("Probe")} == {"/healthz"}
    assert yaml.safe_load(config["data"]["relay.yaml"])["http"].endswith(f":{sidecar['ports'][0]['containerPort']}")


def test_the_worker_manifest_leaves_time_to_give_messages_back():
    pod = yaml.safe_load((ROOT / "config/worker.yaml").read_text())["spec"]["template"]["spec"]
    [container] = pod["containers"]
    options = dict(zip(container["command"][3::2], container["command"][4::2], strict=True))
    assert all(option in cli("worker", "--help", COLUMNS="200") for option in options)
    assert options["--http"].endswith(f":{container['ports'][0]['containerPort']}")
    assert pod["terminationGracePeriodSeconds"] >= int(options["--stop-timeout"].removesuffix("s")) + 7
