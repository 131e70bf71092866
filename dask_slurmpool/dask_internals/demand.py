"""Which tasks could run now, kept up to date as they change, so that reading it is cheap."""

import itertools
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from dask.typing import Key
from distributed import Scheduler, SchedulerPlugin
from distributed.scheduler import TaskPrefix, TaskState, WorkerState

from ..model.kinds import Kind
from ..model.routes import Needs
from ..model.targets import Batch

_RUNNABLE = frozenset({"no-worker", "queued", "processing"})
_SILENCE_SECONDS = 2
_WORKER_CLIENT = "Client-worker-"
_MOST_SEEN = 2000


@dataclass(slots=True)
class Bucket:
    """Runnable tasks of one function that need the same resources."""

    needs: Needs
    prefix: TaskPrefix
    keys: set[Key] = field(default_factory=set)
    placed: int = 0  # those that are on a worker
    # Dask's own average follows the last few tasks, so that one slow task would buy a node.
    finished: int = 0
    seconds: float = 0
    finished_at: float = 0

    @property
    def duration(self) -> float | None:
        if not self.finished:
            return self.prefix.duration_average if self.prefix.duration_average >= 0 else None
        # If none has finished for a while, those that run now are at least that long.
        silence = time.monotonic() - self.finished_at
        return max(self.seconds / self.finished, silence if silence > _SILENCE_SECONDS else 0)

    def batch_for(self, kind: Kind) -> Batch:
        # A task that takes all of a resource takes all of the worker's threads with it.
        at_once = min([kind.threads, *(kind.resources[r] // n for r, n in self.needs if n > 0)])
        tasks = math.ceil(len(self.keys) * kind.threads / at_once)
        return Batch(tasks, self.duration, self.prefix.name, len(self.keys) > self.placed)


def kind_for(needs: Needs, kinds: Sequence[Kind]) -> Kind | None:
    """Tasks that need nothing fall to the first kind."""
    return next((kind for kind in kinds if supplies(kind.resources, needs)), None)


def needs_of(task: TaskState) -> Needs:
    return tuple(task.resource_restrictions.items()) if task.resource_restrictions else ()


def supplies(resources: Mapping[str, float], needs: Needs) -> bool:
    return all(resources.get(name, -1) >= amount for name, amount in needs)


class RunnableTasks(SchedulerPlugin):
    """Sorts tasks into buckets at each transition."""

    name = "slurmpool-demand"

    def __init__(self, scheduler: Scheduler, on_new_work: Callable[[], None]) -> None:
        self._scheduler, self._on_new_work = scheduler, on_new_work
        self._buckets: dict[tuple[Needs, TaskPrefix], Bucket] = {}
        self._bucket_of: dict[Key, Bucket] = {}
        self._blocked: dict[Key, Needs] = {}
        self._waiting: Counter[Needs] = Counter()
        self.pinned: dict[TaskState, float] = {}  # waiting for particular workers, and since when
        self.longest_task = 0.0
        self.processing: dict[Key, Bucket] = {}
        self.used: set[WorkerState | None] = (
            set()
        )  # that have been given a task; the reader clears it

    def buckets(self) -> Iterator[Bucket]:
        for name, bucket in list(self._buckets.items()):
            self.longest_task = max(self.longest_task, bucket.prefix.max_exec_time)
            if bucket.keys:
                yield bucket
            else:
                del self._buckets[name]

    def waiting_by_kind(self, kinds: Sequence[Kind]) -> Counter[str]:
        """Tasks that wait for other tasks."""
        self._waiting = +self._waiting
        found: Counter[str] = Counter()
        for needs, number in self._waiting.items():
            if kind := kind_for(needs, kinds):
                found[kind.name] += number
        return found

    def transition(self, key: Key, start: str, finish: str, *args: Any, **details: Any) -> None:
        # This runs several times for every task.
        if bucket := self.processing.pop(key, None):
            bucket.placed -= 1
        if (needs := self._blocked.pop(key, None)) is not None:
            self._waiting[needs] -= 1
        if finish == "waiting":
            needs = self._blocked[key] = needs_of(self._scheduler.tasks[key])
            self._waiting[needs] += 1
        if finish not in _RUNNABLE:
            if bucket := self._bucket_of.pop(key, None):
                bucket.keys.discard(key)
                for span in details.get("startstops") or ():
                    if span["action"] == "compute":
                        self._count(bucket, span["stop"] - span["start"])
            return
        task = self._scheduler.tasks[key]
        if finish == "no-worker" and (task.worker_restrictions or task.host_restrictions):
            self.pinned[task] = time.monotonic()
        if key not in self._bucket_of:
            needs = needs_of(task)
            if (bucket := self._buckets.get((needs, task.prefix))) is None:
                bucket = self._buckets[needs, task.prefix] = Bucket(needs, task.prefix)
                self._on_new_work()
            bucket.keys.add(key)
            self._bucket_of[key] = bucket
        if finish == "processing":
            bucket = self.processing[key] = self._bucket_of[key]
            bucket.placed += 1
            self.used.add(task.processing_on)

    def set_aside(self, task: TaskState) -> None:
        """No new worker could run it, so it is no demand until its state changes."""
        if bucket := self._bucket_of.pop(task.key, None):
            bucket.keys.discard(task.key)

    def _count(self, bucket: Bucket, seconds: float) -> None:
        bucket.finished += 1
        bucket.seconds += seconds
        bucket.finished_at = time.monotonic()
        self.longest_task = max(self.longest_task, seconds)

    def update_graph(self, scheduler: Scheduler, **_: object) -> None:
        self._on_new_work()

    def restart(self, scheduler: Scheduler) -> None:
        self._buckets.clear()
        self._bucket_of.clear()
        self._blocked.clear()
        self._waiting.clear()
        self.pinned.clear()
        self.processing.clear()


def awaited_by_tasks(scheduler: Scheduler) -> set[Needs] | None:
    """The needs of runnable tasks that a task's own client waits for. None if no task has one."""
    clients = [c for name, c in scheduler.clients.items() if name.startswith(_WORKER_CLIENT)]
    if not clients:
        return None
    wanted = (
        task for client in clients for task in itertools.islice(client.wants_what, _MOST_SEEN)
    )
    seen: set[TaskState] = set()
    to_see, found = list(wanted), set()
    while to_see and len(seen) < _MOST_SEEN:
        if (task := to_see.pop()) in seen or task.state not in (*_RUNNABLE, "waiting"):
            continue
        seen.add(task)
        to_see += itertools.islice(task.waiting_on or (), _MOST_SEEN)
        if task.state in _RUNNABLE:
            found.add(needs_of(task))
    return found
