"""Debezium's outbox event router on a standalone Kafka Connect worker."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from urllib.request import Request, urlopen

import psycopg
from psycopg.conninfo import conninfo_to_dict

from stack.kafka import java_command, properties
from stack.postgres import sql
from stack.process import Server, free_port, wait_for

STRINGS = "org.apache.kafka.connect.storage.StringConverter"
JSON = "org.apache.kafka.connect.json.JsonConverter"
BYTES = "io.debezium.converters.BinaryDataConverter"
_CONNECT_DEFAULTS = ("-Xms256M", "-Xmx2G", "-XX:+UseG1GC", "-XX:MaxGCPauseMillis=20")  # as its start script has them


def create_slot(url: str, table: str = "outboxevent") -> None:
    """From here on, the table's changes wait for a connector."""
    sql(url, f"CREATE PUBLICATION dbz_publication FOR TABLE {table}")
    sql(url, "SELECT pg_create_logical_replication_slot(current_database(), 'pgoutput')")


class Debezium(Server):
    def __init__(self, bootstrap: str) -> None:
        super().__init__()
        self.port = free_port()
        worker = {
            "bootstrap.servers": bootstrap,
            "listeners": f"http://127.0.0.1:{self.port}",
            "rest.advertised.host.name": "127.0.0.1",
            "offset.storage.file.filename": self.folder / "offsets",
            "plugin.discovery": "service_load",
            "key.converter": STRINGS,
            "value.converter": STRINGS,
        }
        (self.folder / "properties").write_text(properties(worker))

    def command(self) -> Sequence[object]:
        main = "org.apache.kafka.connect.cli.ConnectStandalone"
        return java_command("debezium", _CONNECT_DEFAULTS, main, self.folder / "properties")

    def is_ready(self) -> bool:
        try:
            return bool(self._call("GET", "connectors") == [])
        except OSError:
            return False

    @contextmanager
    def connector(self, url: str, settings: Mapping[str, object]) -> Iterator[None]:
        """Streams from the slot that `create_slot` made, and drops the slot afterwards."""
        parts = conninfo_to_dict(url)
        name = str(parts["dbname"])
        config = {
            "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
            **{f"database.{key}": parts[key] for key in ("port", "user", "dbname")},
            "database.hostname": parts["host"],
            "plugin.name": "pgoutput",
            "slot.name": name,
            "topic.prefix": name,
            "table.include.list": "public.outboxevent",
            "snapshot.mode": "no_data",
            "transforms": "outbox",
            "transforms.outbox.type": "io.debezium.transforms.outbox.EventRouter",
            **settings,
        }
        self._call("PUT", f"connectors/{name}/config", {key: str(value) for key, value in config.items()})
        try:
            wait_for(lambda: sql(url, "SELECT 1 FROM pg_replication_slots WHERE slot_name = %s AND active", [name]))
            yield
        finally:
            self._call("DELETE", f"connectors/{name}")
            wait_for(lambda: _drop_slot(url), "the slot to be free")

    def _call(self, method: str, path: str, body: object = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        request = Request(
            f"http://127.0.0.1:{self.port}/{path}", data, {"Content-Type": "application/json"}, method=method
        )
        with urlopen(request, timeout=120) as response:
            return json.loads(response.read() or "null")


def _drop_slot(url: str) -> bool:
    try:
        return bool(sql(url, "SELECT pg_drop_replication_slot(current_database())"))
    except psycopg.errors.ObjectInUse:
        return False
