"""Publishes a batch of changes straight to Kafka. What fails is for the outbox, which finds the cause and retries."""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from operator import itemgetter
from uuid import UUID

from confluent_kafka import murmur2

from relay.capture.changes import KEY, NUMBER, PROBLEM, STAMP, TRANSACTION, VALUE, Change
from relay.config.model import Config, Delivery, Route
from relay.delivery.instruments import Instruments
from relay.delivery.ledger import DatabaseLedger
from relay.delivery.outcomes import runs_of
from relay.delivery.queues import batch_limit_for
from relay.delivery.records import Records
from relay.failure import Cause
from relay.kafka import settings
from relay.kafka.plain import PlainPublisher
from relay.kafka.producer import Throttle
from relay.kafka.publisher import Flight, Pending, Place, Publisher, Record
from relay.kafka.topic import Topic, mode_of
from relay.kafka.topics import Topics
from relay.kafka.transactional import TransactionalPublisher
from relay.kafka.transactor import Shared
from relay.store.reading import Row
from relay.store.recording import NOT_KEPT, Receipt
from relay.store.session import Session

# Past these a change may be over the limits of a message, which the outbox knows.
_MOST_KEY_BYTES, _MOST_VALUE_BYTES = 1024, 990_000
_OWN_HEADER_BYTES = 60  # op and version
_WAIT_FOR_KAFKA, _WAIT_FOR_NEWS = 0.001, 0.05
# Until a commit's outcome is known, its changes can go nowhere. Past this time that is left to a recovery.
_LONGEST_TRANSACTION = 15
_MOST_TRIES = 2  # of a parcel that is not itself to blame


class InDoubtError(Exception):
    """A Kafka transaction has not ended in time."""


@dataclass(eq=False)
class Parcel:
    """One queue's changes for one partition, as one record batch."""

    queue: str
    changes: list[Change]
    among: list[Change]  # all that the batch has for the queue
    bytes: int
    delivery: Delivery
    tries: int = 0


def _receipts(parcels: Sequence[Parcel]) -> list[Receipt]:
    """A run reaches over the numbers that are not the queue's."""
    receipts = []
    for queue, among in {parcel.queue: parcel.among for parcel in parcels}.items():
        taken = [parcel.changes for parcel in parcels if parcel.queue == queue]
        runs = [(0, len(among) - 1)]
        if sum(map(len, taken)) < len(among):
            numbers = set(map(itemgetter(NUMBER), chain.from_iterable(taken)))
            runs = runs_of([place for place, change in enumerate(among) if change[NUMBER] in numbers])
        receipts.append(Receipt(queue, [(among[first][NUMBER], among[last][NUMBER]) for first, last in runs], NOT_KEPT))
    return receipts


@dataclass(frozen=True)
class Outlet:
    """What a relay lends its reader."""

    config: Config
    topics: Topics
    instruments: Instruments
    may_send: Callable[[], bool]


class Straight:
    """`keep_alive` is called during each wait, and raises if the reader must stop."""

    def __init__(self, me: UUID, outlet: Outlet, keep_alive: Callable[[], None]) -> None:
        kafka, self._news = outlet.config.kafka, threading.Event()
        self._outlet = outlet
        self._keep_alive = keep_alive
        self._is_closed = False
        self._records: dict[str, Records] = {}
        self._lines: dict[tuple[Delivery, Place], deque[Parcel]] = {}
        self._failed: list[Parcel] = []
        self._sent_at = 0.0
        session = Session(outlet.config.database)
        self.ledger = DatabaseLedger(me, session, settings.id_prefix(kafka), _receipts, is_of_log=True)
        shared = Shared(kafka, outlet.topics, self.ledger, Throttle(), self._may_send, self._news.set)
        plain = PlainPublisher[Parcel](kafka, outlet.topics, self._may_send, self._news.set)
        plain.warm_up()
        self._publishers: dict[Delivery, Publisher[Parcel]] = {
            Delivery.at_least_once: plain,
            Delivery.exactly_once: TransactionalPublisher(shared),
        }
        # Since the caller last recorded its position, and cleared them.
        self.published: Counter[str] = Counter()
        self.pending: set[Pending] = set()

    @property
    def is_busy(self) -> bool:
        return any(publisher.flights for publisher in self._publishers.values())

    @property
    def unanswered_for(self) -> float:
        return max(publisher.unanswered_for for publisher in self._publishers.values())

    def can_take(self, queue: str) -> bool:
        return self._destination(queue) is not None

    def stay_ready(self, queues: Iterable[str]) -> None:
        """Call it now and then, so that a change after a quiet time waits for nothing."""
        for queue in queues:
            if route := self._outlet.config.route_for(queue):
                self._outlet.topics.get(route.topic_for(queue))
        self._publishers[Delivery.at_least_once].wait(0)

    def take(self, queue: str, changes: list[Change]) -> bool:
        """Lines them up for `send`. False if they must go through the outbox."""
        if (destination := self._destination(queue)) is None or any(map(itemgetter(PROBLEM), changes)):
            return False
        route, topic = destination
        if queue not in self._records:
            self._records[queue] = Records(route, queue)
        name, overhead = route.topic_for(queue), self._records[queue].overhead + _OWN_HEADER_BYTES
        limit = batch_limit_for(topic, settings.batch_limit(self._outlet.config.kafka))
        longest_key = max(map(len, map(itemgetter(KEY), changes)))
        longest_value = max(map(len, filter(None, map(itemgetter(VALUE), changes))), default=0)
        largest = longest_key + longest_value + overhead
        if longest_key > _MOST_KEY_BYTES or longest_value > _MOST_VALUE_BYTES or largest > limit:
            return False
        count = topic.partitions
        groups: list[list[Change]] = [[] for _ in range(count)]
        for change in changes:
            groups[murmur2(change[KEY], count)].append(change)
        delivery = mode_of(route.delivery, name, topic.settings).delivery
        for partition, group in enumerate(groups):
            for part, size in _cut(group, limit, largest, overhead):
                self._lines.setdefault((delivery, (name, partition)), deque()).append(
                    Parcel(queue, part, changes, size, delivery)
                )
        return True

    def send(self) -> None:
        """Starts a round: the first parcel of each line."""
        for delivery, publisher in self._publishers.items():
            places = [place for (its_delivery, place), line in self._lines.items() if its_delivery is delivery and line]
            if places:
                publisher.send(self._flight(self._lines[delivery, place].popleft(), place) for place in places)
                publisher.wait(_WAIT_FOR_KAFKA)
        self._sent_at = time.monotonic()

    def finish(self) -> dict[str, list[Change]]:
        """Sends all that is lined up. Returns what has not gone, in order. Of each key that is the last changes."""
        while self.is_busy:
            self._land()
            if not self.is_busy:
                self.send()
        self._lines.clear()
        left: dict[str, list[Change]] = {}
        for parcel in self._failed:
            left.setdefault(parcel.queue, []).extend(parcel.changes)
        self._failed.clear()
        return {queue: sorted(changes, key=itemgetter(NUMBER)) for queue, changes in left.items()}

    def close(self) -> None:
        self._is_closed = True
        for publisher in self._publishers.values():
            publisher.close()
        self.ledger.close()

    def _may_send(self) -> bool:
        return not self._is_closed and self._outlet.may_send()

    def _destination(self, queue: str) -> tuple[Route, Topic] | None:
        route = self._outlet.config.route_for(queue)
        # Only a row of the outbox has a {seq}.
        if route is None or any("{seq}" in template for template in route.headers.values()):
            return None
        while (topic := self._outlet.topics.get(route.topic_for(queue))) is None:
            self._keep_alive()
            time.sleep(_WAIT_FOR_KAFKA)
        return None if topic.failure or topic.offline else (route, topic)

    def _land(self) -> None:
        self._news.clear()
        landed = [flight for publisher in self._publishers.values() for flight in publisher.landed()]
        for flight in landed:
            self._note(flight)
        if not landed:
            self._keep_alive()
            if (
                self._publishers[Delivery.exactly_once].flights
                and time.monotonic() > self._sent_at + _LONGEST_TRANSACTION
            ):
                raise InDoubtError
            if not self._publishers[Delivery.at_least_once].wait(_WAIT_FOR_KAFKA):
                self._news.wait(_WAIT_FOR_NEWS)

    def _note(self, flight: Flight[Parcel]) -> None:
        parcel = flight.tag
        if flight.pending:
            self.pending.add(flight.pending)
        if flight.failure is None:
            self.published[parcel.queue] += flight.count
            self._outlet.instruments.count_published(
                parcel.queue, flight.count, parcel.changes[0][TRANSACTION].committed_at
            )
            return
        parcel.tries += 1
        has_queue_failed = any(other.queue == parcel.queue for other in self._failed)
        if flight.failure.cause is Cause.taken_back and parcel.tries < _MOST_TRIES and not has_queue_failed:
            self._lines[parcel.delivery, (flight.topic, flight.partition)].appendleft(parcel)
            return
        self._failed.append(parcel)
        for where, line in self._lines.items():
            self._failed += [later for later in line if later.queue == parcel.queue]
            self._lines[where] = deque(other for other in line if other.queue != parcel.queue)

    def _flight(self, parcel: Parcel, place: Place) -> Flight[Parcel]:
        return Flight(
            parcel, *place, _records(parcel.changes, self._records[parcel.queue]), len(parcel.changes), parcel.bytes
        )


def _cut(changes: list[Change], limit: int, largest: int, overhead: int) -> Iterator[tuple[list[Change], int]]:
    """Into parts that each fit a record batch, with their sizes."""
    if len(changes) * largest <= limit:
        yield from [(changes, len(changes) * largest)] if changes else ()
        return
    start = used = 0
    for place, change in enumerate(changes):
        size = len(change[KEY]) + len(change[VALUE] or b"") + overhead
        if used + size > limit:
            yield changes[start:place], used
            start, used = place, 0
        used += size
    yield changes[start:], used


def _records(changes: list[Change], records: Records) -> Iterator[Record]:
    """The same as the outbox's: the route's headers, then the message's, then the id."""
    name = records.id_header
    own: Iterator[Record] = (
        (
            key,
            value,
            [("op", op), ("version", b"%d" % (stamp.first_version + number)), (name, stamp.id(commit, number))],
        )
        for number, key, value, op, commit, stamp, _ in changes
    )
    if not records.has_route_headers:
        return own
    routes = records.route_headers(list(map(_as_row, changes)))
    return ((key, value, [*first, *rest]) for (key, value, rest), first in zip(own, routes, strict=True))


def _as_row(change: Change) -> Row:
    commit = change[TRANSACTION]
    return 0, None, None, change[STAMP].id(commit, change[NUMBER]), None, 0, commit.committed_at, None, 0, None
