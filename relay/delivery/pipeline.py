"""The main loop for one database. Fetching, publishing and recording overlap, and only this thread changes state."""

import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from heapq import nsmallest
from uuid import UUID

from relay.config.model import Config
from relay.delivery.assessment import queue_troubles
from relay.delivery.fetcher import Fetcher
from relay.delivery.instruments import Instruments
from relay.delivery.queues import Queues
from relay.delivery.recorder import Recorder
from relay.delivery.rounds import Parcel, hold_back, take_round
from relay.failure import Cause, Failure
from relay.kafka import settings
from relay.kafka.plain import PlainPublisher
from relay.kafka.publisher import Flight, Publisher
from relay.kafka.topics import Topics
from relay.store.membership import Member
from relay.store.session import Session
from relay.telemetry import logs
from relay.trouble import Kind, Trouble, Troubles, rank

_WAIT_FOR_KAFKA = 0.002  # at a time, so that a page that arrives meanwhile is sorted while Kafka works
_LONGEST_WAIT = 0.5
_ASSESS_GAP, _ASSESS_GAP_FOR_EACH_QUEUE = 0.2, 20e-6
_MOST_QUEUE_TROUBLES = 100
_FINISH_RECORDING = 2
_LAPSED = Failure(Cause.no_answer, "the relay's lease ran out before Kafka answered")


@dataclass(frozen=True)
class Lease:
    """What the last heartbeat learned."""

    members: tuple[Member, ...] = ()
    valid_until: float = 0


@dataclass(frozen=True)
class Surroundings:
    """What a pipeline is given by the daemon around it."""

    me: UUID
    lease: Callable[[], Lease]
    session: Callable[[str], Session]  # a new one, for the named part
    troubles: Troubles
    instruments: Instruments
    wake: threading.Event
    on_receipts: Callable[[], None]


class Pipeline:
    def __init__(self, config: Config, around: Surroundings) -> None:
        wake = around.wake.set
        self._around = around
        self._batch_limit = settings.batch_limit(config.kafka)
        self._topics = Topics(config.kafka, wake)
        self._publisher: Publisher[Parcel] = PlainPublisher(config.kafka, self._topics, wake)
        self._has_lease = False
        self._assess_at = 0.0
        self.queues = Queues(config, around.me, self._batch_limit)
        self.fetcher = Fetcher(around.me, self.queues, around.session("fetcher"), wake)
        self.recorder = Recorder(around.me, around.session("recorder"), wake, around.on_receipts)

    @property
    def is_lost(self) -> bool:
        """What it remembers of the database no longer holds, so it must be replaced."""
        return self.fetcher.is_lost or self.recorder.is_lost

    @property
    def unanswered_for(self) -> float:
        """The seconds for which a broker that throttles may yet take records that it has not answered for."""
        return self._publisher.unanswered_for

    def step(self) -> None:
        self._around.wake.clear()
        self.fetcher.absorb()
        if self.is_lost:
            return
        self._follow_lease()
        self._land_flights()
        if self._publisher.is_ready:  # a whole round's numbers make a few long runs, and part of one many short ones
            self.recorder.step()
        parcels = self._take_round()
        self._start_fetch()  # before the round is produced, so that PostgreSQL and Python work at the same time
        if parcels:
            self._publisher.send(self._flights(parcels))
        self._assess()
        self._wait()

    def finish(self, deadline: Callable[[], float]) -> None:
        """Lets what is in flight land by the deadline, and then be recorded."""
        while self._publisher.flights and time.monotonic() < deadline():
            self._follow_lease()
            self._publisher.wait(_WAIT_FOR_KAFKA)
            self._land_flights()
            self.recorder.step()
        give_up_at = time.monotonic() + _FINISH_RECORDING
        while not self.recorder.is_done and time.monotonic() < give_up_at:
            self.recorder.step()
            time.sleep(_WAIT_FOR_KAFKA)

    def close(self) -> None:
        self._publisher.close()
        self._topics.close()
        self.fetcher.close()
        self.recorder.close()

    def _follow_lease(self) -> None:
        lease = self._around.lease()
        had_lease, self._has_lease = self._has_lease, time.monotonic() < lease.valid_until
        self.queues.follow_members(lease.members)
        if had_lease and not self._has_lease:
            logs.trouble("lease.lapsed")
            if self._publisher.flights:
                self._publisher.abandon(_LAPSED)
            for queue in self.queues.served():
                queue.buffer.restart()  # what waits in memory may be stale by the time that the lease is back

    def _land_flights(self) -> None:
        for flight in self._publisher.landed():
            blamed = self.recorder.gathered.land(flight.tag, flight.failure, self.queues)
            self._around.instruments.landed(flight.tag, flight.failure, blamed)
        if overdue := self._publisher.overdue():
            hold_back([flight.tag for flight in overdue], self.queues)

    def _take_round(self) -> list[Parcel]:
        if not (self._has_lease and self._publisher.is_ready) or self.recorder.is_behind:
            return []
        occupied = {(flight.topic, flight.partition) for flight in self._publisher.flights}
        return take_round(self.queues, self._topics.get, occupied, self._batch_limit)

    def _start_fetch(self) -> None:
        if self.fetcher.is_free and self._has_lease:
            self.recorder.forget_recorded()
            self.queues.look_up_topics(self._topics.get)
            self.fetcher.start()

    def _flights(self, parcels: list[Parcel]) -> Iterator[Flight[Parcel]]:
        for parcel in parcels:
            self._around.instruments.sending(parcel)
            yield parcel.flight()

    def _assess(self) -> None:
        now = time.monotonic()
        if now < self._assess_at:
            return
        self._assess_at = now + _ASSESS_GAP + len(self.queues) * _ASSESS_GAP_FOR_EACH_QUEUE
        if not self._topics.thread.is_alive():
            raise RuntimeError("the thread that looks up topics has died")
        troubles = nsmallest(_MOST_QUEUE_TROUBLES, [*queue_troubles(self.queues), *self.recorder.troubles()], key=rank)
        if self._topics.outage:
            troubles.append(Trouble(Kind.relay_cut_off, self._topics.outage.error))
        elif slowness := self._publisher.slowness:
            troubles.append(Trouble(Kind.kafka_slow, slowness))
        self._around.troubles.set("pipeline", *troubles)

    def _wait(self) -> None:
        self._publisher.wait(_WAIT_FOR_KAFKA)
        if not self._publisher.flights:
            recording_in = self.recorder.seconds_until_due()
            self._around.wake.wait(_LONGEST_WAIT if recording_in is None else recording_in)
