"""Let a file count as a replica of a result.

A worker that exists only here holds each parked result for as long as no real one does. So the
result never leaves the "memory" state: its futures stay finished, it is no demand for workers, and
the scheduler keeps the tasks that could compute it again.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from dask.typing import Key
from distributed import Scheduler, SchedulerPlugin
from distributed.core import Status
from distributed.scheduler import TaskState, WorkerState

from ...node.parking import Span
from ...node.plugin import PARKED

# A file's number, and the span in it. The garbage collector need not visit a tuple of numbers.
Place = tuple[int, int, int, int]


@dataclass
class File:
    """One file in the pool's folder, and the results in it that are still wanted."""

    kind: str | None  # of the worker that wrote it
    size: int
    live: int = 0  # bytes
    keys: set[Key] = field(default_factory=set)


def is_computable(task: TaskState) -> bool:
    """Scattered values are not, nor what was made of those that the user has dropped."""
    return bool(task.run_spec) and not task.has_lost_dependencies


class ParkedReplicas(SchedulerPlugin):
    """Knows where each parked result is, and forgets that when the scheduler drops the result."""

    name = "slurmpool-parked"

    def __init__(self, scheduler: Scheduler) -> None:
        self.places: dict[Key, Place] = {}
        self.files: dict[int, File] = {}
        self.bytes = 0
        self.changed = False  # whether a file may have become waste
        self._scheduler = scheduler
        self._writing: dict[Key, int] = {}  # to that file
        self._deferred: set[Key] = set()
        self._holder = WorkerState(
            address=PARKED,
            status=Status.closed,
            pid=0,
            name="parked",
            memory_limit=0,
            local_directory="",
            nanny=None,
            server_id=PARKED,
            scheduler=scheduler,
        )
        self._holder.metrics = {"memory": 0}  # Dask's page for a task shows it
        self._add, self._remove = scheduler.add_replica, scheduler.remove_replica
        self._follow_replicas()
        self._hide_holder()
        scheduler.add_plugin(self)

    def is_only_parked(self, key: Key) -> bool:
        return self._scheduler.tasks.get(key) in self._holder.has_what

    def holds_any(self) -> bool:
        return bool(self._holder.has_what)

    def defer(self, task: TaskState) -> None:
        """If the result is lost, it counts as parked, and is computed again only once it is wanted.

        Otherwise an idle pool would take a node for it at every walltime.
        """
        if is_computable(task) and not task.waiters:
            self._deferred.add(task.key)

    def expect(self, keys: Iterable[Key], file: int) -> None:
        """These results are about to be written. If one is dropped meanwhile, its copy is void."""
        self._writing.update(dict.fromkeys(keys, file))

    def settle(self, key: Key, file: int, span: Span | None) -> None:
        """An expected result has been written there; or, with None, has not."""
        if self._writing.get(key) == file:
            del self._writing[key]
            if span:
                self._forget(key)
                self.places[key] = file, *span
                self.files[file].keys.add(key)
                self.files[file].live += span[1]
                self.bytes += span[1]

    def adopt(self, key: Key, file: int, span: Span, nbytes: int) -> None:
        """Add a result that the scheduler has never had, as if it had been scattered."""
        task = self._scheduler.new_task(key, None, "memory")
        task.set_nbytes(nbytes)
        self.expect([key], file)
        self.settle(key, file, span)
        self._add(task, self._holder)

    def by_file(self, keys: Iterable[Key]) -> dict[int, tuple[list[Key], list[Span]]]:
        """Those that are parked, in the order in which each file has them."""
        found: defaultdict[int, tuple[list[Key], list[Span]]] = defaultdict(lambda: ([], []))
        for key in sorted(self.places.keys() & keys, key=self.places.__getitem__):
            file, offset, size, checksum = self.places[key]
            found[file][0].append(key)
            found[file][1].append((offset, size, checksum))
        return found

    def lose(self, key: Key) -> bool:
        """Its file is of no use. Returns whether that was the only copy."""
        only = self.is_only_parked(key)
        self._forget(key)
        if only:
            self._remove(task := self._scheduler.tasks[key], self._holder)
            state: Any = "released" if is_computable(task) else "forgotten"
            self._scheduler.transitions({key: state}, "slurmpool-unreadable")
        return only

    def transition(self, key: Key, start: str, finish: str, *args: Any, **details: Any) -> None:
        if start == "memory" and (self.places or self._writing or self._deferred):
            self._void(key)

    def _void(self, key: Key) -> None:
        self._writing.pop(key, None)
        self._deferred.discard(key)
        self._forget(key)

    def _forget(self, key: Key) -> None:
        if place := self.places.pop(key, None):
            file, size = self.files[place[0]], place[2]
            file.keys.remove(key)
            file.live -= size
            self.bytes -= size
            self.changed = True

    def _follow_replicas(self) -> None:
        """Dask's memory manager would try to measure our holder, if it were one of several."""
        scheduler, holder = self._scheduler, self._holder
        update_data = scheduler.update_data

        def add_replica(task: TaskState, worker: WorkerState) -> None:
            self._add(task, worker)
            if task in holder.has_what:
                self._remove(task, holder)

        def remove_replica(task: TaskState, worker: WorkerState) -> None:
            self._remove(task, worker)
            if not task.who_has and (task.key in self.places or task.key in self._deferred):
                self._add(task, holder)

        def scattered(*, who_has: dict[Key, list[str]], **more: Any) -> None:
            update_data(who_has=who_has, **more)
            for key in who_has:  # the same key may now have another value
                self._void(key)

        scheduler.add_replica, scheduler.remove_replica = add_replica, remove_replica  # type: ignore[method-assign, assignment]
        scheduler.update_data = scheduler.handlers["update_data"] = scattered  # type: ignore[method-assign]
        scheduler.stream_handlers["update-data"] = scattered

    def _hide_holder(self) -> None:
        """A client that is told of no worker asks the scheduler for the value."""
        scheduler, get_who_has = self._scheduler, self._scheduler.get_who_has

        def who_has(keys: Iterable[Key] | None = None) -> dict[Key, list[str]]:
            found = get_who_has(keys)
            if not self.holds_any():
                return found
            return {key: [] if PARKED in found[key] else found[key] for key in found}

        scheduler.get_who_has = scheduler.handlers["who_has"] = who_has  # type: ignore[method-assign]
