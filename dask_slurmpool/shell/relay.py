"""Carry many TCP connections over one pair of byte streams, such as an ssh session's.

This is a program, which runs at both ends with the standard library alone:

    relay.py SECONDS near LISTENER LIFELINE   accepts connections on that file descriptor
    relay.py SECONDS far HOST PORT            makes one to that address for each

It ends with its input, after SECONDS without a word from the other end, or when the process that
holds the other end of LIFELINE does. As a process of its own, it goes on while the driver is busy.
"""

import asyncio
import contextlib
import itertools
import socket
import struct
import sys
from collections.abc import Coroutine
from typing import Any

_HEADER = struct.Struct("!BII")  # what, of which connection, and how many bytes follow
_BEAT, _OPEN, _DATA, _CLOSE = range(4)
_CHUNK = 1 << 16
_BEAT_SECONDS = 1

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class Relay:
    """One end. Dask and browsers read all that comes, so no connection needs flow control."""

    def __init__(self, streams: Streams, target: tuple[str, int] | None) -> None:
        (self._reader, self._writer), self._target = streams, target
        self._arrived: dict[int, asyncio.Queue[bytes]] = {}  # by connection; empty at its end
        self._numbers = itertools.count(1)
        self._tasks: set[asyncio.Task[None]] = set()

    async def run(self, silence: float) -> None:
        self._start(self._beat())
        while True:
            async with asyncio.timeout(silence):
                what, number, size = _HEADER.unpack(await self._reader.readexactly(_HEADER.size))
                data = await self._reader.readexactly(size)
            if what == _OPEN:
                self._arrived[number] = asyncio.Queue()
                self._start(self._carry(number, None))
            elif number in self._arrived:
                self._arrived[number].put_nowait(data)

    def accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._arrived[number := next(self._numbers)] = asyncio.Queue()
        self._send(_OPEN, number)
        self._start(self._carry(number, (reader, writer)))

    async def _carry(self, number: int, streams: Streams | None) -> None:
        with contextlib.suppress(OSError):
            reader, writer = streams or await asyncio.open_connection(*self._target or ())
            with contextlib.closing(writer):
                self._start(self._deliver(self._arrived[number], writer))
                while data := await reader.read(_CHUNK):
                    self._send(_DATA, number, data)
                    await self._writer.drain()
        self._arrived.pop(number).put_nowait(b"")
        self._send(_CLOSE, number)

    async def _deliver(self, arrived: asyncio.Queue[bytes], writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while data := await arrived.get():
                writer.write(data)
                await writer.drain()

    async def _beat(self) -> None:
        while True:
            self._send(_BEAT, 0)
            await asyncio.sleep(_BEAT_SECONDS)

    def _send(self, what: int, number: int, data: bytes = b"") -> None:
        self._writer.write(_HEADER.pack(what, number, len(data)) + data)

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)


async def _standard_streams() -> Streams:
    loop, reader = asyncio.get_running_loop(), asyncio.StreamReader()
    await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), sys.stdin)
    transport, protocol = await loop.connect_write_pipe(
        lambda: asyncio.StreamReaderProtocol(asyncio.StreamReader()), sys.stdout
    )
    return reader, asyncio.StreamWriter(transport, protocol, None, loop)


async def main(seconds: str, end: str, first: str, second: str) -> None:
    relay = Relay(await _standard_streams(), (first, int(second)) if end == "far" else None)
    running = asyncio.create_task(relay.run(float(seconds)))
    if end == "near":
        await asyncio.start_server(relay.accept, sock=socket.socket(fileno=int(first)))
        asyncio.get_running_loop().add_reader(int(second), running.cancel)
    with contextlib.suppress(OSError, EOFError, asyncio.CancelledError):
        await running


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
