"""A thread with a transactional id of its own, which runs one transaction at a time:

1. It writes the receipt as pending, durably, with a token.
2. It commits the records and that token in one Kafka transaction.
3. The pipeline's recorder replaces the pending receipt with a real one.

If step 2 fails before the commit is asked for, nothing can commit it, and the pending receipt is dropped. If the commit
gets no clear answer, or the relay dies, the id is fenced and Kafka is asked for the token.
"""

import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import count

from confluent_kafka import KafkaException

from relay.errors import SecretError
from relay.failure import Cause, Failure
from relay.kafka import errors, settings
from relay.kafka.filling import Filling, Job
from relay.kafka.ledger import Identity, Ledger, Marker
from relay.kafka.producer import Throttle
from relay.kafka.publisher import OVERDUE_AFTER, Pending, Place
from relay.kafka.timeouts import Timeout
from relay.kafka.topics import Topics
from relay.kafka.transaction import TransactionalProducer, has_committed
from relay.telemetry import logs

FENCE_TIMEOUT = 2.5
_RETRY_AFTER = 0.25
_SERVE_EVERY = 0.5
_LONGEST_REST = 10  # between two looks at whether it has been closed
_TRIES_BEFORE_GUESSING = 2
_TRIES_FOR_A_PRODUCER = 4  # after a timeout it goes on from where it was, which a slow start needs
# Being fenced this often in a minute means that a copy of the database uses the same id.
_FENCES_TO_MOVE, _FENCES_WITHIN = 3, 60
# Far above any real offset, so that no monitor takes the group for a consumer that lags.
_LOWEST_TOKEN, _TOKEN_BITS = 2**62, 60


@dataclass
class Shared[T]:
    """What the transactors of one publisher have in common."""

    properties: Mapping[str, str]
    topics: Topics
    ledger: Ledger[T]
    throttle: Throttle
    may_send: Callable[[], bool]
    on_news: Callable[[], None]
    has_worked: bool = False  # some transactor has got ready
    error: Exception | None = None  # what has ended a thread


class Transactor[T]:
    def __init__(self, shared: Shared[T], timeout: Timeout) -> None:
        self._shared = shared
        self._timeout = timeout
        self._identity: Identity | None = None
        self._cluster = ""  # for which it was claimed
        self._producer: TransactionalProducer | None = None
        self._is_fenced = False  # the producer has its epoch
        self._is_resting = False
        self._failed_fences = 0
        self._tokens = count(_LOWEST_TOKEN + secrets.randbits(_TOKEN_BITS))
        self._fenced_at: deque[float] = deque(maxlen=_FENCES_TO_MOVE)
        self._wake = threading.Event()
        self._closed = threading.Event()
        self.job: Job[T] | None = None
        self.failure: Failure | None = None  # why it could not get ready
        self.sick_places: dict[Place, Failure] = {}  # its last transaction cannot end before they recover
        self.is_in_doubt = False
        threading.Thread(target=logs.inheriting(self._run), name="transactor", daemon=True).start()

    @property
    def is_idle(self) -> bool:
        return self._is_fenced and self.job is None

    @property
    def is_getting_ready(self) -> bool:
        return not self._is_fenced and self.failure is None

    def give(self, job: Job[T]) -> None:
        job.given_at, self.job = time.monotonic(), job
        self._wake.set()

    def rest(self) -> None:
        """It drops its producer and keeps its id."""
        self._is_resting = True
        self._wake.set()

    def rouse(self) -> None:
        if self._is_resting:
            self._is_resting = False
            self._wake.set()

    def close(self) -> None:
        self._closed.set()
        self._wake.set()

    def _run(self) -> None:
        try:
            while not self._closed.is_set():
                self._wake.clear()
                if job := self.job:
                    self._do(job)
                    self.job, job.is_done = None, True
                    self._shared.on_news()
                elif self._is_resting:
                    self._drop_producer()
                    self._wake.wait(_LONGEST_REST)
                elif self._get_ready():
                    self._wake.wait(_SERVE_EVERY)
                else:
                    self._closed.wait(_RETRY_AFTER)
        except Exception as error:
            if not self._closed.is_set():
                self._shared.error = error
                self._shared.on_news()
        finally:
            self._drop_producer()

    def _get_ready(self) -> bool:
        """One try at having a producer that has fenced all before it. A relay without its lease fences nobody."""
        shared = self._shared
        try:
            if self._producer and self._is_fenced:
                self._producer.serve()
                if self._producer.timeout == self._timeout.seconds and not self._is_on_another_cluster():
                    return True
                self._drop_producer()
            if not (shared.may_send() and (identity := self._claim())):
                return False
            self._producer = self._producer or TransactionalProducer(
                shared.properties, identity.transactional_id, self._timeout.seconds, shared.throttle
            )
            self._producer.fence(FENCE_TIMEOUT)
            self._is_fenced, self._failed_fences, self.failure, self.sick_places = True, 0, None, {}
            shared.has_worked = True
        except (KafkaException, SecretError) as error:
            self._failed_fences += 1
            self.failure = self._explain(error)
            is_out_of_tries = self._failed_fences % _TRIES_FOR_A_PRODUCER == 0
            if is_out_of_tries or not errors.is_timeout(error):
                self._drop_producer()
        shared.on_news()
        return self._is_fenced

    def _claim(self) -> Identity | None:
        is_shared = len(self._fenced_at) == _FENCES_TO_MOVE and self._fenced_at[0] > time.monotonic() - _FENCES_WITHIN
        is_free_to_move = not (self._producer or self.job)
        if self._identity is None or (is_free_to_move and (is_shared or self._is_on_another_cluster())):
            self._cluster = self._shared.topics.cluster_id or ""
            self._identity = self._shared.ledger.claim(self._cluster, instead_of=self._identity)
            self._fenced_at.clear()
        return self._identity

    def _is_on_another_cluster(self) -> bool:
        return self._cluster != (self._shared.topics.cluster_id or "")

    def _explain(self, error: Exception) -> Failure:
        shared = self._shared
        if refusal := errors.refusal(error.args[0], settings.id_prefix(shared.properties)):
            return refusal
        if self.sick_places:
            why = next(iter(self.sick_places.values())).error
            return Failure(Cause.no_answer, f"an earlier transaction cannot be ended: {why}")
        is_suspicious = self._failed_fences >= _TRIES_BEFORE_GUESSING and not (
            shared.has_worked or shared.topics.outage
        )
        if is_suspicious and errors.is_timeout(error) and (guess := errors.too_few_brokers(shared.topics.brokers)):
            return guess
        said = (self._producer and self._producer.last_error) or errors.describe(error)
        return Failure(Cause.no_answer, f"a transaction cannot be begun: {said}")

    def _do(self, job: Job[T]) -> None:
        shared = self._shared
        throttled_for = max(0, shared.throttle.until() - time.monotonic())
        self._closed.wait(throttled_for)  # or that pause would count against the transaction's time
        if job.is_cancelled or not (self._get_ready() and self._producer and self._identity):
            return
        transactional_id, group = self._identity
        marker = Marker(group, job.topics, next(self._tokens))
        pending, tags = Pending(transactional_id, marker.token), [each.flight.tag for each in job.tracked]
        write_pending = partial(shared.ledger.write_pending, transactional_id, marker, tags)
        if self._transact(job, self._producer, marker, write_pending):
            job.committed = pending
        else:
            shared.ledger.drop_pending(pending)
        if job.was_fenced:
            self._fenced_at.append(time.monotonic())

    def _transact(
        self, job: Job[T], producer: TransactionalProducer, marker: Marker, write_pending: Callable[[], bool]
    ) -> bool:
        """Returns whether it is committed."""
        shared = self._shared
        patience = settings.request_timeout(shared.properties) if job.is_apart else OVERDUE_AFTER
        prefix = settings.id_prefix(shared.properties)
        filling = Filling(job, producer, shared.topics, shared.throttle, shared.may_send, prefix, patience)
        if not filling.run(marker, write_pending):
            failures = [(each.flight, each.flight.failure) for each in job.tracked if each.flight.failure]
            self.sick_places = {(of.topic, of.partition): why for of, why in failures if why.fault == "partition"}
            for topic, _ in self.sick_places:
                shared.topics.get(topic, fresh_for=0)
            self._drop_producer()
            self._get_ready()  # ends the open transaction, which consumers wait for
            return False
        try:
            producer.client.commit_transaction(producer.timeout)
        except KafkaException as error:
            filling.blame_transaction(error.args[0])
            self._drop_producer()
            return self._ask_whether_committed(marker)
        shared.topics.vouch()
        producer.last_error = ""
        if producer.may_have_strays:
            self._drop_producer()
        return True

    def _ask_whether_committed(self, marker: Marker) -> bool:
        self.is_in_doubt = True
        while not self._closed.is_set():
            try:
                if self._get_ready():
                    is_committed = has_committed(self._shared.properties, marker)
                    self.is_in_doubt, self.failure = False, None
                    return is_committed
            except (KafkaException, SecretError) as error:
                self.failure = Failure(Cause.no_answer, f"its marker cannot be read: {errors.describe(error)}")
            self._closed.wait(_RETRY_AFTER)
        raise InterruptedError("closed while in doubt")  # the pending receipt stays, for whoever takes over

    def _drop_producer(self) -> None:
        producer, self._producer, self._is_fenced = self._producer, None, False
        if producer:
            producer.close()
