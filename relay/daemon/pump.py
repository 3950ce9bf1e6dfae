"""The main loop: read, publish, settle. The three overlap, and only this thread touches the backlogs."""

import threading
import time
from functools import partial

from relay.config.model import Config
from relay.daemon.channel import Channel
from relay.daemon.instruments import Instruments
from relay.daemon.ordering import Batch
from relay.daemon.reading import Reader
from relay.daemon.settling import Settler
from relay.daemon.upkeep import Grant, Upkeep
from relay.kafka.publisher import Publisher
from relay.postgres.connection import Session
from relay.telemetry import logs

# Together these keep a stop under 10 seconds.
_FINISH_FLIGHTS, _FINISH_WRITES, _FINISH_LEAVING = 4, 2, 1


class Pump:
    def __init__(self, config: Config, instruments: Instruments) -> None:
        self._instruments = instruments
        self._closed = threading.Event()
        self._wake = threading.Event()
        session = partial(Session, config.database, self._closed)
        self.upkeep = Upkeep(config, session(), self._wake.set)
        self.reader = Reader(session(is_bulky=True), self._wake.set)
        self.settler = Settler([session(is_bulky=True), session(is_bulky=True)], self._wake.set)
        self.publisher: Publisher[tuple[Channel, Batch]] = Publisher(config.kafka, self._wake.set)
        self.channels: dict[str, Channel] = {}
        self.stepped_at = time.monotonic()
        self._grant = Grant()
        self._lapsed = False
        self._sending = True
        self._poked_for = 0.0
        self.upkeep.thread.start()

    def step(self) -> None:
        """One round. It waits, briefly, only if there is nothing to do."""
        self._wake.clear()
        self.stepped_at = time.monotonic()
        if self.upkeep.error:
            raise self.upkeep.error
        if not self.publisher.cluster.thread.is_alive():
            raise RuntimeError("the thread that looks up topics has died")
        self.reader.absorb(self.channels)
        self._follow_grant()
        batches = self._take() if self._sending else []
        # The next fetch starts before this page is produced, so that PostgreSQL and Python work at the same time.
        self._read_on()
        if self.reader.active_at > self._poked_for:
            self._poked_for = self.reader.active_at
            self.upkeep.poke()

        for channel, batch, send in batches:
            self._instruments.sending(channel, batch)
            send(channel.records.build(batch.rows))
        landed = self._collect()
        self._settle()
        if not (batches or landed):
            self._wake.wait(0.5 if self.settler.is_done and not self.publisher.flights else 0.01)

    def close(self) -> None:
        """Finishes what is in flight and hands the leases back, as far as time allows."""
        self._sending = False
        try:
            deadline = time.monotonic() + _FINISH_FLIGHTS
            while self.publisher.flights and time.monotonic() < deadline:
                self.step()
            self.publisher.cluster.close()
            deadline = time.monotonic() + _FINISH_WRITES
            while not self.settler.is_done and self._grant.me and time.monotonic() < deadline:
                self._settle()
                time.sleep(0.005)
        finally:
            self._closed.set()
            self.upkeep.leave()
            self.upkeep.thread.join(_FINISH_LEAVING)
            self.reader.close()
            self.settler.close()

    def _read_on(self) -> None:
        if self.reader.is_free and not self.reader.is_lost:
            self.settler.forget_written()
            if self._sending and self._grant.me and not self._lapsed and not self.settler.is_behind:
                self.reader.start(self._grant.me, [channel for channel in self.channels.values() if channel.lanes])

    def _settle(self) -> None:
        # Once the database has gone back in time, a number that was acknowledged may be another message's.
        if self._grant.me and not self.reader.is_lost:
            self.settler.step(self._grant.me, self.channels.values())

    def _while_kafka_works(self) -> None:
        self.reader.absorb(self.channels)
        self._settle()
        if not any(channel.backlog.waiting for channel in self.channels.values()):
            self._read_on()

    def _follow_grant(self) -> None:
        grant = self.upkeep.grant
        lapsed = grant.valid_until < time.monotonic()
        if self.publisher.cluster.reachable is not None:
            self.upkeep.reaches_kafka = self.publisher.cluster.reachable
        if grant is self._grant and lapsed == self._lapsed and not self.reader.is_lost:
            return
        if lapsed and not self._lapsed and grant.me:
            logs.trouble("lease.lapsed")
        if (lapsed or grant.me != self._grant.me or self.reader.is_lost) and self.publisher.flights:
            self.publisher.abandon("the relay's lease ran out")
        if grant.me != self._grant.me or self.reader.is_lost:
            self.channels.clear()
            self.publisher.flights.clear()
            self.reader.reset()
            self.settler.reset()
        self._grant, self._lapsed = grant, lapsed

        for queue, route in grant.routes.items():
            if queue not in self.channels:
                self.channels[queue] = Channel(queue, route, self.publisher.batch_limit)
                self.publisher.cluster.topic(self.channels[queue].topic)
        for queue, channel in list(self.channels.items()):
            channel.set_lanes(0 if lapsed else grant.lanes.get(queue, 0))
            if channel.backlog.taken or channel.backlog.holds:
                self.upkeep.used.add(queue)
            elif queue not in grant.routes:
                del self.channels[queue]
        self.upkeep.busy = {queue: channel.busy_lanes() for queue, channel in self.channels.items()}

    def _take(self) -> list[tuple[Channel, Batch, partial[None]]]:
        """Picks this round's batches. Queues that share a topic may share a partition's one record batch."""
        limit = self.publisher.batch_limit
        room = {(flight.topic, flight.partition): 0 for flight in self.publisher.flights}
        first: dict[tuple[str, int], Batch] = {}

        def fits(topic: str, batch: Batch) -> bool:
            place = (topic, batch.partition)
            if place in room:
                if batch.is_suspect or batch.bytes > room[place]:
                    return False
                batch.is_alone = first[place].is_alone = False
            first.setdefault(place, batch)
            room[place] = 0 if batch.is_suspect else room.get(place, limit) - batch.bytes
            return True

        taken = []
        for channel in [channel for channel in self.channels.values() if channel.backlog.waiting]:
            known = self.publisher.cluster.topic(channel.topic)
            if known and channel.follow(known):
                self.upkeep.used.add(channel.queue)
                for batch in channel.backlog.take(partial(fits, channel.topic)):
                    send = partial(self.publisher.send, (channel, batch), channel.topic, known, batch.partition)
                    taken.append((channel, batch, send))
        return taken

    def _collect(self) -> bool:
        flights = self.publisher.collect(self._while_kafka_works)
        for flight in flights:
            channel, batch = flight.tag
            decided = channel.backlog.land(batch, flight.failure)
            self._instruments.landed(channel, batch, flight.failure, decided)
            if decided:
                self.settler.note(len(batch.rows), batch.bytes)
        for flight in self.publisher.stuck():
            channel, batch = flight.tag
            channel.backlog.stall(batch)
        return bool(flights)
