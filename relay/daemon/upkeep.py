"""The relay's chores, on one thread: finding queues, renewing leases, promoting due messages, pruning."""

import os
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from uuid import UUID

from relay.config.model import Config, Route
from relay.postgres.connection import Session
from relay.postgres.queries import array
from relay.telemetry import logs

_LOOK_GAP = 0.05  # the least time between two looks for new queues and newly scheduled messages
_PRUNE_EVERY = 3
_FORGET_AFTER = 3600  # a queue that has been empty this long is dropped until it is used again


@dataclass(frozen=True)
class Grant:
    """What this relay may send, and until when."""

    me: UUID | None = None
    routes: dict[str, Route] = field(default_factory=dict)
    lanes: dict[str, int] = field(default_factory=dict)
    valid_until: float = 0


class Upkeep:
    def __init__(self, config: Config, session: Session, wake: Callable[[], None]) -> None:
        self._config = config
        self._session = session
        self._wake = wake
        self._poked = threading.Event()
        self._stopping = False
        self._named = {route.queue for route in config.routes if not route.is_glob}
        self._known = {queue: config.route_for(queue) for queue in self._named}
        self._beat_at = self._prune_at = self._looked_at = 0.0
        self._forget_at = time.monotonic() + _FORGET_AFTER
        self.grant = Grant()
        self.has_looked = False  # has found the queues, and promoted all that was due in them
        self.error: Exception | None = None
        # Set by the pump.
        self.busy: dict[str, int] = {}
        self.reaches_kafka = True
        self.used: set[str] = set()
        self.thread = threading.Thread(target=self._run, name="upkeep", daemon=True)

    @property
    def tried_at(self) -> float:
        """When it last turned to the database, whether or not that answered."""
        return self._session.tried_at

    def poke(self) -> None:
        """Something was sent: it may be in a new queue, or scheduled for soon."""
        self._poked.set()

    def leave(self) -> None:
        self._stopping = True
        self._poked.set()

    def _run(self) -> None:
        try:
            while not self._stopping:
                self._poked.clear()
                pause = self._step()
                if pause > 0:
                    time.sleep(min(pause, _LOOK_GAP))
                    self._poked.wait(pause - _LOOK_GAP)
            self._session.once("leave", me=self.grant.me)
        except Exception as error:
            self.error = error
            self._wake()
        finally:
            self._session.close()

    def _step(self) -> float:
        """Does what is due, and returns the seconds until something more is."""
        now = time.monotonic()
        if now > self._forget_at:
            used, self.used = self.used | self._named, set()
            self._known = {queue: route for queue, route in self._known.items() if queue in used}
            self._forget_at = now + _FORGET_AFTER
        if self._discover(now) or now > self._beat_at:
            self._heartbeat()
        [(due_in,)] = self._session.call("promote", queues=list(self.grant.routes))
        self.has_looked |= due_in != 0
        if now > self._prune_at:
            [(more,)] = self._session.call("prune")
            self._prune_at = now + (0 if more else _PRUNE_EVERY)
        soonest = 0 if self._prune_at <= now else self._beat_at - time.monotonic()
        return soonest if due_in is None else min(soonest, float(due_in))

    def _discover(self, now: float) -> bool:
        recent = timedelta(seconds=min(now - self._looked_at, 10) + 0.25)
        found = self._session.call("discover", known=list(self._known), joining=not self.grant.me, recent=recent)
        self._looked_at = now
        for (queue,) in found:
            self._known[queue] = self._config.route_for(queue)
        return any(self._known[queue] for (queue,) in found)

    def _heartbeat(self) -> None:
        config, last = self._config, self.grant
        routes = {queue: route for queue, route in self._known.items() if route}
        [(me, lanes, unsettled)] = self._session.call(
            "heartbeat",
            me=last.me,
            name=f"{socket.gethostname()}:{os.getpid()}",
            routes=[route.queue for route in config.routes],
            lease=config.lease,
            reaches_kafka=self.reaches_kafka,
            queues=list(routes),
            busy=array(self.busy.get(queue, 0) | last.lanes.get(queue, 0) for queue in routes),
        )
        began, lease = self.tried_at, config.lease.total_seconds()  # a lease counts from when it was asked for
        self._beat_at = began + (0.1 if unsettled else min(1, lease / 5))
        self.grant = Grant(me, routes, lanes, began + lease)
        if lanes != last.lanes and not unsettled:
            logs.event("lanes.changed", queues=len(lanes), lanes=sum(mask.bit_count() for mask in lanes.values()))
        self._wake()
