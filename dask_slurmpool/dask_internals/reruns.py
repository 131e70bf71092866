"""Run a task again on a larger worker when its own has run out of memory."""

import heapq
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from dask.typing import Key
from dask.utils import format_bytes
from distributed import Scheduler, SchedulerPlugin
from distributed.collections import LRU
from distributed.scheduler import TaskState, WorkerState

from ..errors import OutOfMemoryError
from ..model.events import Post, TasksRerun
from ..model.kinds import Kind
from ..model.routes import ALONE, Needs, Rerun
from ..node.protocol import OOM_KILLED
from ..planning.memory import starting_size
from ..tasks import Yielder
from .demand import needs_of
from .departures import REMEMBERED
from .holds import Holds
from .rerouting import Rerouting


@dataclass
class _Function:
    """The calls of one function that have run out of memory, or have started larger."""

    needs: Needs  # that its calls come with
    kind: Kind
    sizes: dict[Key, int] = field(default_factory=dict)
    undecided: int = 0  # calls that may have been running when the last one ran out
    finished_larger: int = 0


class Reruns(SchedulerPlugin):
    """Remembers the sizes that each task has tried, and how each function's calls have fared."""

    name = "slurmpool-reruns"

    def __init__(
        self, scheduler: Scheduler, holds: Holds, rerouting: Rerouting, post: Post
    ) -> None:
        # Says what becomes of a worker's tasks. The reconciler sets it.
        self.plan: Callable[[str], Rerun | None] = lambda worker: None
        self._scheduler, self._holds, self._rerouting = scheduler, holds, rerouting
        self._post = post
        self._tried: LRU[Key, tuple[int, ...]] = LRU(REMEMBERED)
        self._functions: dict[str, _Function] = {}
        self._finished: Counter[str] = Counter()
        self._dasks_add = scheduler._add_to_processing
        scheduler._add_to_processing = self._add_to_processing  # type: ignore[method-assign, assignment]
        scheduler.add_plugin(self)

    def take_from(self, name: str, keys: Collection[str], stuck: bool) -> bool:
        """Move the tasks that a living worker ran out of memory for. False if none could move."""
        scheduler = self._scheduler
        if (worker := scheduler.workers.get(scheduler.aliases.get(name, ""))) is None:
            return False
        if stuck:  # its last task has finished, and runs again only if the result is lost
            tasks = [task for task in worker.has_what if str(task.key) in keys]
            tasks += [task for task in worker.long_running if str(task.key) in keys]
        else:
            tasks = suspects(worker.processing, keys or None, worker)
        return bool(self.rerun(tasks, worker))

    def rerun(self, tasks: Iterable[TaskState], worker: WorkerState) -> list[TaskState]:
        """Returns those that have been moved, or have failed. The others keep Dask's rules."""
        if (plan := self.plan(str(worker.name))) is None or not plan.grows:
            return []
        movable = [t for t in tasks if t.run_spec and not (t.actor or self._holds.is_pinned(t))]
        retries = 0
        for task in movable:
            tried = self._tried[task.key] = (*self._tried.pop(task.key, ()), plan.had)
            needs = needs_of(task)
            if (memory := plan.memory_for(_input_bytes(task))) is None:
                del self._tried[task.key]
                self._holds.fail_soon(task, out_of_memory(task, worker, tried, plan))
                self._rerouting.move(task, needs)
                continue
            if task.state != "memory":
                retries += 1
                self._learn(task, plan.kind, memory)
            self._rerouting.move(task, _larger(needs, plan.kind, memory))
        if retries:
            self._post(TasksRerun(plan.kind.name, retries))
        return movable

    def log_event(self, topic: str, msg: Any) -> None:
        if topic == OOM_KILLED and (worker := self._scheduler.workers.get(msg["worker"])):
            self.rerun(suspects(worker.processing, [msg["key"]], worker), worker)

    def transition(self, key: Key, start: str, finish: str, *args: Any, **details: Any) -> None:
        # This runs several times for every task.
        if finish != "memory" or start != "processing":
            return
        task = self._scheduler.tasks[key]
        self._finished[name := task.prefix.name] += 1
        if function := self._functions.get(name):
            self._tried.pop(key, None)
            function.finished_larger += needs_of(task) != function.needs
            function.undecided = max(0, function.undecided - 1)
            self._decide(name, function)

    def restart(self, scheduler: Scheduler) -> None:
        self._tried.clear()
        self._functions.clear()
        self._finished.clear()

    def _learn(self, task: TaskState, kind: Kind, memory: int) -> None:
        name = task.prefix.name
        function = self._functions.setdefault(name, _Function(needs_of(task), kind))
        if len(function.sizes) < REMEMBERED:
            function.sizes[task.key] = memory
        running = min(task.prefix.states["processing"], self._scheduler.total_nthreads)
        function.undecided = max(0, running - 1)
        if self._decide(name, function):
            self._scheduler._ongoing_background_tasks.call_soon(self._revisit, name, function.needs)

    async def _revisit(self, name: str, needs: Needs) -> None:
        """Calls that are waiting for a worker already start larger too."""
        pause = Yielder()
        for task in (*self._scheduler.queued, *self._scheduler.unrunnable):
            waits = task.state in ("queued", "no-worker")
            if waits and task.prefix.name == name and needs_of(task) == needs:
                self._rerouting.move(task, needs)
            await pause()

    def _add_to_processing(self, task: TaskState, worker: WorkerState, stimulus_id: str) -> Any:
        """Dask fails a task whose inputs exceed its worker's memory. Here the worker can grow."""
        limit = worker.memory_limit
        if task.dependencies and limit and (inputs := _input_bytes(task)) > limit:
            plan = self.plan(str(worker.name))
            worker.memory_limit = 0 if plan and inputs < plan.most else limit
        try:
            return self._dasks_add(task, worker, stimulus_id)
        finally:
            worker.memory_limit = limit

    def _decide(self, name: str, function: _Function) -> bool:
        """Returns whether the function's calls have just begun to start larger."""
        instead, key, sizes = self._rerouting.instead, (name, function.needs), function.sizes
        fitted = self._finished[name] - function.finished_larger + function.undecided
        started_larger = max(0, function.finished_larger - len(sizes))
        before = instead.pop(key, None)
        # Every lambda has the same name.
        if name != "lambda" and (size := starting_size(sizes.values(), fitted, started_larger)):
            instead[key] = _larger(function.needs, function.kind, size)
        return before is None and key in instead


def suspects(
    tasks: Iterable[TaskState], running: Collection[str] | None, worker: WorkerState
) -> list[TaskState]:
    """Those that were `running`. With None, those whose inputs the worker was fetching."""
    if running is not None:
        return [task for task in tasks if str(task.key) in running]
    fetching = (task for task in tasks if task.dependencies)
    return heapq.nsmallest(worker.nthreads, fetching, key=lambda task: task.priority or ())


def out_of_memory(
    task: TaskState, worker: WorkerState, tried: Collection[int], plan: Rerun
) -> OutOfMemoryError:
    sizes = ", ".join(map(format_bytes, tried))
    why = plan.limit if plan.memory_for() is None else "It may run only on certain workers"
    text = (
        f"Task {task.key!r} ran out of memory on workers of {sizes}. {why}, so it gets no larger "
        f"one. Raise `memory` or `max_memory` for kind {plan.kind.base or plan.kind.name!r}, or "
        "make the task smaller."
    )
    return OutOfMemoryError(task.key, worker.clean(), len(tried) - 1, text)


def _input_bytes(task: TaskState) -> int:
    return sum(data.get_nbytes() for data in task.dependencies)


def _larger(needs: Needs, kind: Kind, memory: int) -> Needs:
    others = (need for need in needs if need[0] not in (kind.name, kind.base, ALONE))
    return (kind.name, 1), (ALONE, memory), *others
