"""A proxy in front of a Kafka broker that can hold a request, and deliver it long after its sender has given up."""

import asyncio
import struct
import threading
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from enum import IntEnum

from stack.proxy import Proxy

_HEAD = struct.Struct(">ih")  # a request's length, and its kind
_LOOK_GAP = 0.01


class Request(IntEnum):
    """Those that change something, by Kafka's own numbers."""

    produce = 0
    init_producer_id = 22
    add_partitions_to_txn = 24
    add_offsets_to_txn = 25
    end_txn = 26
    txn_offset_commit = 28


@dataclass
class Hold:
    kind: Request
    cuts_sender: bool  # its connection ends at once, so it need not wait for a timeout to give up
    is_caught: threading.Event = field(default_factory=threading.Event)
    is_released: threading.Event = field(default_factory=threading.Event)
    is_delivered: threading.Event = field(default_factory=threading.Event)


class LateProxy(Proxy):
    def __init__(self, target: int, port: int = 0) -> None:
        super().__init__(target, port)
        self._holds: list[Hold] = []

    def __exit__(self, *_: object) -> None:
        for hold in self._holds:
            hold.is_released.set()
        super().__exit__()

    def hold(self, hold: Hold) -> Hold:
        """Catches the next request of its kind. What follows on that connection waits behind it."""
        self._holds = [each for each in self._holds if not each.is_released.is_set()] + [hold]
        return hold

    async def _requests(self, client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> AsyncIterator[bytes]:
        while True:
            try:
                head = await client.readexactly(_HEAD.size)
                length, kind = _HEAD.unpack(head)
                request = head + await client.readexactly(length - 2)
            except asyncio.IncompleteReadError:
                return
            if not (hold := self._catch(kind)):
                yield request
                continue
            if hold.cuts_sender:
                to_client.transport.abort()
            while not hold.is_released.is_set():
                await asyncio.sleep(_LOOK_GAP)
            yield request
            await asyncio.sleep(20 * _LOOK_GAP)  # or the broker may see the connection's end before it acts
            hold.is_delivered.set()

    def _catch(self, kind: int) -> Hold | None:
        for hold in self._holds:
            if hold.kind == kind and not (hold.is_caught.is_set() or hold.is_released.is_set()):
                hold.is_caught.set()
                return hold
        return None
