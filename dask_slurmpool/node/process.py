"""A forked worker as its Nanny sees it.

Dask's own `WorkerProcess` starts an interpreter, with three threads and two queues to watch it.
`ForkedProcess` implements the same interface with a fork and one socket.
"""

import asyncio
import contextlib
import json
import os
import shutil
import signal
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection

from distributed.core import Status

from .forking import Forker
from .hardware import oom_kills
from .pressure import Stuck
from .worker import SpawnArgs

_READ_ATTEMPTS = 5


@dataclass(frozen=True)
class Exit:
    """How a worker's process ended, and what it was running at the time."""

    code: int
    stop_requested: bool
    uptime: float
    address: str | None
    running: list[str]
    over_memory: bool
    unresponsive: bool = False  # it did not answer the request to stop, and was killed

    @property
    def suspects(self) -> list[str] | None:
        """The tasks that may have caused it. None means any that the worker had been given."""
        if self.stop_requested:
            # A task that holds the GIL would otherwise get one worker after another restarted.
            return self.running if self.unresponsive else []
        from_outside = -self.code in (signal.SIGKILL, signal.SIGTERM) and not self.over_memory
        # Fetching a task's inputs can kill a worker too, before the task has begun.
        return self.running if self.running or from_outside else None

    def __str__(self) -> str:
        if self.over_memory:
            return "was killed for exceeding its memory"
        if self.code < 0:
            return f"was killed by signal {-self.code} ({signal.strsignal(-self.code)})"
        return f"exited with status {self.code}"


class ProcessHandle:
    """One run of a worker's process."""

    def __init__(self) -> None:
        self.pid: int | None = None
        self.stop_requested = self.stop_acknowledged = self.over_memory = self.halted = False
        self.stuck: Stuck | None = None
        self.on_exit: Callable[[], None] = lambda: None
        self.oom_kills = oom_kills()
        self.started_at = time.monotonic()
        self.started: asyncio.Future[Status] = asyncio.get_running_loop().create_future()
        self.ended = asyncio.Event()

    def kill(self) -> None:
        self.send(signal.SIGKILL)

    def send(self, number: int) -> None:
        if self.pid and not self.ended.is_set():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)


class ForkedProcess:
    """Replaces Dask's `WorkerProcess`: starts, watches and stops one worker's process."""

    def __init__(
        self,
        forker: Forker,
        output: int,
        spawn_args: Callable[[], SpawnArgs],
        on_exit: Callable[[Exit], None],
        on_imports: Callable[[list[str]], None],
    ) -> None:
        self._forker, self._output = forker, output
        self._spawn_args, self._on_exit, self._on_imports = spawn_args, on_exit, on_imports
        self.process: ProcessHandle | None = None
        self.worker_address: str | None = None
        self.worker_dir: str | None = None

    @property
    def pid(self) -> int | None:
        return self.process.pid if self.process else None

    def is_alive(self) -> bool:
        return self.process is not None

    def running_tasks(self) -> list[str]:
        """Read from a file, since the worker cannot answer while a task holds the GIL."""
        file = self._running.fileno()
        for _ in range(_READ_ATTEMPTS):
            line = os.pread(file, os.fstat(file).st_size, 0).partition(b"\n")[0]
            with contextlib.suppress(ValueError):  # the worker was writing it just then
                return list(json.loads(line or b"[]"))
        return []

    def is_busy(self) -> bool:
        return os.pread(self._running.fileno(), 2, 0) not in (b"", b"[]")

    def tell(self, what: str, value: object = None) -> None:
        with contextlib.suppress(OSError):
            self._channel.send((what, value))

    async def start(self) -> Status:
        return await asyncio.shield(self.spawn().started)

    def spawn(self) -> ProcessHandle:
        """Start the process unless it runs, without waiting for the worker in it."""
        if self.process is None:
            self._running = tempfile.TemporaryFile()  # noqa: SIM115
            self._channel = self._forker.fork(self._output, self._running.fileno())
            self.process = ProcessHandle()
            asyncio.get_running_loop().add_reader(self._channel, self._on_message, self.process)
            self._channel.send(self._spawn_args())
        return self.process

    async def kill(self, timeout: float = 5, executor_wait: bool = True, reason: str = "") -> None:
        if (handle := self.process) is None:
            return
        if not handle.stop_requested and handle.started.done() and self.worker_address:
            handle.stop_requested = True
            arguments = {"timeout": timeout * 0.8, "executor_wait": executor_wait, "reason": reason}
            # A halted task never returns, so the worker would wait for it.
            handle.kill() if handle.over_memory else self.tell("stop", arguments)
        elif not handle.stop_requested:
            handle.stop_requested = True
            handle.send(signal.SIGTERM)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(handle.ended.wait(), timeout * 0.8)
        handle.kill()
        await handle.ended.wait()

    def _on_message(self, handle: ProcessHandle) -> None:
        try:
            what, value = self._channel.recv()
        except (EOFError, OSError):
            what, value = "exit", -signal.SIGKILL
        if what == "pid":
            handle.pid = value
            if handle.stop_requested:
                handle.kill()
        elif what == "started":
            self.worker_address, self.worker_dir = value
            handle.started.set_result(Status.running)
        elif what == "stopping":
            handle.stop_acknowledged = True
        elif what == "stuck":
            handle.stuck = value
        elif what == "imported":
            self._on_imports(value)
        elif what == "halted":
            handle.halted = True
        else:
            self._handle_exit(handle, value, self._channel)

    def _handle_exit(self, handle: ProcessHandle, code: int, channel: Connection) -> None:
        loop = asyncio.get_running_loop()
        loop.remove_reader(channel)
        with channel, self._running:
            running = self.running_tasks()
        if self.worker_dir:
            loop.run_in_executor(None, shutil.rmtree, self.worker_dir, True)
        address = self.worker_address if handle.started.done() else None
        self.process = self.worker_dir = None
        if not handle.started.done():
            handle.started.set_result(Status.failed)
        handle.ended.set()
        uptime = time.monotonic() - handle.started_at
        unresponsive = (
            handle.stop_requested and not handle.stop_acknowledged and code == -signal.SIGKILL
        )
        if code == -signal.SIGKILL and not handle.stop_requested:
            handle.over_memory |= oom_kills() > handle.oom_kills
        handle.on_exit()
        self._on_exit(
            Exit(
                code,
                handle.stop_requested,
                uptime,
                address,
                running,
                handle.over_memory,
                unresponsive,
            )
        )
