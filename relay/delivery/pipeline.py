"""The main loop for one database. Fetching, publishing and recording overlap, and only this thread changes state."""

import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from heapq import nsmallest
from uuid import UUID

from relay.config.model import Config, Delivery
from relay.delivery.assessment import queue_troubles
from relay.delivery.fetcher import Fetcher
from relay.delivery.instruments import Instruments
from relay.delivery.ledger import DatabaseLedger, receipts_of_parcels
from relay.delivery.queues import Queues
from relay.delivery.recorder import Recorder
from relay.delivery.room import Room
from relay.delivery.rounds import Parcel, Round, hold_back, take_round
from relay.delivery.survey import Survey
from relay.kafka import settings
from relay.kafka.plain import PlainPublisher
from relay.kafka.producer import Throttle
from relay.kafka.publisher import Flight, Publisher
from relay.kafka.recovery import Recovery
from relay.kafka.topics import Topics
from relay.kafka.transactional import TransactionalPublisher
from relay.kafka.transactor import Shared
from relay.store.membership import Member
from relay.store.session import Session
from relay.telemetry import logs
from relay.trouble import Kind, Trouble, Troubles, rank

_WAIT_FOR_KAFKA = 0.002  # at a time, so that a page that arrives meanwhile is sorted while Kafka works
_LONGEST_WAIT, _LONGEST_WAIT_WHEN_UNUSED = 0.25, 1
_UNUSED_AFTER = 10  # seconds without a round, after which a database among many gives up its producers
_ASSESS_GAP, _ASSESS_GAP_FOR_EACH_QUEUE = 0.2, 20e-6
_MOST_QUEUE_TROUBLES = 100
_FINISH_RECORDING = 2


@dataclass(frozen=True)
class Lease:
    """What the last heartbeat learned."""

    members: tuple[Member, ...] = ()
    valid_until: float = 0
    term: int = 0  # rises when it is renewed after having run out, however briefly

    def holds(self, term: int | None) -> bool:
        return self.term == term and time.monotonic() < self.valid_until


@dataclass(frozen=True)
class Surroundings:
    """What a pipeline is given by the daemon around it."""

    me: UUID
    lease: Callable[[], Lease]
    session: Callable[[str], Session]  # a new one, for the named part
    topics: Topics
    room: Room | None  # if the process serves many databases
    troubles: Troubles
    instruments: Instruments
    wake: threading.Event
    on_receipts: Callable[[], None]


class Pipeline:
    def __init__(self, config: Config, around: Surroundings) -> None:
        wake, kafka = around.wake.set, config.kafka
        self._around = around
        self._term: int | None = None  # of the lease under which it sends, if it has one
        self._assess_at = 0.0
        self._sent_at = -math.inf
        self._awaits_topics = True
        self._topics = around.topics
        self._ledger = DatabaseLedger(
            around.me, around.session("transactions"), settings.id_prefix(kafka), receipts_of_parcels
        )
        shared = Shared(kafka, self._topics, self._ledger, Throttle(), self._may_send, wake)
        self._recovery = Recovery(shared)
        plain = PlainPublisher[Parcel](kafka, self._topics, self._may_send, wake)
        if around.room is None:
            plain.warm_up()
        self._publishers: dict[Delivery, Publisher[Parcel]] = {
            Delivery.at_least_once: plain,
            Delivery.exactly_once: TransactionalPublisher(shared),
        }
        self.survey = Survey(config, self._topics.settings_of)
        self.queues = Queues(config, around.me, settings.batch_limit(kafka))
        self.fetcher = Fetcher(around.me, self.queues, around.session("fetcher"), wake, around.room)
        self.recorder = Recorder(around.me, around.session("recorder"), wake, around.on_receipts)
        self._topics.listeners.add(self._on_news_of_topics)

    @property
    def is_lost(self) -> bool:
        """What it remembers of the database no longer holds, so it must be replaced."""
        return self.fetcher.is_lost or self.recorder.is_lost

    @property
    def unanswered_for(self) -> float:
        """The seconds for which a broker that throttles may yet take records that it has not answered for."""
        return max(publisher.unanswered_for for publisher in self._publishers.values())

    def step(self) -> None:
        self._around.wake.clear()
        self._awaits_topics = True
        self.fetcher.absorb()
        if self.is_lost:
            return
        self._follow_lease()
        self._land_flights()
        # A whole round's numbers make a few long runs, and part of one makes many short ones.
        if self._publishers[Delivery.at_least_once].is_ready:
            self.recorder.step()
        taken = self._take_round()
        # In a drain, PostgreSQL and Python work at the same time. Otherwise a fetch would only get in the round's way.
        if self.fetcher.is_draining or not taken.parcels.get(Delivery.at_least_once):
            self._start_fetch()
        self._send(taken)
        self._awaits_topics = self.queues.is_looking_up or bool(self.queues.with_waiting_rows())
        self._assess()
        self._wait(_LONGEST_WAIT_WHEN_UNUSED if self._is_unused() else _LONGEST_WAIT)
        self._start_fetch()

    def finish(self, deadline: Callable[[], float]) -> None:
        """Lets what is in flight land by the deadline, and then be recorded. Without a lease nothing more can land."""
        while any(publisher.flights for publisher in self._publishers.values()) and time.monotonic() < deadline():
            self._around.wake.clear()
            self._follow_lease()
            self._land_flights()
            if self._term is None:
                break
            self.recorder.step()
            self._wait(longest=_WAIT_FOR_KAFKA)
        give_up_at = time.monotonic() + _FINISH_RECORDING
        while not self.recorder.is_done and time.monotonic() < give_up_at:
            self.recorder.step()
            time.sleep(_WAIT_FOR_KAFKA)

    def close(self) -> None:
        self._term = None
        for publisher in self._publishers.values():
            publisher.close()
        for part in (self._ledger, self.fetcher, self.recorder):
            part.close()
        self._topics.listeners.discard(self._on_news_of_topics)

    def _on_news_of_topics(self) -> None:
        """Among many databases, most news is another's."""
        if self._awaits_topics or self._around.room is None:
            self._around.wake.set()

    def _is_unused(self) -> bool:
        is_quiet = time.monotonic() > self._sent_at + _UNUSED_AFTER and not self._awaits_topics
        return is_quiet and self._around.room is not None

    def _may_send(self) -> bool:
        return self._around.lease().holds(self._term)

    def _follow_lease(self) -> None:
        if self._term is not None and not self._may_send():
            logs.trouble("lease.lapsed")
            self._term = None
            # Messages may have been erased meanwhile, so nothing that was read before may go.
            for publisher in self._publishers.values():
                publisher.take_back()
            for queue in self.queues.served():
                queue.buffer.restart()
        lease = self._around.lease()
        self.queues.follow_members(lease.members)
        if self._term is None and time.monotonic() < lease.valid_until:
            self._term = lease.term

    def _land_flights(self) -> None:
        for publisher in self._publishers.values():
            self._land(publisher.landed())
            if overdue := publisher.overdue():
                hold_back([flight.tag for flight in overdue], self.queues)

    def _land(self, flights: Iterable[Flight[Parcel]]) -> None:
        for flight in flights:
            blamed = self.recorder.gathered.land(flight, self.queues)
            self._around.instruments.landed(flight.tag, flight.failure, blamed)

    def _take_round(self) -> Round:
        if self._term is None or self.recorder.is_behind:
            return Round({}, [])
        occupied = {
            delivery: {(flight.topic, flight.partition) for flight in publisher.flights}
            for delivery, publisher in self._publishers.items()
            if publisher.is_ready
        }
        return take_round(self.queues, self._topics.get, occupied, time.monotonic())

    def _start_fetch(self) -> None:
        if self.fetcher.is_free and self._term is not None:
            self.recorder.forget_recorded()
            self.queues.look_up_topics(self._topics.get)
            self.fetcher.start()

    def _send(self, taken: Round) -> None:
        if taken.failed:
            self._land(taken.failed)
            self._around.wake.set()
        for delivery, parcels in taken.parcels.items():
            if parcels:
                self._sent_at = time.monotonic()
                self._publishers[delivery].send(self._flights(parcels.values()))

    def _flights(self, parcels: Iterable[Parcel]) -> Iterator[Flight[Parcel]]:
        for parcel in parcels:
            self._around.instruments.sending(parcel)
            yield parcel.flight()

    def _assess(self) -> None:
        now = time.monotonic()
        if now < self._assess_at:
            return
        self._assess_at = now + _ASSESS_GAP + len(self.queues) * _ASSESS_GAP_FOR_EACH_QUEUE
        if self._is_unused():
            for publisher in self._publishers.values():
                publisher.rest()
        self._recovery.follow(self.queues.in_doubt)
        troubles = nsmallest(_MOST_QUEUE_TROUBLES, [*queue_troubles(self.queues), *self.recorder.troubles()], key=rank)
        if self._topics.outage:
            troubles.append(Trouble(Kind.relay_cut_off, self._topics.outage.error))
        else:
            troubles += filter(None, [self._recovery.trouble, *(each.trouble for each in self._publishers.values())])
        self._around.troubles.set("pipeline", *troubles)

    def _wait(self, longest: float) -> None:
        has_waited = [publisher.wait(_WAIT_FOR_KAFKA) for publisher in self._publishers.values()]
        if not any(has_waited):
            recording_in = self.recorder.seconds_until_due()
            self._around.wake.wait(longest if recording_in is None else min(longest, recording_in))
