"""Traces, metrics, logs and health checks, against a real Prometheus and an OTLP receiver."""

import json
import sys
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.metadata import entry_points
from types import SimpleNamespace
from urllib.parse import quote

import pytest
import yaml
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from helpers import QUICK, ROOT, fill, get, in_thread, kafka_proxy, send, wait_drained, wait_states
from relay.config.model import Config
from relay.daemon import health, service
from relay.daemon.commons import Commons
from relay.delivery.instruments import Instruments
from relay.delivery.pipeline import Pipeline
from relay.kafka.topics import Topics
from stack import tools
from stack.process import Program, free_port, wait_for
from stack.proxy import Proxy

APPLICATION = """
import sys, threading, psycopg, relay
from opentelemetry import trace
from relay.telemetry.sdk import Sdk
url, bootstrap, topic = sys.argv[1:]
sdk, inbox, worker = Sdk(False), relay.Inbox(url, {"bootstrap.servers": bootstrap}, topic), relay.Worker(url)
with trace.get_tracer("app").start_as_current_span("checkout"), psycopg.connect(url) as conn:
    relay.send(conn, topic, "private payload", key="private key")
@inbox.handler(topic)
def forward(tx, message):
    relay.send(tx, "pull", message.payload)
    inbox.stop()
@worker.handler("pull")
def fail(tx, message):
    worker.stop()
    raise ValueError(message.payload)
inbox.run(), worker.run(), sdk.shutdown()
"""


@pytest.fixture
def otlp():
    received = SimpleNamespace(spans=[], metrics={}, raw=b"")

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            received.raw += body
            if self.path == "/v1/traces":
                for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
                    received.spans += [span for scope in resource.scope_spans for span in scope.spans]
            else:
                for resource in ExportMetricsServiceRequest.FromString(body).resource_metrics:
                    received.metrics |= {m.name: m for scope in resource.scope_metrics for m in scope.metrics}
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        received.settings = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
        yield received
        server.shutdown()


def test_one_trace_runs_from_send_through_the_relay_to_the_handlers(db, url, kafka, topic, start_relay, otlp):
    db.execute("SELECT relay.create_queue('pull')")
    daemon = start_relay(environment=otlp.settings)
    tools.run(sys.executable, "-c", APPLICATION, url, kafka.bootstrap, topic, env=otlp.settings)
    for trace_id, flags in (("ab" * 16, "01"), ("cd" * 16, "00")):
        headers = json.dumps({"traceparent": f"00-{trace_id}-{'12' * 8}-{flags}"})
        db.execute("SELECT relay.send(%s, '1', headers => %s)", [topic, headers])
    db.execute("""SELECT relay.send(%s, '1', headers => '{"traceparent": "nonsense1"}')""", [topic])
    wait_drained(db, left=1)
    daemon.stop()

    names = {span.span_id: span.name for span in otlp.spans} | {b"": None, b"\x12" * 8: "from SQL"}
    assert sorted(((span.name, names[span.parent_span_id]) for span in otlp.spans), key=str) == sorted(
        [
            ("checkout", None),
            (f"create {topic}", "checkout"),
            (f"send {topic}", f"create {topic}"),
            (f"process {topic}", f"create {topic}"),
            ("create pull", f"process {topic}"),
            ("process pull", "create pull"),
            (f"send {topic}", "from SQL"),
        ],
        key=str,
    )
    assert len({span.trace_id for span in otlp.spans}) == 2
    assert all(
        [link.span_id for link in span.links] == [span.parent_span_id]
        for span in otlp.spans
        if span.name.startswith(("send", "process"))
    )
    grouped = [
        span.name for span in otlp.spans if any(a.key == "messaging.consumer.group.name" for a in span.attributes)
    ]
    assert grouped == [f"process {topic}"]
    [failed] = [span for span in otlp.spans if span.name == "process pull"]
    assert {a.key: a.value.string_value for a in failed.attributes}["error.type"] == "ValueError"
    assert otlp.metrics["relay.published"].sum.data_points[0].as_int == 4
    assert b"private" not in otlp.raw


def test_a_backlog_shares_its_spans_and_leaves_no_sampled_trace_out(db, topic, start_relay, otlp):
    db.execute(
        "INSERT INTO relay.outbox (queue, key, payload, headers) SELECT %s, 'k', '1', jsonb_build_object("
        "'traceparent', format('00-%%s-%%s-0%%s', lpad(to_hex(n), 32, '0'), repeat('12', 8), (n %% 10 = 0)::integer)) "
        "FROM generate_series(1, 10100) n",
        [topic],
    )
    daemon = start_relay(environment=otlp.settings)
    wait_drained(db)
    daemon.stop()
    traced = [int.from_bytes(each.trace_id) for span in otlp.spans for each in span.links]
    assert sorted(traced) == list(range(10, 10101, 10))
    assert max(len(span.links) for span in otlp.spans) == 128


def test_prometheus_scrapes_what_the_alert_rules_need(db, kafka, topic, start_relay, stack, tmp_path):
    rules, port, web = ROOT / "config/alerts.yaml", free_port(), free_port()
    tools.run(*tools.debian("prometheus", "/usr/bin/promtool"), "check", "rules", rules)
    small = kafka.create_topic(config={"max.message.bytes": "1000"})
    fill(db, topic, 100)
    send(db, small, "x" * 2000)
    send(db, "missing")
    start_relay({"queue": "*", "retry": QUICK | {"max_attempts": 2}}, http=f"127.0.0.1:{port}")
    scrape = {
        "job_name": "outbox-relay",
        "scrape_interval": "1s",
        "static_configs": [{"targets": [f"127.0.0.1:{port}"]}],
    }
    (config := tmp_path / "prometheus.yaml").write_text(yaml.safe_dump({"scrape_configs": [scrape]}))
    options = (
        f"--config.file={config}",
        f"--web.listen-address=127.0.0.1:{web}",
        f"--storage.tsdb.path={tmp_path}/data",
    )
    stack.enter_context(Program(*tools.debian("prometheus", "/usr/bin/prometheus"), *options, port=web))

    def values(expression):
        status, body = get(web, f"/api/v1/query?query={quote(expression)}")
        series = json.loads(body)["data"]["result"] if status == 200 else []
        return {each["metric"].get("queue"): float(each["value"][1]) for each in series}

    alerts = {rule["alert"]: rule["expr"] for rule in yaml.safe_load(rules.read_text())["groups"][0]["rules"]}
    wait_for(lambda: values(alerts["OutboxDeadMessages"]) == {small: 1}, every=0.5)
    wait_for(lambda: "missing" in values(alerts["OutboxPublishesFailing"]), every=0.5)
    assert list(values(alerts["OutboxMessagesLate"].replace("60", "0.5"))) == ["missing"]
    assert values(alerts["OutboxRelayDown"]) == values(alerts["OutboxRelayWithoutDatabase"]) == {}
    assert values("relay_database_up") == {None: 1}
    assert values("relay_published_total") == {topic: 100}
    assert values("relay_lanes") == {topic: 60, small: 60, "missing": 60}
    assert values("relay_publish_delay_seconds_count")[topic] >= 1


@pytest.mark.parametrize("is_disabled", [False, True])
def test_otel_settings_stop_neither_delivery_nor_metrics(db, topic, start_relay, is_disabled):
    port, endpoint = free_port(), f"http://127.0.0.1:{free_port()}"
    environment = {"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc", "OTEL_EXPORTER_OTLP_ENDPOINT": endpoint}
    daemon = start_relay(environment=environment | {"OTEL_SDK_DISABLED": str(is_disabled)}, http=f"127.0.0.1:{port}")
    send(db, topic)
    wait_drained(db)
    assert "relay_published_total{" in get(port, "/metrics")[1]
    has_grpc = entry_points(group="opentelemetry_traces_exporter", name="otlp_proto_grpc")
    assert ("install the grpc extra" in daemon.log) == (not is_disabled and not has_grpc)


def test_labels_are_bounded(db, topic, start_relay):
    port = free_port()
    db.execute("INSERT INTO relay.outbox (queue, payload) SELECT E'q\"\\n' || n, '1' FROM generate_series(1, 300) n")
    start_relay({"queue": "*", "topic": topic}, http=f"127.0.0.1:{port}")
    wait_drained(db)
    published = [line for line in get(port, "/metrics")[1].splitlines() if line.startswith("relay_published_total")]
    assert (len(published), sum(float(line.split()[-1]) for line in published)) == (201, 300)


def test_readyz_follows_the_servers_and_healthz_does_not(postgres, url, kafka, start_relay):
    port = free_port()
    with kafka_proxy(kafka) as to_kafka, Proxy(postgres.port) as to_postgres:
        address = f"127.0.0.1:{to_kafka.port}"
        start_relay(url=to_postgres.front(url), bootstrap=address, http=f"127.0.0.1:{port}", lease="1s")
        for proxy, name in ((to_postgres, "PostgreSQL"), (to_kafka, "Kafka")):
            wait_for(lambda: get(port, "/readyz") == (200, "ok\n"))
            proxy.refusing = True
            proxy.cut()
            wait_for(lambda name=name: get(port, "/readyz")[1].startswith(f"{name} cannot be reached: "))
            assert get(port, "/readyz")[0] == 503
            assert get(port, "/healthz") == (200, "ok\n")
            proxy.refusing = False


def test_healthz_fails_once_the_pipeline_has_hung(url, kafka, monkeypatch, stack):
    config = Config(database={"url": url}, kafka={"bootstrap.servers": kafka.bootstrap}, routes=[{"queue": "*"}])
    commons = Commons(stack.enter_context(closing(Topics(config.kafka))))
    daemon, released = service.Service(config, commons, Instruments(is_tracing=False), is_once=False), threading.Event()
    stack.callback(in_thread(daemon.run, True).result)
    stack.callback(released.set)
    stack.callback(daemon.stop)
    wait_for(lambda: health.readyz({"": daemon}) == (True, ["ok"]))
    assert health.healthz({"": daemon}) == (True, ["ok"])
    monkeypatch.setattr(service, "_HUNG_AFTER", 2)
    monkeypatch.setattr(Pipeline, "step", lambda _: released.wait())
    wait_for(lambda: health.healthz({"": daemon}) == (False, ["a thread has hung"]))


@pytest.mark.parametrize("form", ["text", "json"])
def test_logs_hold_no_payload_or_key_and_cannot_be_forged(db, start_relay, form):
    queue = "x\nFORGED \x1b[2J\u2028"
    send(db, queue, "private payload", "private key")
    daemon = start_relay(environment={"RELAY_LOG_FORMAT": form})
    wait_states(db, retrying=1)
    daemon.stop()
    lines = daemon.log.splitlines()
    assert "private" not in daemon.log
    assert all(line.isprintable() for line in lines)
    events = [json.loads(line)["event"] if form == "json" else line.split()[2] for line in lines]
    assert events == ["relay.started", "lanes.changed", "publish.failed", "relay.stopped"]
    assert form == "text" or json.loads(lines[2])["queue"] == queue


def test_a_tombstones_span_says_so(db, topic, start_relay, otlp):
    headers = f'{{"traceparent": "00-{"1" * 32}-{"2" * 16}-01"}}'
    db.execute("SELECT relay.send(%s, key => 'k', tombstone => true, headers => %s)", [topic, headers])
    relay = start_relay(environment=otlp.settings)
    wait_drained(db)
    relay.stop()
    [span] = otlp.spans
    assert any(a.key == "messaging.kafka.message.tombstone" and a.value.bool_value for a in span.attributes)
