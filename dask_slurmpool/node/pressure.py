"""What a worker does about memory from within: it tells when it is stuck, and halts its tasks."""

import ctypes
import os
import re
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from distributed import Worker, WorkerPlugin
from distributed.core import Status

from .hardware import oom_kills
from .protocol import OOM_KILLED

# A worker that has been stuck before is leaking, so it need not prove it for as long again.
_STUCK_SECONDS, _STUCK_AGAIN_SECONDS = 2, 0.3
# How `subprocess`, shells, `concurrent.futures`, loky and srun tell of a process that was killed.
_KILLED = re.compile(r"SIGKILL|(?<![\w.])(-9|137|253)\b|terminated abruptly|Killed")


class Stuck(NamedTuple):
    """A worker is paused, runs nothing, and has nothing more to spill."""

    limit: int  # under which it would go on
    tasks: list[str]  # the last that it ran, if any


class _Halt(BaseException):
    """Stops the thread that it is raised in for good, before any handler can see it."""

    def __init__(self) -> None:
        threading.Event().wait()


class MemoryPressure(WorkerPlugin):
    """Tells the agent of a worker that stays paused, and the scheduler of the kernel's kills."""

    name = "slurmpool-memory-pressure"

    def __init__(self, tell_agent: Callable[[tuple[str, Any]], None]) -> None:
        self._tell_agent = tell_agent
        self._last_task: list[str] = []
        self._unchanged: tuple[object, float] = None, 0
        self._halted = False
        self._oom_kills = oom_kills()

    def setup(self, worker: Worker) -> None:
        self._worker = worker
        self._pause = worker.memory_manager.memory_pause_fraction
        if monitor := worker.periodic_callbacks.get("memory_monitor"):
            dasks = monitor.callback

            def check() -> Any:
                self._check()
                return dasks()

            monitor.callback = check

    def transition(self, key: Any, start: str, finish: str, **kwargs: Any) -> None:
        if finish == "executing":
            self._last_task = [str(key)]
        elif finish == "error" and start in ("executing", "long-running"):
            error = self._worker.state.tasks[key].exception_text
            if _KILLED.search(error):
                before, self._oom_kills = self._oom_kills, oom_kills()
                if self._oom_kills > before:  # this reaches the scheduler ahead of the error
                    self._worker.log_event(OOM_KILLED, {"key": str(key)})

    def pause_by(self, limit: int) -> None:
        """Dask goes on spilling by the worker's own limit."""
        manager = self._worker.memory_manager
        assert manager.memory_limit
        manager.memory_pause_fraction = self._pause * limit / manager.memory_limit

    def halt(self) -> None:
        """Keep the tasks from using more memory, and from finishing, while results are fetched."""
        self._halted, self._worker.status = True, Status.closing_gracefully
        for thread in list(self._worker.active_threads):
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(thread), ctypes.py_object(_Halt)
            )
        self._tell_agent(("halted", None))

    def _check(self) -> None:
        worker, now = self._worker, time.monotonic()
        if self._halted and worker.status in (Status.running, Status.paused):
            os._exit(1)  # its results would not move, and its threads are lost
        if worker.status != Status.paused or worker.state.executing:
            self._unchanged = None, now
            return
        in_memory = len(getattr(worker.data, "fast", worker.data))
        raised = worker.memory_manager.memory_pause_fraction > self._pause
        if self._unchanged[0] != in_memory:
            self._unchanged = in_memory, now
        elif now - self._unchanged[1] >= (_STUCK_AGAIN_SECONDS if raised else _STUCK_SECONDS):
            self._unchanged = None, now
            limit = int(1.1 * worker.monitor.get_process_memory() / self._pause)
            self._tell_agent(("stuck", Stuck(limit, self._last_task)))
