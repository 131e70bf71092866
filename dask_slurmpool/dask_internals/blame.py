"""Blame a task for a worker's death only if it was running, and the agent's crash report says so.

Dask marks every task that a lost worker had been given. Here its limit is lifted, and marks are
taken back when the report clears them. Tasks are held until the report is in, or one could kill
more workers meanwhile. One that ran its worker out of memory gets a larger one, and no mark.
"""

import asyncio
import sys
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from dask.typing import Key
from distributed import KilledWorker, Scheduler
from distributed.scheduler import TaskState, WorkerState

from ..errors import NoRoomError
from ..model.events import WorkerCrashed
from ..model.tunables import CUT_OFFS
from .holds import Holds
from .reruns import Reruns, out_of_memory, suspects

_REPORT_SECONDS = 10


@dataclass
class _Death:
    """A worker that has died, and whose crash report has not come yet."""

    worker: WorkerState
    tasks: list[TaskState]
    timer: asyncio.TimerHandle


class Blame:
    """Counts, for each task, the workers that it killed and the walltimes that cut it off."""

    def __init__(self, scheduler: Scheduler, holds: Holds, reruns: Reruns) -> None:
        self._scheduler, self._holds, self._reruns = scheduler, holds, reruns
        self.allowed, scheduler.allowed_failures = scheduler.allowed_failures, sys.maxsize
        self._deaths: dict[str, _Death] = {}
        self._early: dict[str, WorkerCrashed] = {}  # reports that came before the death
        self._undecided: Counter[Key] = Counter()
        self._cut_off: Counter[Key] = Counter()

    def died(self, worker: WorkerState, keys: Collection[Key], expect_report: bool) -> None:
        """The worker is lost, and Dask is about to run its tasks elsewhere."""
        tasks = [self._scheduler.tasks[key] for key in keys]
        for task in tasks:
            self._undecided[task.key] += 1
            if expect_report or task.suspicious > self.allowed:
                self._holds.hold(task, "report")
        # With no agent to watch it, as under `worker_command`, Dask's own rule holds.
        without_report = WorkerCrashed(worker.address, frozenset() if expect_report else None)
        timer = asyncio.get_running_loop().call_later(
            0 if worker.address in self._early else _REPORT_SECONDS,
            self.report,
            self._early.pop(worker.address, without_report),
        )
        self._deaths[worker.address] = _Death(worker, tasks, timer)

    def report(self, crash: WorkerCrashed) -> None:
        """Take back the marks of tasks that are not its suspects. With none, all marks stand."""
        if (death := self._deaths.pop(crash.address, None)) is None:
            if crash.address in self._scheduler.workers:
                self._early[crash.address] = crash
            return
        death.timer.cancel()
        moved: Collection[TaskState] = ()
        if crash.out_of_memory:
            known = (task for task in death.tasks if self._scheduler.tasks.get(task.key) is task)
            moved = self._reruns.rerun(suspects(known, crash.suspects, death.worker), death.worker)
        for task in death.tasks:
            if moved or (crash.suspects is not None and str(task.key) not in crash.suspects):
                task.suspicious -= 1
                task.prefix.suspicious -= 1
            self._undecided[task.key] -= 1
            if task.suspicious - (undecided := self._undecided[task.key]) > self.allowed:
                self._holds.fail_soon(task, self._error(task, death.worker, crash))
            if task.suspicious <= self.allowed or not undecided:
                self._holds.release(task, "report")
            if not undecided:
                del self._undecided[task.key]
        self._holds.fail_due()

    def clear(self, names: Collection[str]) -> None:
        """These workers went with their agent or their allocation."""
        for address in [a for a, death in self._deaths.items() if death.worker.name in names]:
            self.report(WorkerCrashed(address, frozenset()))

    def cut_off(self, worker: WorkerState, reported: Collection[str]) -> None:
        """The walltime ends the worker. A task longer than any walltime would loop for ever."""
        for task in worker.processing:
            if task in worker.executing or str(task.key) in reported:
                self._cut_off[task.key] += 1
                if self._cut_off[task.key] >= CUT_OFFS:
                    del self._cut_off[task.key]
                    text = f"The walltime ended under {task.key!r} {CUT_OFFS} times."
                    self._holds.fail_soon(task, NoRoomError(f"{text} Raise `walltime`."))

    def _error(self, task: TaskState, worker: WorkerState, crash: WorkerCrashed) -> KilledWorker:
        if crash.out_of_memory and (plan := self._reruns.plan(str(worker.name))):
            return out_of_memory(task, worker, [plan.had] * (self.allowed + 1), plan)
        return KilledWorker(task.key, worker.clean(), self.allowed)
