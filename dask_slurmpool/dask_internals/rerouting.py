"""Rewrite a task's resources, so that Dask sends it to the worker that it needs."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from numbers import Real
from typing import Any

from dask.typing import Key
from distributed import Scheduler, SchedulerPlugin
from distributed.collections import LRU
from distributed.scheduler import TaskState, WorkerState

from ..errors import SettingsError, SlurmPoolError
from ..model.kinds import Kind, kind_name
from ..model.routes import ALONE, SIZES, Needs
from ..node.protocol import UNREADABLE
from ..settings import values
from ..tasks import Yielder
from .conversions import marks_in
from .demand import needs_of
from .departures import REMEMBERED
from .holds import Holds

_STIMULUS = "slurmpool-reroute"


class Rerouting(SchedulerPlugin):
    """Changes each task's resources as it starts to wait, which is before it is given a worker.

    A task that asks for a size has no worker until `resolve` says which kind that is.
    """

    name = "slurmpool-rerouting"

    def __init__(self, scheduler: Scheduler, holds: Holds, wake: Callable[[], None]) -> None:
        self._scheduler, self._holds, self._wake = scheduler, holds, wake
        self._kinds: Mapping[str, Kind] = {}
        self._sizes = {*SIZES, ALONE}
        self._next: dict[TaskState, Needs] = {}
        self._resolved: LRU[Needs, Needs] = LRU(REMEMBERED)
        self._unresolved: defaultdict[Needs, set[TaskState]] = defaultdict(set)
        self.instead: dict[tuple[str, Needs], Needs] = {}  # by function and the needs that it has
        scheduler.add_plugin(self)

    @property
    def sizes(self) -> Collection[str]:
        """The resources that ask for a size: those that no worker of the user's has declared."""
        return self._sizes

    def asks_for_size(self, needs: Needs) -> bool:
        return any(name in self._sizes for name, _ in needs)

    def set_kinds(self, kinds: Mapping[str, Kind]) -> None:
        """Call it when the kinds or their targets have changed."""
        self._kinds = kinds
        self._resolved.clear()
        for kind in kinds.values():
            self._sizes -= kind.resources.keys()

    def unresolved(self) -> list[Needs]:
        for needs in [needs for needs in self._unresolved if not self.asks_for_size(needs)]:
            del self._unresolved[needs]
        return list(self._unresolved)

    async def resolve(self, needs: Needs, outcome: Needs | SlurmPoolError, pause: Yielder) -> None:
        if not isinstance(outcome, SlurmPoolError):
            self._resolved[needs] = outcome
        tasks = self._unresolved.pop(needs, ())
        for task in sorted(tasks, key=lambda task: task.priority or ()):
            if self._scheduler.tasks.get(task.key) is not task or needs_of(task) != needs:
                continue
            if isinstance(outcome, SlurmPoolError):
                self._holds.fail_soon(task, outcome)
            elif task.state != "processing":  # as with allow_other_workers
                self.move(task, outcome)
            await pause()

    def move(self, task: TaskState, needs: Needs) -> None:
        """Give the task other resources. One that has a worker is taken from it."""
        if task.state in ("no-worker", "queued", "processing"):
            self._next[task] = needs
            self._scheduler.transitions({task.key: "released"}, _STIMULUS)
            self._next.pop(task, None)
        else:
            self._set(task, needs)

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        self._sizes -= scheduler.workers[worker].resources.keys()

    def update_graph(self, scheduler: Scheduler, *, tasks: list[Key], **_: object) -> None:
        for task in map(scheduler.tasks.__getitem__, tasks):
            if task.state == "released" and (marks := marks_in(task.run_spec)):
                task.resource_restrictions = dict(marks[0])
                if len(marks) > 1:
                    self._holds.fail_soon(task, _merged(task.key, marks))

    def transition(self, key: Key, start: str, finish: str, *args: Any, **details: Any) -> None:
        # This runs several times for every task.
        if finish != "waiting":
            return
        task = self._scheduler.tasks[key]
        if not (task.resource_restrictions or self._next or self.instead):
            return
        try:
            needs = self._next.get(task) or _checked(needs_of(task), self._sizes)
        except SettingsError as error:
            task.resource_restrictions = None
            self._holds.fail_soon(task, error)
            return
        if self.instead and not self._holds.is_pinned(task):
            needs = self.instead.get((task.prefix.name, needs), needs)
        self._set(task, needs)

    def log_event(self, topic: str, msg: Any) -> None:
        if topic == UNREADABLE and (data := self._scheduler.tasks.get(msg["key"])):
            workers = self._scheduler.workers
            holder = next((w for w in data.who_has or () if w.address in workers), None)
            if holder and (reader := workers.get(msg["worker"])):
                self.follow_input(data, kind_name(holder.name), reader, msg["why"])

    def follow_input(
        self, data: TaskState, kind: str | None, reader: WorkerState, why: str
    ) -> None:
        """A worker cannot unpickle what that kind has. Tasks that name no kind go there instead."""
        for task in [task for task in data.waiters or () if task.processing_on is reader]:
            needs = needs_of(task)
            is_free = not (self._holds.is_pinned(task) or self._kinds.keys() & dict(needs))
            if kind and kind in self._kinds and is_free:
                self.move(task, ((kind, 1), *needs))
            else:
                text = f"Worker {reader.name} cannot unpickle {data.key!r}, from kind {kind!r}, "
                self._holds.fail_soon(task, SlurmPoolError(f"{text}for {task.key!r}: {why}"))
                self.move(task, needs)

    def restart(self, scheduler: Scheduler) -> None:
        self._unresolved.clear()
        self.instead.clear()

    def _set(self, task: TaskState, needs: Needs) -> None:
        if self.asks_for_size(needs):
            if needs in self._resolved:
                needs = self._resolved[needs]
            else:
                self._unresolved[needs].add(task)
                self._wake()
        if needs == needs_of(task):
            return
        task.resource_restrictions = dict(needs)
        kind = self._kinds.get(needs[0][0]) if needs else None
        if kind and kind.base and task.worker_restrictions and self._holds.is_pinned(task):
            text = (
                f"Task {task.key!r} needs a new worker of {kind.size}, but `workers=` names others."
            )
            self._holds.fail_soon(task, SettingsError(f"{text} Leave one of the two out."))


def _checked(needs: Needs, sizes: Collection[str]) -> Needs:
    """A size's memory can also be text, such as "30GB"."""
    checked = []
    for name, amount in needs:
        given: Any = amount
        if name == "memory" and name in sizes and isinstance(given, str):
            amount = values.read("resources: memory", given, values.size)
        elif not isinstance(given, Real) or (name in sizes and not 0 <= float(given) < math.inf):
            raise SettingsError(f"resources: {name}={given!r}: give a number, of zero or more.")
        checked.append((name, amount))
    return tuple(checked)


def _merged(key: Key, marks: list[Needs]) -> SlurmPoolError:
    return SlurmPoolError(
        f"Tasks that need {' and '.join(str(dict(needs)) for needs in marks)} have been fused into "
        f"one, {key!r}. Call persist() on the collection before it is converted."
    )
