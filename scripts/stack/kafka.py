"""A private Apache Kafka cluster in KRaft mode."""

import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import Any, Self
from uuid import uuid4

from confluent_kafka import (
    OFFSET_BEGINNING,
    Consumer,
    KafkaError,
    KafkaException,
    Message,
    TopicPartition,
)
from confluent_kafka.admin import AdminClient, AlterConfigOpType, ConfigEntry, ConfigResource, OffsetSpec, ResourceType
from confluent_kafka.cimpl import NewTopic

from stack import tools
from stack.process import Server, accepts, free_port, wait_for

QUICK_START = ("-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Xmx512m")
_READ_PATIENCE = 60
_QUOTA = """
import java.util.*;
import org.apache.kafka.common.quota.*;

class Quota {
    public static void main(String[] given) throws Exception {
        var client = new ClientQuotaEntity(Map.of("client-id", given[1]));
        var rate = new ClientQuotaAlteration.Op("producer_byte_rate", Double.valueOf(given[2]));
        try (var admin = org.apache.kafka.clients.admin.Admin.create(Map.of("bootstrap.servers", given[0]))) {
            admin.alterClientQuotas(List.of(new ClientQuotaAlteration(client, List.of(rate)))).all().get();
        }
    }
}
"""


def java_command(classpath: str, options: Sequence[str], *arguments: object) -> list[object]:
    quiet = "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"
    return [tools.java(), *options, quiet, "-cp", tools.classpath(classpath), *arguments]


def properties(settings: Mapping[str, object]) -> str:
    return "".join(f"{name}={value}\n" for name, value in settings.items())


class Node(Server):
    def __init__(self, port: int, settings: Mapping[str, object], java_options: Sequence[str]) -> None:
        super().__init__()
        self.port, self._java_options = port, java_options
        self.ports: dict[str, int] = {}
        self.proxy_port = 0
        (self.folder / "properties").write_text(properties({**settings, "log.dirs": self.folder / "data"}))

    def format(self) -> None:
        arguments = ("format", "--cluster-id", "b3V0Ym94LXJlbGF5LWRldg", "--config", self.folder / "properties")
        tools.run(*java_command("kafka", QUICK_START, "kafka.tools.StorageTool", *arguments))

    def command(self) -> Sequence[object]:
        return java_command("kafka", self._java_options, "kafka.Kafka", self.folder / "properties")

    def is_ready(self) -> bool:
        return accepts(self.port)


class Kafka:
    """One broker is its own controller. Several get a separate one, so that any of them can be killed.

    `listeners` adds listeners, by name and protocol. The one named PROXIED is advertised at `Node.proxy_port`.
    """

    def __init__(
        self,
        brokers: int = 1,
        settings: Mapping[str, object] = {},
        listeners: Mapping[str, str] = {},
        java_options: Sequence[str] = QUICK_START,
    ) -> None:
        tools.classpath("kafka")
        self.replicas, in_sync = min(brokers, 3), 2 if brokers > 2 else 1
        controller = free_port()
        protocols = ["PLAINTEXT:PLAINTEXT", "CONTROLLER:PLAINTEXT", *(f"{n}:{v}" for n, v in listeners.items())]
        common = {
            "controller.listener.names": "CONTROLLER",
            "controller.quorum.voters": f"0@127.0.0.1:{controller}",
            "listener.security.protocol.map": ",".join(protocols),
            "inter.broker.listener.name": "PLAINTEXT",
            "offsets.topic.replication.factor": self.replicas,
            "offsets.topic.num.partitions": 1,
            "transaction.state.log.replication.factor": self.replicas,
            "transaction.state.log.num.partitions": self.replicas,
            "transaction.state.log.min.isr": in_sync,
            "min.insync.replicas": in_sync,
            "group.initial.rebalance.delay.ms": 0,
            "group.min.session.timeout.ms": 1000,
            "broker.session.timeout.ms": 4000,
            "broker.heartbeat.interval.ms": 500,
            "replica.lag.time.max.ms": 5000,
            "log.cleaner.dedupe.buffer.size": 2**22,
            "log.index.size.max.bytes": 2**20,
            **settings,
        }
        own = f"CONTROLLER://127.0.0.1:{controller}"
        self.brokers: list[Node] = []
        for index in range(brokers):
            ports = {name: free_port() for name in ("PLAINTEXT", *listeners)}
            advertised = ports | ({"PROXIED": free_port()} if "PROXIED" in ports else {})
            bound = [f"{name}://127.0.0.1:{port}" for name, port in ports.items()]
            node = {
                "node.id": 0 if brokers == 1 else index + 1,
                "process.roles": "broker,controller" if brokers == 1 else "broker",
                "listeners": ",".join([*bound, own] if brokers == 1 else bound),
                "advertised.listeners": ",".join(f"{name}://127.0.0.1:{port}" for name, port in advertised.items()),
            }
            broker = Node(ports["PLAINTEXT"], common | node, java_options)
            broker.ports, broker.proxy_port = ports, advertised.get("PROXIED", 0)
            self.brokers.append(broker)
        self.nodes = list(self.brokers)
        if brokers > 1:
            node = {"node.id": 0, "process.roles": "controller", "listeners": own}
            self.nodes.append(Node(controller, common | node, QUICK_START))
        self.bootstrap = ",".join(f"127.0.0.1:{broker.port}" for broker in self.brokers)

    def __enter__(self) -> Self:
        try:
            with ThreadPoolExecutor() as pool:
                list(pool.map(Node.format, self.nodes))
            for node in self.nodes:
                node.launch()
            return self.wait_ready()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        for node in self.nodes:
            node.close()

    def wait_ready(self) -> Self:
        def all_joined() -> bool:
            try:
                return len(self.admin.list_topics(timeout=1).brokers) == len(self.brokers)
            except KafkaException:
                return False

        for node in self.nodes:
            node.wait_ready()
        wait_for(all_joined, "the brokers to join", timeout=120)
        return self

    @cached_property
    def client_settings(self) -> dict[str, Any]:
        return {"bootstrap.servers": self.bootstrap, "log_level": 0, "reconnect.backoff.max.ms": 500}

    @cached_property
    def admin(self) -> AdminClient:
        return AdminClient(self.client_settings | {"allow.auto.create.topics": False})

    def create_topic(
        self, name: str = "", partitions: int = 3, on: Sequence[int] = (), config: Mapping[str, str] = {}
    ) -> str:
        """`on` pins each partition's only replica to a broker."""
        name = name or f"t{uuid4().hex[:10]}"
        self.create_topics([name], partitions, on, config)
        return name

    def create_topics(
        self, names: Sequence[str], partitions: int, on: Sequence[int] = (), config: Mapping[str, str] = {}
    ) -> None:
        layout: dict[str, Any] = (
            {"replica_assignment": [[b] for b in on]} if on else {"replication_factor": self.replicas}
        )
        topics = [NewTopic(name, len(on) or partitions, config=dict(config), **layout) for name in names]
        for future in self.admin.create_topics(topics).values():
            future.result()
        for name in names:
            wait_for(lambda name=name: self._answers(name), f"topic {name}", every=0.01)  # type: ignore[misc]

    def _answers(self, topic: str) -> bool:
        try:
            return bool(self.ends(topic))
        except KafkaException:
            return False

    def configure_topic(self, name: str, setting: str, value: object) -> None:
        entry = ConfigEntry(setting, str(value), incremental_operation=AlterConfigOpType.SET)
        resource = ConfigResource(ResourceType.TOPIC, name, incremental_configs=[entry])
        self.admin.incremental_alter_configs([resource])[resource].result()

    def set_producer_quota(self, client_id: str, bytes_a_second: int) -> None:
        """Through Java's client: librdkafka has no call for it."""
        (source := self.brokers[0].folder / "Quota.java").write_text(_QUOTA)
        self.run_java(source, client_id, bytes_a_second)

    def run_java(self, source: Path, *arguments: object) -> None:
        """The program gets the brokers' addresses as its first argument."""
        tools.run(*java_command("kafka", QUICK_START, source, self.bootstrap, *arguments))

    def ends(self, *topics: str) -> dict[tuple[str, int], int]:
        """The offset after the last record of each partition."""
        known = self.admin.list_topics(topics[0] if len(topics) == 1 else None, timeout=10).topics
        wanted = {TopicPartition(name, n): OffsetSpec.latest() for name in topics for n in known[name].partitions}  # type: ignore[no-untyped-call]
        found = self.admin.list_offsets(wanted, request_timeout=10) if wanted else {}
        return {(place.topic, place.partition): future.result().offset for place, future in found.items()}

    def count(self, *topics: str) -> int:
        """Of offsets. The end of a transaction takes one too."""
        return sum(self.ends(*topics).values())

    def committed(self, group: str, *topics: str) -> dict[tuple[str, int], int]:
        """Through a consumer: librdkafka's admin client crashes while the group's coordinator is loading."""
        places = [TopicPartition(*place) for place in self.ends(*topics)]
        with closing(Consumer(self.client_settings | {"group.id": group, "enable.auto.commit": False})) as consumer:
            try:
                return {
                    (each.topic, each.partition): each.offset
                    for each in consumer.committed(places, 5)
                    if each.offset >= 0
                }
            except KafkaException:
                return {}

    def wait_consumed(self, group: str, *topics: str) -> None:
        def caught_up() -> bool:
            committed = self.committed(group, *topics)
            return all(committed.get(place, 0) >= end for place, end in self.ends(*topics).items())

        wait_for(caught_up, f"the group {group} to catch up", timeout=300, every=0.3)

    def consumer(self, places: Sequence[tuple[str, int]], settings: Mapping[str, object] = {}) -> Consumer:
        consumer = Consumer(
            self.client_settings
            | {"group.id": "reader", "enable.auto.commit": False, "fetch.wait.max.ms": 50, "fetch.queue.backoff.ms": 10}
            | dict(settings)
        )
        consumer.assign([TopicPartition(topic, partition, OFFSET_BEGINNING) for topic, partition in places])
        return consumer

    def read(self, *topics: str, isolation: str = "read_committed") -> Iterator[Message]:
        """Every record that the topics hold now, by a fresh consumer. It waits for open transactions to end."""
        ends = {place: end for place, end in self.ends(*topics).items() if end}
        if not ends:
            return
        consumer = self.consumer(list(ends), {"isolation.level": isolation, "enable.partition.eof": True})
        deadline = time.monotonic() + _READ_PATIENCE
        try:
            while ends:
                for record in consumer.consume(2000, 0.02):
                    place, reached = (str(record.topic()), record.partition() or 0), record.offset() or 0
                    if not (error := record.error()):
                        yield record
                        reached, deadline = reached + 1, time.monotonic() + _READ_PATIENCE
                    if (not error or error.code() == KafkaError._PARTITION_EOF) and reached >= ends.get(place, 0):
                        ends.pop(place, None)
                if time.monotonic() > deadline:
                    raise TimeoutError(f"could not read {ends} to the end")
        finally:
            consumer.close()
