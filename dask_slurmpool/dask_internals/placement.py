"""Keep tasks off reserved workers, and let tasks that name a kind queue as Dask's others do.

Dask has one queue, which takes no task with a resource and feeds any worker. Here each kind has a
queue beside it, and the scheduler's choices of a worker are narrowed to those that a task may use.
"""

import math
import operator
from collections import defaultdict
from typing import Any

from dask.typing import Key
from distributed import Scheduler, SchedulerPlugin
from distributed.collections import HeapSet
from distributed.scheduler import TaskState, WorkerState

from ..model.kinds import kind_name
from ..model.routes import Routes

_STIMULUS = "slurmpool-placement"


class Placement(SchedulerPlugin):
    """Replaces four of the scheduler's methods."""

    name = "slurmpool-placement"

    def __init__(self, scheduler: Scheduler) -> None:
        self.routes = Routes()
        self._scheduler = scheduler
        self._workers: dict[str, WorkerState] = {}
        self._reserved: set[WorkerState] = set()
        self._sized: set[WorkerState] = set()
        # These two are by the kind that tasks name, or None.
        self._usable: defaultdict[str | None, set[WorkerState]] = defaultdict(set)
        self._queues: defaultdict[str | None, HeapSet[TaskState]] = defaultdict(
            lambda: HeapSet(key=operator.attrgetter("priority"))
        )
        self._queued: dict[Key, tuple[str | None, TaskState]] = {}
        self._placing: str | None = None  # Dask does not say which task it wants a worker for
        # Dask's checks take it that no worker is free while a task is queued.
        self._may_queue = not (scheduler.validate or math.isinf(scheduler.WORKER_SATURATION))
        self._dasks_is_rootish = scheduler.is_rootish
        self._dasks_valid_workers = scheduler.valid_workers
        patched: Any = scheduler
        patched.is_rootish, patched.valid_workers = self._is_rootish, self._valid_workers
        patched.decide_worker_rootish_queuing_enabled = self._free_worker
        patched.stimulus_queue_slots_maybe_opened = self._fill_slots
        scheduler.add_plugin(self)

    def set_routes(self, routes: Routes) -> None:
        before, self.routes = self.routes, routes
        if routes.reserved == before.reserved:
            return
        was_reserved = set(self._reserved)
        for worker in self._workers.values():
            self._sort(worker)
        scheduler = self._scheduler
        for worker in (was_reserved - self._reserved) & scheduler.running:
            runnable = scheduler.bulk_schedule_unrunnable_after_adding_worker(worker)
            scheduler.transitions(runnable, _STIMULUS)
        self._fill_slots(stimulus_id=_STIMULUS)

    def workers_for(self, kind: str | None) -> set[WorkerState]:
        """The running workers of a kind; with None, those that take any task."""
        return self._usable[kind] & self._scheduler.running

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        state = self._workers[worker] = scheduler.workers[worker]
        for resource in state.resources:
            self._usable[resource].add(state)
        self._sort(state)

    def remove_worker(self, scheduler: Scheduler, worker: str, **_: object) -> None:
        if state := self._workers.pop(worker, None):
            for workers in (self._reserved, self._sized, *self._usable.values()):
                workers.discard(state)

    def transition(self, key: Key, start: str, finish: str, *args: Any, **details: Any) -> None:
        if finish == "queued":
            task = self._scheduler.tasks[key]
            kind = next(iter(task.resource_restrictions or ()), None)
            self._queued[key] = kind, task
            self._queues[kind].add(task)
        elif self._queued and (found := self._queued.pop(key, None)):
            self._queues[found[0]].discard(found[1])

    def restart(self, scheduler: Scheduler) -> None:
        self._queues.clear()
        self._queued.clear()

    def _sort(self, worker: WorkerState) -> None:
        kind = self.routes.kinds.get(kind_name(worker.name))
        reserved = kind is not None and kind.name in self.routes.reserved
        (self._reserved.add if reserved else self._reserved.discard)(worker)
        (self._usable[None].discard if reserved else self._usable[None].add)(worker)
        if kind and kind.base:
            self._sized.add(worker)

    def _valid_workers(self, task: TaskState) -> set[WorkerState] | None:
        valid = self._dasks_valid_workers(task)
        if not self._reserved or task.worker_restrictions or task.host_restrictions:
            return valid
        if valid is None:
            return self.workers_for(None)
        if not self.routes.kinds.keys().isdisjoint(task.resource_restrictions or ()):
            return valid
        # It names a resource of the user's own. That names a kind if no other offers it.
        resource = next(iter(task.resource_restrictions or ()))
        kinds = (k for k in self.routes.kinds.values() if k.name not in self.routes.reserved)
        offered = any(resource in kind.extra_resources for kind in kinds)
        return (valid - self._reserved) or (set() if offered else valid - self._sized)

    def _is_rootish(self, task: TaskState) -> bool:
        needs, self._placing = task.resource_restrictions, None
        if not needs:
            queues = self._may_queue and task._queueable
            return (queues or not self._reserved) and self._dasks_is_rootish(task)
        if len(needs) > 1 or task.loose_restrictions or not (self._may_queue and task._queueable):
            return False
        ((kind, amount),) = needs.items()
        if amount != 1 or kind not in self.routes.kinds:
            return False
        task.resource_restrictions, self._placing = None, kind
        try:
            return self._dasks_is_rootish(task)
        finally:
            task.resource_restrictions = needs

    def _free_worker(self) -> WorkerState | None:
        free = self._scheduler.idle_task_count
        if self._placing is not None or self._reserved:
            free = free & self._usable[self._placing]
        return min(free, key=lambda worker: len(worker.processing) / worker.nthreads, default=None)

    def _fill_slots(self, *, stimulus_id: str) -> None:
        free = self._scheduler.idle_task_count
        while free and self._queued:
            heads = [
                (queue.peek(), kind)
                for kind, queue in self._queues.items()
                if queue and not free.isdisjoint(self._usable[kind])
            ]
            if not heads:
                return
            task, self._placing = min(heads, key=lambda head: head[0].priority or ())
            self._scheduler.transitions({task.key: "processing"}, stimulus_id)
            if task.key in self._queued:
                return
