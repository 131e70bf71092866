"""Hold back the tasks that may be killing agents, and run the trials of `planning/blame.py`."""

import asyncio
import itertools
import math
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

from dask.typing import Key
from distributed import Scheduler
from distributed.collections import LRU
from distributed.scheduler import TaskState, WorkerState

from ..errors import SlurmPoolError
from ..model.tunables import CRASH_CONFIRMED
from ..planning.blame import Suspect, after_death, next_trial, trial_length
from .departures import REMEMBERED
from .holds import Holds

# Until it is known whether an agent crashed or its job ended, its tasks start nowhere else again.
_CAUSE_SECONDS = 2 * CRASH_CONFIRMED
_ACTIVE = ("waiting", "no-worker", "queued", "processing")


class _LastMoment(NamedTuple):
    """A worker as it left the scheduler."""

    keys: list[Key]  # of the tasks that it had been given, in the order that it runs them
    threads: int
    lived: float
    at: float


class Quarantine:
    """Remembers what lost workers were doing, and fails the task that keeps killing them."""

    def __init__(self, scheduler: Scheduler, holds: Holds, allowed: int) -> None:
        self._scheduler, self._holds, self._allowed = scheduler, holds, allowed
        self._last: LRU[str, _LastMoment] = LRU(REMEMBERED)
        self._suspects: dict[TaskState, Suspect] = {}
        self._trial: list[TaskState] = []
        self._trials = itertools.count(1)
        self._passed = 0
        self._trial_ends = self._trial_length = 0.0
        self._died_at = -math.inf

    def left(self, worker: WorkerState, keys: Collection[Key], lived: float) -> None:
        def order(key: Key) -> tuple[bool, tuple[float, ...]]:
            task = self._scheduler.tasks[key]
            return task not in worker.executing, task.priority or ()

        if keys:
            moment = _LastMoment(sorted(keys, key=order), worker.nthreads, lived, time.monotonic())
            self._last[str(worker.name)] = moment

    def await_cause(self, names: Collection[str]) -> None:
        """These workers' agent has ended. A task that killed it would go from node to node."""

        def release() -> None:
            for task in tasks:
                self._holds.release(task, release)

        tasks = list(self._places(names))
        for task in tasks:
            self._holds.hold(task, release)
        asyncio.get_running_loop().call_later(_CAUSE_SECONDS, release)

    def blame(self, names: Collection[str], what: str) -> None:
        """`what` happened while these workers ran, and no report says which task caused it."""
        if not (places := self._places(names)):
            return
        moments = [self._last.pop(name) for name in names if name in self._last]
        died_at = max(moment.at for moment in moments)
        took = min(died_at - self._died_at, max(moment.lived for moment in moments))
        self._died_at, self._trial_length = died_at, trial_length(max(0, took))
        self._trial, self._passed = [], 0
        updated, guilty = after_death(self._suspects, places, self._allowed)
        if guilty:  # which explains it, so the others go free
            everyone = (self._suspects | updated).items()
            updated = {task: suspect.cleared() for task, suspect in everyone}
        for task in guilty:
            error = SlurmPoolError(
                f"{what} while task {task.key!r} ran, and that has happened "
                f"{updated[task].all_deaths} times. The task may be killing processes that are "
                "not its own, or using more memory than the whole job has."
            )
            self._holds.fail_soon(task, error)
            updated[task] = Suspect()  # for `Future.retry`
        self._update(updated)

    def advance(self, can_run: Callable[[TaskState], bool]) -> None:
        """Start the next trial once the last one has passed."""
        if not self._suspects:
            return
        tasks = self._scheduler.tasks
        done = {t: s for t, s in self._suspects.items() if s.deaths and t.state not in _ACTIVE}
        self._update({task: suspect.cleared() for task, suspect in done.items()})
        self._update({t: Suspect() for t in self._suspects if tasks.get(t.key) is not t})
        now = time.monotonic()
        if now < self._trial_ends and any(task.state in _ACTIVE for task in self._trial):
            return
        self._passed += len(self._trial)
        held = {t: s for t, s in self._suspects.items() if s.held and t.state == "no-worker"}
        self._trial = next_trial({t: s for t, s in held.items() if can_run(t)}, self._passed)
        self._trial_ends, number = now + self._trial_length, next(self._trials)
        self._update({task: replace(held[task], trial=number) for task in self._trial})

    def _update(self, suspects: Mapping[TaskState, Suspect]) -> None:
        for task, suspect in suspects.items():
            self._suspects[task] = suspect
            (self._holds.hold if suspect.held else self._holds.release)(task, "quarantine")
            if not suspect.all_deaths:
                del self._suspects[task]

    def _places(self, names: Collection[str]) -> dict[TaskState, int]:
        places: dict[TaskState, int] = {}
        for moment in (self._last[name] for name in names if name in self._last):
            for index, key in enumerate(moment.keys):
                if task := self._scheduler.tasks.get(key):
                    places.setdefault(task, index // moment.threads)
        return places
