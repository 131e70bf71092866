"""Which tasks could run now, kept up to date as they change, so that reading it is cheap."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from dask.typing import Key
from distributed import Scheduler, SchedulerPlugin
from distributed.scheduler import TaskPrefix

from ..planning.adapting import Batch
from ..planning.kinds import Kind

_RUNNABLE = frozenset({"no-worker", "queued", "processing"})

Needs = tuple[tuple[str, float], ...]


class Bucket(NamedTuple):
    """Runnable tasks of one function that need the same resources."""

    needs: Needs
    prefix: TaskPrefix
    keys: set[Key]

    def kind_among(self, kinds: Sequence[Kind]) -> Kind | None:
        """Tasks that need nothing fall to the first kind."""
        return next((kind for kind in kinds if supplies(kind.resources, self.needs)), None)

    def batch_for(self, kind: Kind) -> Batch:
        # A task that takes all of a resource takes all of the worker's threads with it.
        at_once = min([kind.threads, *(kind.resources[r] // n for r, n in self.needs if n > 0)])
        duration = self.prefix.duration_average
        tasks = math.ceil(len(self.keys) * kind.threads / at_once)
        return Batch(tasks, duration if duration >= 0 else None)


def supplies(resources: Mapping[str, float], needs: Needs) -> bool:
    return all(resources.get(name, -1) >= amount for name, amount in needs)


class RunnableTasks(SchedulerPlugin):
    name = "slurmpool-demand"

    def __init__(self, scheduler: Scheduler, on_new_work: Callable[[], None]) -> None:
        self._scheduler, self._on_new_work = scheduler, on_new_work
        self._buckets: dict[tuple[Needs, TaskPrefix], Bucket] = {}
        self._homes: dict[Key, set[Key]] = {}
        self.longest_task = 0.0
        self.ever_runnable = 0

    def buckets(self) -> Iterator[Bucket]:
        for name, bucket in list(self._buckets.items()):
            prefix = bucket.prefix
            self.longest_task = max(
                self.longest_task, prefix.duration_average, prefix.max_exec_time
            )
            if bucket.keys:
                yield bucket
            else:
                del self._buckets[name]

    def transition(self, key: Key, start: str, finish: str, *args: object, **_: object) -> None:
        # This runs several times for every task.
        if finish not in _RUNNABLE:
            if (home := self._homes.pop(key, None)) is not None:
                home.discard(key)
        elif key not in self._homes:
            task = self._scheduler.tasks[key]
            needs = tuple(task.resource_restrictions.items()) if task.resource_restrictions else ()
            if (bucket := self._buckets.get((needs, task.prefix))) is None:
                bucket = self._buckets[needs, task.prefix] = Bucket(needs, task.prefix, set())
                self._on_new_work()
            bucket.keys.add(key)
            self._homes[key] = bucket.keys
            self.ever_runnable += 1

    def update_graph(self, scheduler: Scheduler, **_: object) -> None:
        self._on_new_work()

    def restart(self, scheduler: Scheduler) -> None:
        self._buckets.clear()
        self._homes.clear()
