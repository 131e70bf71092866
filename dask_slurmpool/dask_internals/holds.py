"""Keep a task from running, and make one fail, neither of which Dask offers."""

from collections.abc import Hashable, Iterable
from typing import NamedTuple

from dask.typing import Key
from distributed import Scheduler
from distributed.protocol import pickle
from distributed.scheduler import TaskState

_NOWHERE = "held://slurmpool"


def fail(scheduler: Scheduler, keys: Iterable[Key], error: BaseException) -> None:
    """Make waiting tasks, and all that depends on them, raise `error`."""
    pickled, stimulus = pickle.dumps(error), "slurmpool-fail"
    for key in keys:
        if (task := scheduler.tasks.get(key)) and task.state in ("no-worker", "queued"):
            after = scheduler.transition(
                key, "erred", stimulus, exception=pickled, exception_text=repr(error), cause=key
            )
            scheduler.transitions(after, stimulus)


def is_held(task: TaskState) -> bool:
    return task.worker_restrictions == {_NOWHERE}


class _Hold(NamedTuple):
    """Why a task is held, and the restrictions that it had before."""

    reasons: set[Hashable]
    workers: set[str] | None
    hosts: set[str] | None
    loose: bool


class Holds:
    """Restricts tasks to a worker that does not exist. One that is on a worker stays there."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._held: dict[TaskState, _Hold] = {}
        self._to_fail: dict[TaskState, BaseException] = {}

    def hold(self, task: TaskState, reason: Hashable) -> None:
        if task not in self._held:
            before = task.worker_restrictions, task.host_restrictions, task.loose_restrictions
            self._held[task] = _Hold(set(), *before)
            task.worker_restrictions, task.host_restrictions = {_NOWHERE}, None
            task.loose_restrictions = False
            if task.state == "queued":  # the queue ignores restrictions
                self._reschedule(task)
        self._held[task].reasons.add(reason)

    def release(self, task: TaskState, reason: Hashable) -> None:
        if (hold := self._held.get(task)) is None:
            return
        hold.reasons.discard(reason)
        if hold.reasons:
            return
        del self._held[task]
        task.host_restrictions, task.loose_restrictions = hold.hosts, hold.loose
        if is_held(task):  # or a shuffle's restart has reset them
            task.worker_restrictions = hold.workers
        if task.state == "no-worker":
            self._reschedule(task)

    def is_pinned(self, task: TaskState) -> bool:
        """Whether it may run only on certain workers or hosts, apart from any hold."""
        if hold := self._held.get(task):
            return bool(hold.workers or hold.hosts) and not hold.loose
        return (
            bool(task.worker_restrictions or task.host_restrictions) and not task.loose_restrictions
        )

    def fail_soon(self, task: TaskState, error: BaseException) -> None:
        """A task can fail only once it has left its worker and its inputs exist again."""
        self.hold(task, "failing")
        self._to_fail[task] = error

    def fail_due(self) -> None:
        for task in [task for task in self._to_fail if task.state not in ("waiting", "processing")]:
            error = self._to_fail.pop(task)
            if self._scheduler.tasks.get(task.key) is task:
                fail(self._scheduler, [task.key], error)
            task.suspicious = 0  # for `Future.retry`
            self.release(task, "failing")

    def _reschedule(self, task: TaskState) -> None:
        if self._scheduler.tasks.get(task.key) is task:  # a restart forgets tasks as they are
            self._scheduler.transitions({task.key: "released"}, "slurmpool-hold")
