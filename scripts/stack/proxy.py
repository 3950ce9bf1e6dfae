"""A TCP proxy on loopback that can delay, slow down, cut or silence its connections."""

import asyncio
import sys
import threading
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Self

from stack.process import free_port


class Proxy:
    def __init__(self, target: int, port: int = 0, round_trip: float = 0) -> None:
        self.port = port or free_port()
        self.refusing = False
        self.bytes_a_second: float | None = None  # of one link that all connections share, first come, first served
        self._link_free_at = 0.0
        self._target, self._delay = target, round_trip / 2
        self._loop = asyncio.new_event_loop()
        self._open: set[asyncio.StreamWriter] = set()
        self._silent: set[asyncio.StreamWriter] = set()

    def __enter__(self) -> Self:
        self._server = self._loop.run_until_complete(asyncio.start_server(self._serve, "127.0.0.1", self.port))
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.call_soon_threadsafe(self._server.close)
        self.cut()

    def front(self, address: str) -> str:
        return address.replace(f":{self._target}", f":{self.port}")

    def cut(self) -> None:
        for writer in list(self._open):
            self._loop.call_soon_threadsafe(writer.transport.abort)

    def silence(self) -> None:
        """The open connections stay open and pass nothing on, for ever. New ones work."""
        self._silent |= self._open

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError):
            if not self.refusing:
                far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._target, limit=2**20)
                requests = self._requests(reader, writer)
                await asyncio.gather(self._copy(requests, far_writer), self._copy(self._chunks(far_reader), writer))
        writer.close()

    def _requests(self, client: asyncio.StreamReader, _to_client: asyncio.StreamWriter) -> AsyncIterator[bytes]:
        return self._chunks(client)

    async def _chunks(self, reader: asyncio.StreamReader) -> AsyncIterator[bytes]:
        while data := await reader.read(2**20 if self.bytes_a_second is None else 2**14):
            yield data

    def _crossed_at(self, size: int) -> float:
        if self.bytes_a_second is None:
            return self._loop.time()
        self._link_free_at = max(self._link_free_at, self._loop.time()) + size / self.bytes_a_second
        return self._link_free_at

    async def _copy(self, chunks: AsyncIterator[bytes], writer: asyncio.StreamWriter) -> None:
        self._open.add(writer)
        line: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue(256)

        async def deliver() -> None:
            while True:
                due, data = await line.get()
                if due > self._loop.time():
                    await asyncio.sleep(due - self._loop.time())
                if not data:
                    return
                if writer not in self._silent and not writer.is_closing():
                    writer.write(data)

        delivering = asyncio.create_task(deliver())
        with suppress(OSError):
            async for data in chunks:
                await line.put((self._crossed_at(len(data)) + self._delay, data))
        await line.put((0, b""))
        await delivering
        self._open.discard(writer)
        writer.close()


if __name__ == "__main__":  # a process of its own, for the benchmarks: TARGET PORT ROUND_TRIP
    with Proxy(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3])):
        threading.Event().wait()
