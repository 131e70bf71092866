"""The code that runs inside a forked worker."""

import asyncio
import importlib
import json
import os
import resource
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import distributed.protocol.core
from dask.task_spec import Task
from distributed import Worker, WorkerPlugin
from distributed.compatibility import asyncio_run
from distributed.config import get_loop_factory
from distributed.protocol import pickle
from distributed.security import Security
from distributed.worker_state_machine import UnpauseEvent
from tornado.ioloop import PeriodicCallback

from .pressure import MemoryPressure
from .protocol import UNREADABLE

_RUNNING_STATES = frozenset({"executing", "long-running", "cancelled", "resumed"})
_USUAL_STACK = 8 * 2**20


@dataclass
class SpawnArgs:
    """What the Nanny sends to a newly forked process."""

    env: dict[str, str]
    cpus: list[int]
    path: list[str]
    imports: list[str]
    make: partial[Worker] | list[str]  # a list is a command to run instead
    stdout: str | None = None  # a file of its own, apart from the log


class RunningTasks(WorkerPlugin):
    """Keeps the running tasks' keys in a file, which the agent can read even after a crash."""

    name = "slurmpool-running-tasks"

    def __init__(self, file: int) -> None:
        self._file = file
        self._keys: dict[Any, str] = {}
        self._profiler: PeriodicCallback | None = None

    def setup(self, worker: Worker) -> None:
        """Dask's profiler wakes a hundred times a second. Stop it while no task runs."""
        if profiler := worker.periodic_callbacks.get("profile"):
            self._profiler = profiler
            profiler.callback = lambda: worker.trigger_profile() if self._keys else profiler.stop()

    def transition(self, key: Any, start: str, finish: str, **kwargs: Any) -> None:
        if finish == "executing":
            self._keys[key] = json.dumps(str(key))
            if self._profiler and not self._profiler.is_running():
                self._profiler.start()
        elif finish in _RUNNING_STATES or self._keys.pop(key, None) is None:
            return
        os.pwrite(self._file, f"[{','.join(self._keys.values())}]\n".encode(), 0)


class NewImports(WorkerPlugin):
    """Tells what tasks have imported, so that later agents can import it for their workers."""

    name = "slurmpool-new-imports"

    def __init__(self, send: Callable[[tuple[str, Any]], None]) -> None:
        self._send, self._known = send, len(sys.modules)

    def transition(self, key: Any, start: str, finish: str, **kwargs: Any) -> None:
        if start in _RUNNING_STATES and len(sys.modules) > self._known:
            names = list(sys.modules)  # in the order of their import
            self._send(("imported", [name for name in names[self._known :] if name.count(".") < 2]))
            self._known = len(names)


class ReleaseOnSecede(WorkerPlugin):
    """Makes a task that secedes release its kind's resource along with its thread.

    Otherwise tasks that wait for tasks of their own kind would fill the worker, and wait for ever.
    """

    name = "slurmpool-release-on-secede"

    def setup(self, worker: Worker) -> None:
        self._worker, self._kind = worker, str(worker.name).rpartition("-")[0]

    def transition(self, key: Any, start: str, finish: str, **kwargs: Any) -> None:
        if finish == "long-running":
            state = self._worker.state
            if amount := state.tasks[key].resource_restrictions.pop(self._kind, 0):
                state.available_resources[self._kind] += amount
                self._worker.loop.add_callback(self._start_others)

    def _start_others(self) -> None:
        if self._worker.state.running:
            self._worker.handle_stimulus(UnpauseEvent(stimulus_id=self.name))


class UnreadableInputs(WorkerPlugin):
    """Tells the scheduler of an input that cannot be unpickled here. Dask would wait for ever."""

    name = "slurmpool-unreadable-inputs"

    def setup(self, worker: Worker) -> None:
        self._worker = worker

    def transition(self, key: Any, start: str, finish: str, **kwargs: Any) -> None:
        if (start, finish) == ("flight", "error"):
            task = self._worker.state.tasks[key]
            self._worker.log_event(UNREADABLE, {"key": key, "why": task.exception_text})
            for peer in task.who_has:  # which still waits for an answer, and would fail the next
                self._worker.rpc.remove(peer)


class _TolerantPickle:
    """Turns a task that cannot be unpickled here into one that raises that error.

    Dask would close the worker instead, and then the next. A module that the image lacks is the
    usual cause.
    """

    dumps = staticmethod(pickle.dumps)

    @staticmethod
    def loads(*args: Any, **kwargs: Any) -> Any:
        try:
            return pickle.loads(*args, **kwargs)
        except Exception as error:
            return Task(None, _raise, error)


def _raise(error: Exception) -> None:
    raise error


def main(security: Security, channel: Connection, output: int, running: int) -> None:
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.close(output)
    for private in (channel.fileno(), running):
        os.set_inheritable(private, False)
    spawn_args: SpawnArgs = channel.recv()
    if spawn_args.stdout:
        with Path(spawn_args.stdout).open("ab") as file:
            os.dup2(file.fileno(), 1)
    os.environ.update(spawn_args.env)
    if spawn_args.cpus:
        os.sched_setaffinity(0, spawn_args.cpus)
    if isinstance(spawn_args.make, list):
        channel.send(("started", (None, None)))
        os.execv(sys.executable, [sys.executable, *spawn_args.make])
    if resource.getrlimit(resource.RLIMIT_STACK)[0] == resource.RLIM_INFINITY:
        threading.stack_size(_USUAL_STACK)  # with no limit, glibc gives tasks' threads only 2 MiB
    sys.path[:] = spawn_args.path
    distributed.protocol.core.pickle = _TolerantPickle  # type: ignore[assignment]
    for name in spawn_args.imports:
        importlib.import_module(name)
    asyncio_run(
        _run(partial(spawn_args.make, security=security), channel, running),
        loop_factory=get_loop_factory(),
    )


async def _run(make: partial[Worker], channel: Connection, running: int) -> None:
    loop = asyncio.get_running_loop()
    pressure = MemoryPressure(channel.send)
    worker = make(
        plugins=(
            RunningTasks(running),
            ReleaseOnSecede(),
            UnreadableInputs(),
            NewImports(channel.send),
            pressure,
        ),
    )

    def hear() -> None:
        match channel.recv():
            case "halt", _:
                pressure.halt()
            case "pause by", limit:
                pressure.pause_by(limit)
            case "stop", arguments:
                loop.remove_reader(channel)
                worker.loop.add_callback(worker.close, nanny=False, **arguments)
                channel.send(("stopping", None))

    async with worker:
        loop.add_reader(channel, hear)
        channel.send(("started", (worker.address, worker.local_directory)))
        await worker.finished()
