"""Serves one database: waits until it can be used, joins its relays, and runs a pipeline. If the membership is lost,
everything that was remembered under it is dropped, and it all begins again."""

import logging
import math
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import NamedTuple
from uuid import UUID, uuid4

import psycopg

from relay.capture.duty import Duty, read_to_the_end
from relay.capture.straight import Outlet
from relay.config.model import Config
from relay.daemon.commons import Commons
from relay.daemon.heartbeat import Heartbeat
from relay.daemon.maintenance import Maintenance
from relay.delivery.archiver import archive_all
from relay.delivery.instruments import Instruments
from relay.delivery.once import Once
from relay.delivery.pipeline import Pipeline, Surroundings
from relay.errors import SchemaError
from relay.store import membership, schedules, schema
from relay.store.retrying import DATABASE_ERRORS, Persistence
from relay.store.session import Session
from relay.store.sharing import Connections, SharedSession
from relay.telemetry import logs
from relay.trouble import Kind, Trouble, Troubles

_HUNG_AFTER = 60  # longer than any one wait for PostgreSQL or Kafka
_TAKE_OVER_MARGIN = 3  # beyond the lease, for --once to take over from a dead relay
_FINISH_FLIGHTS, _ARCHIVE_AT_A_STOP = 4, 1
_GAP_BEFORE_REJOINING = 0.1
_EXPLAINS_NO_LEASE = {Kind.database_unreachable, Kind.database_busy, Kind.database_error, Kind.schema}


class TwinError(SchemaError):
    """The schema is in use under another name in this process."""


class _Parts(NamedTuple):
    pipeline: Pipeline
    heartbeat: Heartbeat
    maintenance: Maintenance
    duty: Duty


class Service:
    def __init__(self, config: Config, commons: Commons, instruments: Instruments, is_once: bool) -> None:
        self._config = config
        self._commons = commons
        self._connections = Connections(config.database, self._is_busy) if config.name else None
        self._instruments = instruments
        self._is_once = is_once
        self._patience = config.lease.total_seconds() + _TAKE_OVER_MARGIN
        self._stopping = threading.Event()
        self._wake = threading.Event()
        self._troubles = Troubles()
        self._running: tuple[Pipeline, Heartbeat] | None = None
        self._stepped_at = self._flights_deadline = self._unable_since = math.inf

    def run(self, is_first: bool) -> bool:
        """Until `stop`, or with --once until what is due has gone. False if that leaves some behind.

        At a first start, a role without the rights is a mistake to end on. Anything that has worked is waited for.
        """
        try:
            while not self._stopping.is_set():
                me = self._join(is_first)
                is_first = False
                with self._parts(me) as parts:
                    undelivered = self._deliver(*parts)
                if undelivered is not None:
                    for queue, count in undelivered.items():
                        logs.event("queue.undelivered", logging.ERROR, queue=queue, count=count)
                    return not undelivered
                self._stopping.wait(_GAP_BEFORE_REJOINING)
        except DATABASE_ERRORS:
            if not self._stopping.is_set():
                raise
        finally:
            if self._connections:
                self._connections.close()
        return not self._is_once

    def stop(self, is_in_a_hurry: bool = True) -> None:
        """In a hurry, flights get only a few seconds to land."""
        if is_in_a_hurry:
            self._flights_deadline = time.monotonic() + _FINISH_FLIGHTS
        self._stopping.set()
        self._wake.set()

    def hang(self) -> str | None:
        """What is wrong with the process itself. An outage elsewhere is not: a restart would not mend it."""
        running = self._running
        if running and time.monotonic() - min(self._stepped_at, running[1].tried_at) > _HUNG_AFTER:
            return "a thread has hung"
        return None

    def troubles(self) -> list[Trouble]:
        running, troubles = self._running, self._troubles.current()
        has_lease = running and time.monotonic() < running[1].lease.valid_until
        if has_lease or any(trouble.kind in _EXPLAINS_NO_LEASE for trouble in troubles):
            return troubles
        return [Trouble(Kind.database_unreachable, "PostgreSQL cannot be reached: it has not answered yet"), *troubles]

    def lanes(self) -> dict[str, int]:
        """How many it holds of each open queue."""
        queues = list(running[0].queues.open.values()) if (running := self._running) else []
        return {queue.name: queue.lanes.usable.bit_count() for queue in queues}

    def session(
        self, persistence: Persistence | None = None, timeout: float = 15, is_bulky: bool = False, fetches: bool = False
    ) -> Session:
        """For any part but the heartbeat, which must wait for no other. Among many databases they take turns."""
        if self._connections:
            return SharedSession(self._connections, persistence, is_bulky or fetches, fetches)
        return Session(self._config.database, persistence, timeout, is_bulky or fetches)

    def _is_busy(self) -> bool:
        running = self._running
        return running is not None and running[0].fetcher.is_busy

    def _join(self, is_first: bool) -> UUID:
        config, me = self._config, uuid4()
        with closing(Session(config.database)) as session:

            def join() -> None:
                schema.require(session)
                routes = [route.queue for route in config.routes]
                with self._commons.joining:
                    self._commons.names[me] = config.name
                membership.join(session, me, f"{socket.gethostname()}:{os.getpid()}", routes, config.lease)
                if config.name:
                    self._refuse_a_twin(session, me)

            try:
                join()
            except DATABASE_ERRORS as error:
                if is_first and (self._is_once or isinstance(error, psycopg.errors.InsufficientPrivilege)):
                    raise
                self._persistence("joining", self._troubles, self._stopping)(join)
        return me

    def _refuse_a_twin(self, session: Session, me: UUID) -> None:
        """Two addresses can lead to one database. It shows when this process is among the members twice."""
        names, name = self._commons.names, self._config.name
        members = membership.renew(session, me, self._config.lease, reaches_kafka=True, is_able=True, troubles=[])
        with self._commons.joining:
            twin = next((names[each.id] for each in members if names.get(each.id, name) != name), None)
            if twin is None:
                return
            del names[me]  # so that the other, if it is joining too, does not yield as well
        membership.leave(session, me)
        raise TwinError(f"this is the same database as {twin}, which is served: give each database one name")

    @contextmanager
    def _parts(self, me: UUID) -> Iterator[_Parts]:
        config, wake, ended = self._config, self._wake, threading.Event()
        troubles = self._troubles = Troubles()
        persistence = partial(self._persistence, troubles=troubles, stop=ended)
        heartbeat = Heartbeat(me, config.lease, Session(config.database), persistence("heartbeat"), wake.set)

        def new_outlet() -> Outlet:
            term = heartbeat.lease.term
            topics = self._commons.topics
            return Outlet(config, topics, self._instruments, lambda: heartbeat.lease.holds(term) and not ended.is_set())

        duty = Duty(me, new_outlet, troubles)
        maintenance = Maintenance(
            self.session(is_bulky=True),
            troubles,
            lambda: pipeline.fetcher.is_draining,
            lambda caller: pipeline.survey.step(caller),
            duty.step,
            wake.set,
            is_among_many=bool(config.name),
        )
        around = Surroundings(
            me,
            lambda: heartbeat.lease,
            lambda part: self.session(persistence(part), fetches=part == "fetcher"),
            self._commons.topics,
            self._commons.room,
            troubles,
            self._instruments,
            wake,
            on_receipts=maintenance.chore.poke,
        )
        pipeline = Pipeline(config, around)
        troubles.on_change = heartbeat.chore.poke
        heartbeat.chore.start()
        maintenance.chore.start()
        self._running = pipeline, heartbeat
        try:
            yield _Parts(pipeline, heartbeat, maintenance, duty)
        finally:
            self._running, self._troubles = None, Troubles()
            ended.set()
            pipeline.close()
            heartbeat.chore.stop()
            maintenance.chore.stop()
            with self._commons.joining:
                self._commons.names.pop(me, None)
            self._leave(me, heartbeat, max(pipeline.unanswered_for, duty.unanswered_for))

    def _deliver(
        self, pipeline: Pipeline, heartbeat: Heartbeat, maintenance: Maintenance, duty: Duty
    ) -> dict[str, int] | None:
        """Returns what --once has left undelivered, if that is what ended it."""
        with closing(
            Session(self._config.database, self._persistence("once", self._troubles, self._stopping))
        ) as session:
            while self._is_once and not schedules.tick(session):  # until no tick is due
                pass
            if self._is_once:
                with suppress(TimeoutError):
                    read_to_the_end(self._config.database, self._stopping.is_set)
            once = Once(pipeline, session, self._patience) if self._is_once else None
            while not self._stopping.is_set():
                self._stepped_at = time.monotonic()
                heartbeat.chore.check()
                maintenance.chore.check()
                pipeline.step()
                if pipeline.is_lost or heartbeat.is_lost or self._is_in_the_way(pipeline, heartbeat):
                    logs.trouble("relay.rejoining")
                    return None
                if once and once.is_over():
                    pipeline.finish(lambda: time.monotonic() if once.remaining else self._flights_deadline)
                    return once.remaining
        self._stepped_at = math.inf
        duty.stop()
        pipeline.finish(lambda: self._flights_deadline)
        duty.wait(lambda: self._flights_deadline)
        return None

    def _is_in_the_way(self, pipeline: Pipeline, heartbeat: Heartbeat) -> bool:
        """Lanes are handed over by the pipeline's own queries. If those have failed for a whole lease while the
        heartbeat works, only leaving frees them for a relay that is able."""
        kinds, now = {trouble.kind for trouble in self._troubles.current()} & _EXPLAINS_NO_LEASE, time.monotonic()
        self._unable_since = min(self._unable_since, now) if kinds and now < heartbeat.lease.valid_until else math.inf
        if now < self._unable_since + self._config.lease.total_seconds():
            return False
        # Leaving repeats what is unrecorded, and would do so again and again if no relay could record it.
        is_cheap = pipeline.recorder.is_done or kinds == {Kind.database_unreachable}
        holds_lanes = any(queue.lanes.held for queue in pipeline.queues.open.values())
        return is_cheap and holds_lanes and any(member.is_able for member in heartbeat.lease.members)

    def _leave(self, me: UUID, heartbeat: Heartbeat, unanswered_for: float) -> None:
        """If the database is away, the lease runs out instead, and the next relay archives."""
        with suppress(*DATABASE_ERRORS), closing(Session(self._config.database)) as session:
            if unanswered_for:
                # Whoever took the lanes now would publish newer messages before the broker reads those.
                logs.event("lanes.kept", logging.WARNING, seconds=math.ceil(unanswered_for))
                heartbeat.renew_for(session, timedelta(seconds=unanswered_for) + self._config.lease)
            else:
                membership.leave(session, me)
            if self._stopping.is_set():
                archive_all(session, until=time.monotonic() + _ARCHIVE_AT_A_STOP)
            elif self._is_once:
                archive_all(session, until=math.inf)

    def _persistence(self, part: str, troubles: Troubles, stop: threading.Event) -> Persistence:
        return Persistence(part, troubles, stop, give_up_after=self._patience if self._is_once else None)
