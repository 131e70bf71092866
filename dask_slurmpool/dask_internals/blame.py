"""Blame a task for a worker's death only if it was running, and the agent lived to say so.

Dask marks every task that a lost worker had been given. Here its limit is lifted, and marks are
taken back when the verdict clears them. A task over the limit is parked until its verdicts are in,
or it could kill more workers meanwhile.
"""

import asyncio
import pickle
import sys
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from dask.typing import Key
from distributed import KilledWorker, Scheduler
from distributed.scheduler import TaskState, WorkerState

from ..errors import NoRoomError
from ..model.tunables import CUT_OFFS

_NOWHERE = "parked://slurmpool"
_CRASH_REPORT_SECONDS = 10


def fail(scheduler: Scheduler, keys: Iterable[Key], error: BaseException) -> None:
    """Make waiting tasks, and all that depends on them, raise `error`."""
    pickled, stimulus = pickle.dumps(error), "slurmpool-fail"
    for key in keys:
        if (task := scheduler.tasks.get(key)) and task.state in ("no-worker", "queued"):
            after = scheduler.transition(
                key, "erred", stimulus, exception=pickled, exception_text=repr(error), cause=key
            )
            scheduler.transitions(after, stimulus)


@dataclass
class _Case:
    worker: WorkerState
    tasks: list[TaskState]
    timer: asyncio.TimerHandle


class Blame:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._allowed, scheduler.allowed_failures = scheduler.allowed_failures, sys.maxsize
        self._cases: dict[str, _Case] = {}
        self._early: dict[str, frozenset[str] | None] = {}
        self._undecided: Counter[Key] = Counter()
        self._parked: dict[Key, tuple[set[str] | None, bool]] = {}
        self._condemned: dict[Key, BaseException] = {}
        self._cut_off: Counter[Key] = Counter()

    def open(self, worker: WorkerState, keys: Collection[Key], has_crash_reports: bool) -> None:
        """The worker is lost, and Dask is about to run its tasks elsewhere."""
        tasks = [self._scheduler.tasks[key] for key in keys]
        for task in tasks:
            self._undecided[task.key] += 1
            if task.suspicious > self._allowed:
                self._park(task)
        # With no agent to watch it, as under `worker_command`, Dask's own rule holds.
        silence: frozenset[str] | None = frozenset() if has_crash_reports else None
        timer = asyncio.get_running_loop().call_later(
            0 if worker.address in self._early else _CRASH_REPORT_SECONDS,
            self.decide,
            worker.address,
            self._early.pop(worker.address, silence),
        )
        self._cases[worker.address] = _Case(worker, tasks, timer)

    def decide(self, address: str, guilty: frozenset[str] | None) -> None:
        """Take back the marks of tasks that are not `guilty`. With None, all marks stand."""
        if (case := self._cases.pop(address, None)) is None:
            if address in self._scheduler.workers:
                self._early[address] = guilty
            return
        case.timer.cancel()
        for task in case.tasks:
            if guilty is not None and str(task.key) not in guilty:
                task.suspicious -= 1
                task.prefix.suspicious -= 1
            self._undecided[task.key] -= 1
            if task.suspicious - (undecided := self._undecided[task.key]) > self._allowed:
                self._condemn(task, KilledWorker(task.key, case.worker.clean(), self._allowed))
            elif task.suspicious <= self._allowed:
                self._unpark(task)
            if not undecided:
                del self._undecided[task.key]
        self.carry_out()

    def clear(self, names: Collection[str]) -> None:
        """These workers went with their agent or their allocation."""
        for address in [a for a, case in self._cases.items() if case.worker.name in names]:
            self.decide(address, frozenset())

    def cut_off(self, worker: WorkerState) -> None:
        """The walltime ends the worker. A task longer than any walltime would loop for ever."""
        for task in worker.executing:
            self._cut_off[task.key] += 1
            if self._cut_off[task.key] >= CUT_OFFS:
                del self._cut_off[task.key]
                message = (
                    f"The walltime ended under {task.key!r} {CUT_OFFS} times. Raise `walltime`."
                )
                self._condemn(task, NoRoomError(message))

    def carry_out(self) -> None:
        """Fail condemned tasks. One can fail only once its inputs exist again."""
        for key in list(self._condemned):
            task = self._scheduler.tasks.get(key)
            if task is None or task.state not in ("waiting", "processing"):
                fail(self._scheduler, [key], self._condemned.pop(key))
                if task:
                    task.suspicious = 0  # for `Future.retry`
                    self._unpark(task)
                self._parked.pop(key, None)

    def _condemn(self, task: TaskState, error: BaseException) -> None:
        self._park(task)
        self._condemned[task.key] = error

    def _park(self, task: TaskState) -> None:
        if task.key not in self._parked:
            self._parked[task.key] = task.worker_restrictions, task.loose_restrictions
            task.worker_restrictions, task.loose_restrictions = {_NOWHERE}, False

    def _unpark(self, task: TaskState) -> None:
        if task.key in self._condemned or (before := self._parked.pop(task.key, None)) is None:
            return
        task.loose_restrictions = before[1]
        if task.worker_restrictions == {_NOWHERE}:  # or a shuffle's restart has reset them
            task.worker_restrictions = before[0]
        if task.state == "no-worker":
            self._scheduler.transitions({task.key: "released"}, "slurmpool-unpark")
