"""Hold back the tasks that may be killing agents, and run the trials of `planning/blame.py`."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

from dask.typing import Key
from distributed import Scheduler
from distributed.collections import LRU
from distributed.scheduler import TaskState, WorkerState

from ..errors import SlurmPoolError
from ..model.tunables import CRASH_CONFIRMED
from ..planning.blame import Suspect, after_death, calm_length, next_trial, trial_length
from .departures import REMEMBERED
from .holds import Holds

# Until it is known whether an agent crashed or its job ended, its tasks start nowhere else again.
_CAUSE_SECONDS = 2 * CRASH_CONFIRMED
# No trial passes until a loss has had the time to be blamed on it.
_BLAME_SECONDS = 4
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
        # Those since the last death, and when each began. An empty one ends the one before it.
        self._trials: deque[tuple[float, list[TaskState]]] = deque(maxlen=100)
        self._calm_since: float | None = None
        self._passed = 0
        self._trial_length = self._paused_until = 0.0
        self._died_at = -math.inf

    def left(self, worker: WorkerState, keys: Collection[Key], lived: float) -> None:
        def order(key: Key) -> tuple[bool, tuple[float, ...]]:
            task = self._scheduler.tasks[key]
            return task not in worker.executing, task.priority or ()

        if keys:
            moment = _LastMoment(sorted(keys, key=order), worker.nthreads, lived, time.monotonic())
            self._last[str(worker.name)] = moment
            self._paused_until = moment.at + _BLAME_SECONDS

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
        died_at = min(moment.at for moment in moments)
        trial = next((tasks for began, tasks in reversed(self._trials) if began < died_at), [])
        updated, guilty = after_death(self._suspects, places, trial, self._allowed)
        if any(updated[task].deaths == 2 for task in places):
            # They have started afresh since their first death, so this is as long as one takes.
            took = min(died_at - self._died_at, max(moment.lived for moment in moments))
            held = any(suspect.held for suspect in self._suspects.values())
            self._trial_length = max(trial_length(max(0, took)), self._trial_length * held)
        self._died_at, self._calm_since, self._passed, self._paused_until = died_at, None, 0, 0
        self._trials.clear()
        for task in guilty:
            error = SlurmPoolError(
                f"{what} while task {task.key!r} ran, and not for the first time. The task may "
                "be killing processes that are not its own, or using more memory than the whole "
                "job has."
            )
            self._holds.fail_soon(task, error)
            updated[task] = Suspect()  # for `Future.retry`
        self._update(updated)

    def advance(self, can_run: Callable[[TaskState], bool], others_run: bool) -> None:
        """Start the next trial once the last one has passed."""
        if not self._suspects:
            return
        known, now = self._scheduler.tasks, time.monotonic()
        self._suspects = {
            t: s for t, s in self._suspects.items() if s.held or known.get(t.key) is t
        }
        done = {t: s for t, s in self._suspects.items() if s.deaths and t.state not in _ACTIVE}
        self._update({task: suspect.finished() for task, suspect in done.items()})
        held = {t: s for t, s in self._suspects.items() if s.held and t.state == "no-worker"}
        held = {task: suspect for task, suspect in held.items() if can_run(task)}
        if now < self._paused_until:
            return
        if self._trials:
            began, tasks = self._trials[-1]
            if now < began + self._trial_length and any(task.state in _ACTIVE for task in tasks):
                return
            self._passed += len(tasks)
            self._update(
                {task: self._suspects[task].passed() for task in tasks if task in self._suspects}
            )
        elif held:
            self._calm_since = self._calm_since or now
            if others_run and now - self._calm_since < calm_length(self._trial_length):
                return
        if (trial := next_trial(held, self._passed)) or (self._trials and self._trials[-1][1]):
            self._trials.append((now, trial))
            self._update({task: replace(held[task], let_go=True) for task in trial})

    def _update(self, suspects: Mapping[TaskState, Suspect]) -> None:
        for task, suspect in suspects.items():
            self._suspects[task] = suspect
            (self._holds.hold if suspect.held else self._holds.release)(task, "quarantine")

    def _places(self, names: Collection[str]) -> dict[TaskState, int]:
        places: dict[TaskState, int] = {}
        for moment in (self._last[name] for name in names if name in self._last):
            for index, key in enumerate(moment.keys):
                if task := self._scheduler.tasks.get(key):
                    places.setdefault(task, index // moment.threads)
        return places
