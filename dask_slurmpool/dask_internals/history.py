"""What tasks have taken and how often their work was lost, which the scheduler does not keep."""

import time
from collections import deque
from collections.abc import Collection, Iterator
from typing import Any

from dask.typing import Key
from distributed import Scheduler, SchedulerPlugin
from distributed.collections import LRU
from distributed.scheduler import TaskState, WorkerState

from ..errors import NoRoomError
from ..model.tunables import ENDING_TIMEOUT, TASKS_COMPARED
from ..planning.progress import Losses, no_progress
from .patches import feeds_shuffle

# Shorter tasks end well within any drain's margin.
_LONG_SECONDS = 1
_MOST_FUNCTIONS = 1000


class History(SchedulerPlugin):
    """Follows each task from its first finish until the scheduler forgets it."""

    name = "slurmpool-history"

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._costs: dict[Key, float] = {}
        self._recent: LRU[str, deque[float]] = LRU(_MOST_FUNCTIONS)  # by function
        self._losses: dict[TaskState, Losses] = {}
        self._lost: set[TaskState] = set()  # and not yet finished again
        # The scheduler often loses a worker before the pool knows that its allocation has ended.
        self._undone: dict[str, tuple[float, list[TaskState]]] = {}  # by worker, with when it left
        self._ended: dict[str, tuple[float, bool]] = {}  # by worker: when, and whether at walltime
        self._removals: LRU[str, list[TaskState]] = LRU(_MOST_FUNCTIONS)  # by stimulus
        scheduler.add_plugin(self)

    def cost_of(self, key: Key) -> float:
        """The seconds that a result took, with its share of what its inputs took."""
        return self._costs.get(key, 0)

    def durations(self) -> dict[str, float]:
        """For each function whose tasks can be long, the longest of its last few."""
        return {function: max(seconds) for function, seconds in self._recent.data.items()}

    def left(self, worker: WorkerState, stimulus: str) -> None:
        """The worker is being removed, and the transitions for that have yet to run."""
        undone = self._removals[stimulus] = [t for t in worker.processing if t in worker.executing]
        self._undone[str(worker.name)] = time.monotonic(), undone

    def ended(self, workers: Collection[str], at_walltime: bool) -> None:
        """These workers went, or are about to go, with their allocation."""
        self._ended |= dict.fromkeys(workers, (time.monotonic(), at_walltime))

    def repeating(self, not_parked: str) -> Iterator[tuple[list[TaskState], NoRoomError]]:
        """Count the losses that are known by now, and yield the tasks that have had too many."""
        known, stuck, worst = self._scheduler.tasks, {}, Losses()
        for name in self._undone.keys() & self._ended.keys():
            at_walltime = self._ended.pop(name)[1]
            for task in self._undone.pop(name)[1]:
                # `Blame` counts the running tasks that walltimes cut off.
                if known.get(task.key) is task and (task.key in self._costs or not at_walltime):
                    losses = self._losses[task] = self._losses.get(task, Losses()).plus(at_walltime)
                    if losses.too_many:
                        stuck[task], worst = self._losses.pop(task), losses
        oldest = time.monotonic() - ENDING_TIMEOUT
        for waiting in (self._undone, self._ended):
            while waiting and waiting[first := next(iter(waiting))][0] < oldest:
                del waiting[first]
        if stuck:
            keys, in_shuffle = [task.key for task in stuck], any(map(feeds_shuffle, stuck))
            yield list(stuck), no_progress(keys, worst, in_shuffle, not_parked)

    def transition(
        self, key: Key, start: str, finish: str, *args: Any, stimulus_id: str, **details: Any
    ) -> None:
        # This runs several times for every task.
        if finish == "memory":
            self._finished(self._scheduler.tasks[key], details.get("startstops") or ())
        elif finish == "forgotten":
            self._costs.pop(key, None)
            if self._losses or self._lost:
                self._losses.pop(task := self._scheduler.tasks[key], None)
                self._lost.discard(task)
        elif finish == "waiting" and key in self._costs and stimulus_id in self._removals:
            self._undo(self._scheduler.tasks[key], stimulus_id)

    def restart(self, scheduler: Scheduler) -> None:
        self._recent.clear()

    def _undo(self, task: TaskState, stimulus: str) -> None:
        if task not in self._lost:
            self._lost.add(task)
            self._removals[stimulus].append(task)

    def _finished(self, task: TaskState, spans: Collection[dict[str, Any]]) -> None:
        seconds = sum(span["stop"] - span["start"] for span in spans if span["action"] == "compute")
        function, costs = task.prefix.name, self._costs
        if function in self._recent:
            self._recent[function].append(seconds)
        elif seconds >= _LONG_SECONDS:
            self._recent[function] = deque([seconds], TASKS_COMPARED)
        self._lost.discard(task)
        if self._losses and task.key not in costs:
            cleared = [task]
            while cleared:
                self._losses.pop(one := cleared.pop(), None)
                cleared += [dep for dep in one.dependencies if self._losses.pop(dep, None)]
        inputs = (costs.get(dep.key, 0) / len(dep.dependents) for dep in task.dependencies)
        costs[task.key] = max(0, seconds) + sum(inputs)
