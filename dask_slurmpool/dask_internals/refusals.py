"""Keep tasks off the workers whose walltime would cut them off.

The scheduler passes such a worker over where it chooses by task. What reaches the worker all the
same, from Dask's queue or its own backlog, it sends back unstarted.
"""

from collections.abc import Collection, Iterable
from weakref import WeakSet

from dask.typing import Key
from distributed import Scheduler
from distributed.collections import LRU
from distributed.scheduler import TaskState, WorkerState

from .departures import REMEMBERED


class Refusals:
    """The functions whose tasks each worker has no time left for."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._by_name: LRU[str, frozenset[str]] = LRU(REMEMBERED)
        self._refusing: dict[str, set[WorkerState]] = {}  # by function
        self._sent_back: WeakSet[TaskState] = WeakSet()
        valid_workers, is_rootish = scheduler.valid_workers, scheduler.is_rootish
        reschedule = scheduler.stream_handlers["reschedule"]

        def valid_workers_with_time(task: TaskState) -> set[WorkerState] | None:
            valid = valid_workers(task)
            if not self._refusing or not (refusing := self._refusing.get(task.prefix.name)):
                return valid
            if task.worker_restrictions or task.host_restrictions:
                return valid
            return (scheduler.running if valid is None else valid) - refusing

        def may_queue(task: TaskState) -> bool:
            # The queue would give it to the same worker again.
            return is_rootish(task) and not (self._refusing and task in self._sent_back)

        def sent_back(key: Key, worker: str, stimulus_id: str) -> None:
            if (task := scheduler.tasks.get(key)) and task.prefix.name in self._refusing:
                self._sent_back.add(task)
            reschedule(key=key, worker=worker, stimulus_id=stimulus_id)
            scheduler.stimulus_queue_slots_maybe_opened(stimulus_id=stimulus_id)

        scheduler.valid_workers, scheduler.is_rootish = valid_workers_with_time, may_queue  # type: ignore[method-assign, assignment]
        scheduler.stream_handlers["reschedule"] = sent_back

    def refuses_any(self, worker: WorkerState) -> bool:
        return any(worker in refusing for refusing in self._refusing.values())

    def refuse(self, names: Iterable[str], functions: frozenset[str]) -> None:
        """It also holds for a worker of such a name that has yet to join."""
        scheduler = self._scheduler
        for name in names:
            before = self._by_name.data.get(name, frozenset())
            self._by_name[name] = functions
            if worker := scheduler.workers.get(scheduler.aliases.get(name, "")):
                self._tell(worker, functions)
                if before - functions and worker in scheduler.running:
                    runnable = scheduler.bulk_schedule_unrunnable_after_adding_worker(worker)
                    scheduler.transitions(runnable, "slurmpool-refusals")

    def joined(self, worker: WorkerState) -> None:
        if functions := self._by_name.data.get(str(worker.name)):
            self._tell(worker, functions)

    def left(self, worker: WorkerState) -> None:
        self._index(worker, ())

    def _tell(self, worker: WorkerState, functions: Collection[str]) -> None:
        self._index(worker, functions)
        # It travels with the tasks, and so gets there before any that is assigned later.
        message = {"op": "slurmpool-refuse", "functions": list(functions)}
        self._scheduler.worker_send(worker.address, message)

    def _index(self, worker: WorkerState, functions: Collection[str]) -> None:
        for function in {*self._refusing, *functions}:
            refusing = self._refusing.setdefault(function, set())
            refusing.add(worker) if function in functions else refusing.discard(worker)
            if not refusing:
                del self._refusing[function]
