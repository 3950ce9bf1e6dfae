"""Notices that a topic has been deleted and made again. Its offsets then start afresh, and only its id tells."""

import time
from collections.abc import Collection, Mapping
from concurrent.futures import Future, wait
from typing import Any

from confluent_kafka import TopicCollection
from confluent_kafka.admin import AdminClient

from relay.kafka.errors import describe

_ASK_EVERY = 1
_TIMEOUT = 5
_FOR_CONSUMERS_ONLY = ("on_commit", "stats_cb", "statistics.interval.ms", "error_cb")


class TopicIds:
    def __init__(self, properties: Mapping[str, Any], topics: Collection[str]) -> None:
        settings = {name: value for name, value in properties.items() if name not in _FOR_CONSUMERS_ONLY}
        self._client = AdminClient(settings | {"log_level": 0, "allow.auto.create.topics": False})
        self._topics = list(topics)
        self._asked: dict[str, Future[Any]] = {}
        self._ask_at = 0.0
        self.ids: dict[str, str] = {}
        self.errors: dict[str, str] = {}  # why a topic was not found, the last time
        self.made_again: set[str] = set()  # while this has run

    def follow(self, waits: bool = False) -> bool:
        """True if a topic has been made again. With `waits`, it asks now."""
        self._client.poll(0)
        if waits or (time.monotonic() > self._ask_at and not self._asked):
            self._asked = self._client.describe_topics(TopicCollection(self._topics), request_timeout=_TIMEOUT)
            self._ask_at = time.monotonic() + _ASK_EVERY
        if not self._asked or wait(self._asked.values(), _TIMEOUT if waits else 0).not_done:
            return False
        answers, self._asked = self._asked, {}
        self.errors = {name: describe(error) for name, each in answers.items() if (error := each.exception())}
        found = {name: str(answer.result().topic_id) for name, answer in answers.items() if not answer.exception()}
        changed = {name for name, id in found.items() if self.ids.get(name, id) != id}
        self.ids |= found
        self.made_again |= changed
        return bool(changed)
