"""A replication connection that streams one slot. psycopg has no interface for that, so this speaks to libpq."""

import select
import struct
import time
from datetime import timedelta

import psycopg
from psycopg.pq import ExecStatus
from psycopg.sql import Identifier

from relay.config.model import Database
from relay.store.connection import Connection, connect_arguments
from relay.store.queries import query
from relay.store.session import checked

_MOST_MESSAGES, _MOST_BYTES = 5000, 3 * 2**20  # in one read
_FEEDBACK_GAP = 0.5
_LEAST_TIMEOUT = timedelta(seconds=3)
_LONGEST_SILENCE = 60  # of a server that is asked for an answer twice a second
_feedback = struct.Struct("!cQQQq?").pack


def _connect(database: Database) -> Connection:
    return psycopg.connect(**connect_arguments(database), replication="database")


def try_replication(database: Database) -> None:
    _connect(database).close()


class Replication:
    """The server ends the stream if it hears nothing for `timeout`, which frees the slot of a reader that is frozen."""

    def __init__(self, database: Database, slot: str, lsn: int, timeout: timedelta) -> None:
        self._database = database
        self._slot = slot
        self._confirmed = lsn
        self._timeout = max(timeout, _LEAST_TIMEOUT)
        self._feedback_at = 0.0
        self._silent_for = 0.0
        self._connection: Connection | None = None

    def start(self) -> None:
        connection = self._connection = _connect(self._database)
        timeout = f"{self._timeout // timedelta(milliseconds=1)}ms"
        psycopg.ClientCursor(connection).execute(query("prepare_to_stream"), {"timeout": timeout})
        self._link, self._poll = connection.pgconn, select.poll()
        self._poll.register(self._link.socket, select.POLLIN)
        position = f"{self._confirmed >> 32:X}/{self._confirmed & 0xFFFFFFFF:X}"
        options = "proto_version '1', publication_names 'outbox_relay'"
        slot = Identifier(self._slot).as_string(connection)
        self._link.send_query(f"START_REPLICATION SLOT {slot} LOGICAL {position} ({options})".encode())
        self._link.flush()
        while self._link.is_busy():
            self._receive(_FEEDBACK_GAP)
        if (result := self._link.get_result()) and result.status != ExecStatus.COPY_BOTH:
            checked(result)

    def read(self, wait: float) -> list[bytes]:
        """The messages that have come, or that come first within that time."""
        messages: list[bytes] = []
        room, get, is_drained = _MOST_BYTES, self._link.get_copy_data, False
        while room > 0 and len(messages) < _MOST_MESSAGES:
            size, message = get(1)
            if size > 0:
                messages.append(bytes(message))
                room -= size
                is_drained = False
            elif size < 0:
                self._raise_why_it_ended()
            elif not is_drained:
                self._link.consume_input()  # TLS can hold bytes back that the socket no longer shows
                is_drained = True
            elif not self._receive(0 if messages else wait):
                break
        return messages

    def confirm(self, lsn: int) -> None:
        """The server may remove the log before this position."""
        self._confirmed, self._feedback_at = lsn, 0
        self.keep_alive()

    def keep_alive(self) -> None:
        if time.monotonic() >= self._feedback_at:
            self._feedback_at = time.monotonic() + _FEEDBACK_GAP
            self._link.put_copy_data(_feedback(b"r", self._confirmed, self._confirmed, self._confirmed, 0, True))
            self._link.flush()

    def close(self) -> None:
        if self._connection:
            self._connection.close()

    def _receive(self, wait: float) -> bool:
        has_bytes = bool(self._poll.poll(1000 * wait))
        self._silent_for = 0 if has_bytes else self._silent_for + wait
        if self._silent_for > _LONGEST_SILENCE:
            raise psycopg.OperationalError(f"the server gave no answer in {_LONGEST_SILENCE} s")
        if has_bytes:
            self._link.consume_input()
        return has_bytes

    def _raise_why_it_ended(self) -> None:
        if not self._link.is_busy() and (result := self._link.get_result()):
            checked(result)
        raise psycopg.OperationalError("the server has ended the stream")
