"""Send the agent's messages to the driver. A driver that does not read never blocks a worker."""

import asyncio
import contextlib
import os
import queue
import threading
from typing import Any

from .protocol import MARK, encode

_FLUSH_SECONDS = 0.5


def report_now(descriptor: int, op: str, **fields: Any) -> None:
    with os.fdopen(descriptor, "wb", closefd=False) as stream:
        stream.write(b"\n" + MARK + encode({"op": op, **fields}))


class Reporter:
    """Sends messages from its own thread, so that only that thread waits for a busy driver."""

    def __init__(self, descriptor: int) -> None:
        self._queue: queue.SimpleQueue[tuple[str, dict[str, Any]]] = queue.SimpleQueue()
        threading.Thread(target=self._write, args=(descriptor,), daemon=True).start()

    @property
    def backlogged(self) -> bool:
        return self._queue.qsize() > 256

    def __call__(self, op: str, **fields: Any) -> None:
        self._queue.put((op, fields))

    def _write(self, descriptor: int) -> None:
        with contextlib.suppress(OSError):
            while True:
                op, fields = self._queue.get()
                report_now(descriptor, op, **fields)


class Output:
    """Forwards one worker's output: at most the last `limit` bytes of each half second."""

    def __init__(self, name: str, limit: int, report: Reporter) -> None:
        self._name, self._limit, self._report = name, limit, report
        self._source, self.descriptor = os.pipe()
        self._unsent = bytearray()
        self._dropped = 0
        self._file: int | None = None
        self._timer: asyncio.TimerHandle | None = None
        os.set_blocking(self._source, False)
        asyncio.get_running_loop().add_reader(self._source, self._read)

    def copy_to(self, file: int) -> None:
        """Also write everything to this descriptor, and close it in the end."""
        self._file = file

    def add(self, data: bytes) -> None:
        if self._file is not None:
            with contextlib.suppress(OSError):  # a full disk is no reason to lose the worker
                os.write(self._file, data)
        self._unsent += data
        if (excess := len(self._unsent) - self._limit) > 0:
            del self._unsent[:excess]
            self._dropped += excess
        self._send_soon()

    def note(self, line: str) -> None:
        self._read()
        self.add(f"{line}\n".encode())

    def close(self) -> None:
        self.flush()
        asyncio.get_running_loop().remove_reader(self._source)
        os.close(self._source)
        os.close(self.descriptor)
        if self._file is not None:
            os.close(self._file)
            self._file = None

    def flush(self) -> None:
        self._read()
        self._send()

    def _read(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self.add(os.read(self._source, 1 << 16))

    def _send_soon(self) -> None:
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_FLUSH_SECONDS, self._on_timer)

    def _on_timer(self) -> None:
        self._timer = None
        self._send_soon() if self._report.backlogged else self._send()

    def _send(self) -> None:
        gap = f"[{self._dropped} bytes of output left out]\n" if self._dropped else ""
        if self._unsent:
            self._report(
                "output", name=self._name, text=gap + self._unsent.decode(errors="replace")
            )
        self._unsent.clear()
        self._dropped = 0
