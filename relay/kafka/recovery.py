"""Finds out what became of the last transactions of relays that have gone. Their queues wait until it has."""

import threading
from collections.abc import Collection

from confluent_kafka import KafkaException

from relay.errors import SecretError
from relay.kafka import errors, settings, timeouts
from relay.kafka.ledger import Doubt
from relay.kafka.transaction import TransactionalProducer, has_committed
from relay.kafka.transactor import FENCE_TIMEOUT, Shared
from relay.telemetry import logs
from relay.trouble import Kind, Trouble

_MOST_DOUBLINGS = 3  # of the time for a fence, each time that one was not enough


class Recovery[T]:
    """Several relays may do this at once: each fences before it asks, and only the first answer is written."""

    def __init__(self, shared: Shared[T]) -> None:
        self._shared = shared
        self._thread: threading.Thread | None = None
        self._doublings = 0
        self.trouble: Trouble | None = None

    def follow(self, queues_in_doubt: Collection[str]) -> None:
        if not queues_in_doubt:
            self.trouble, self._doublings = None, 0
        elif self._shared.topics.cluster_id is not None and not (self._thread and self._thread.is_alive()):
            run = logs.inheriting(self._run)
            self._thread = threading.Thread(target=run, args=(queues_in_doubt,), name="recovery", daemon=True)
            self._thread.start()

    def _run(self, queues: Collection[str]) -> None:
        try:
            problems = [(doubt, self._resolve(doubt)) for doubt in self._shared.ledger.doubts(queues)]
        except Exception as error:
            self._shared.error = error
            return
        for doubt, problem in problems:
            if problem:
                summary = (
                    f"it cannot find out whether {doubt.transactional_id} committed its last transaction: {problem}"
                )
                self.trouble = Trouble(Kind.transaction_unknown, summary)
                logs.trouble("transaction.unknown", doubt.transactional_id, id=doubt.transactional_id, error=problem)
        self._doublings = min(self._doublings + 1, _MOST_DOUBLINGS)

    def _resolve(self, doubt: Doubt) -> str | None:
        """Returns what kept it from doing so."""
        shared = self._shared
        if doubt.cluster != shared.topics.cluster_id:
            return f"that was on the Kafka cluster {doubt.cluster}, and this relay's is {shared.topics.cluster_id}"
        try:
            producer = TransactionalProducer(
                shared.properties, doubt.transactional_id, timeouts.SHORTEST, shared.throttle
            )
            try:
                producer.fence(FENCE_TIMEOUT * 2**self._doublings)
            finally:
                producer.close()
            is_committed = has_committed(shared.properties, doubt.marker)
        except (KafkaException, SecretError) as error:
            refusal = errors.refusal(error.args[0], settings.id_prefix(shared.properties))
            return refusal.error if refusal else errors.describe(error)
        shared.ledger.resolve(doubt, is_committed)
        logs.event("transaction.resolved", id=doubt.transactional_id, committed=is_committed)
        return None
