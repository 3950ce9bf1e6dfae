"""Renews a relay's lease. It does nothing else, and reads no message, so that nothing else can delay it."""

import time
from collections.abc import Callable
from datetime import timedelta
from uuid import UUID

import psycopg

from relay.daemon.chore import Chore
from relay.delivery.pipeline import Lease
from relay.store import membership, schema
from relay.store.membership import Member
from relay.store.retrying import Persistence
from relay.store.session import Session
from relay.trouble import KNOWN_TO_THE_DATABASE, STOPS_THE_RELAY, Kind

_LONGEST_GAP = 1
_BEATS_IN_A_LEASE = 5
_GAP_AFTER_NEWS = 0.05
_MOST_TROUBLES = 20


class Heartbeat:
    def __init__(
        self, me: UUID, lease: timedelta, session: Session, persistence: Persistence, wake: Callable[[], None]
    ) -> None:
        self._me = me
        self._length = lease
        self._session = session
        self._persistence = persistence
        self._wake = wake
        self.lease = Lease()
        self.is_lost = False  # the relay is no longer a member, or can no longer use the schema
        self.chore = Chore("heartbeat", self._step, session, _GAP_AFTER_NEWS, wake)

    @property
    def tried_at(self) -> float:
        """When it last turned to the database, whether or not that answered."""
        return self._session.tried_at

    def _step(self) -> float:
        before = self.lease
        self._persistence(self._renew)
        if self.is_lost or (self.lease.members, self.lease.term) != (before.members, before.term):
            self._wake()
        return min(_LONGEST_GAP, self._length.total_seconds() / _BEATS_IN_A_LEASE)

    def _renew(self) -> None:
        try:
            members = self.renew_for(self._session, self._length)
        except psycopg.ProgrammingError:  # a later schema may have replaced the function
            if schema.installed(self._session).serves_this_release:
                raise
            members = ()
        if any(member.id == self._me for member in members):
            valid_until = self._session.tried_at + self._length.total_seconds()  # from when it was asked for
            has_run_out = time.monotonic() >= self.lease.valid_until
            self.lease = Lease(members, valid_until, self.lease.term + has_run_out)
        else:
            self.is_lost = True

    def renew_for(self, session: Session, length: timedelta) -> tuple[Member, ...]:
        # Its own trouble is over if this call works, so that is not told.
        troubles = self._persistence.troubles.current(leaving_out=self._persistence.part)
        kinds = {trouble.kind for trouble in troubles}
        return membership.renew(
            session,
            self._me,
            length,
            reaches_kafka=Kind.relay_cut_off not in kinds,
            is_able=kinds.isdisjoint(STOPS_THE_RELAY),
            troubles=[trouble for trouble in troubles if trouble.kind not in KNOWN_TO_THE_DATABASE][:_MOST_TROUBLES],
        )
