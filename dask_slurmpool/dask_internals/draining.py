"""Take a worker out of the scheduler without running a task twice or losing a result.

Dask's own retirement does both: it restarts running tasks, and gives up on data that has nowhere
to go just now.
"""

import asyncio
import contextlib
import heapq
import itertools
import pickle
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Sequence
from typing import Any

import cloudpickle
from distributed import Scheduler
from distributed.core import Status
from distributed.protocol import deserialize
from distributed.scheduler import TaskState, WorkerState

from .patches import takes_part_in_shuffle

STIMULUS = "slurmpool-drain"
_KEYS_AT_ONCE = 2000
# Data that has not moved for this long is asked for again, or left behind by a forced removal.
_STALL_SECONDS = 10
# Data that moves more slowly than this many bytes a second is taken not to move at all.
_SLOWEST = 20e6


def _hold_back() -> bytes:
    def hold_back(dask_worker: Any) -> list[Any]:
        """Start nothing more, and name the tasks that have not started."""
        status = type(dask_worker.status)
        if dask_worker.status in (status.running, status.paused):
            dask_worker.status = status.closing_gracefully
        unstarted = ("waiting", "ready", "constrained")
        return [key for key, task in dask_worker.state.tasks.items() if task.state in unstarted]

    return cloudpickle.dumps(hold_back)  # type: ignore[no-any-return]  # nested, so sent whole


def _resume() -> bytes:
    def resume(dask_worker: Any) -> None:
        dask_worker.status = type(dask_worker.status).running

    return cloudpickle.dumps(resume)  # type: ignore[no-any-return]


_HOLD_BACK, _RESUME = _hold_back(), _resume()


def is_irreplaceable(scheduler: Scheduler, worker: WorkerState) -> bool:
    """Whether it has tasks that may run nowhere else, or a part in a running shuffle."""
    return takes_part_in_shuffle(scheduler, worker.address) or any(
        task.worker_restrictions == {worker.address} and not task.loose_restrictions
        for task in worker.processing
    )


class WorkerDrain:
    """One worker's drain: first its tasks, then its data, then its removal."""

    def __init__(
        self,
        scheduler: Scheduler,
        worker: WorkerState,
        recipients: Callable[[], Sequence[WorkerState]],
        is_pinned: Callable[[], bool],
    ) -> None:
        """`recipients` are the running workers that its data should go to."""
        self._scheduler, self._worker = scheduler, worker
        self._recipients, self._is_pinned = recipients, is_pinned

    async def run(self, at_once: bool, deadline: float) -> Collection[TaskState]:
        """Returns the results that would not move, if the worker has gone back to work for them."""
        scheduler, worker = self._scheduler, self._worker
        clock = asyncio.get_running_loop().time
        async for _ in self._until(lambda: at_once or clock() >= deadline or not self._is_pinned()):
            pass
        scheduler.handle_worker_status_change(Status.closing_gracefully, worker, STIMULUS)
        if not at_once:
            async for _ in self._until(lambda: not worker.processing):
                await self._give_back_tasks()
        if stuck := await self._move_data(at_once, deadline):
            await self._run_on_worker(_RESUME)  # or a task that needs them would wait for ever
            return stuck
        # No await lies between the last look at its data and this.
        await scheduler.remove_worker(
            worker.address, stimulus_id=STIMULUS, expected=True, close=False
        )
        return ()

    async def _until(self, done: Callable[[], bool]) -> AsyncIterator[None]:
        pause = 0.01
        while self._worker.status != Status.closed and not done():
            yield
            await asyncio.sleep(pause)
            pause = min(0.5, pause * 1.5)

    async def _run_on_worker(self, function: bytes) -> Any:
        rpc = self._scheduler.rpc(self._worker.address)
        return await rpc.run(function=function, args=pickle.dumps(()), kwargs=pickle.dumps({}))

    async def _give_back_tasks(self) -> None:
        scheduler, worker = self._scheduler, self._worker
        with contextlib.suppress(OSError):  # if it has died, the scheduler is about to notice
            reply = await self._run_on_worker(_HOLD_BACK)
            unstarted = deserialize(reply["result"].header, reply["result"].frames)
            for batch in _batches(iter(unstarted)):
                # A worker that was paused may have said "running" since.
                scheduler.handle_worker_status_change(Status.closing_gracefully, worker, STIMULUS)
                tasks = filter(None, map(scheduler.tasks.get, batch))
                back = {t.key: "released" for t in tasks if t.processing_on is worker}
                scheduler.transitions(back, STIMULUS)  # type: ignore[arg-type]
                await asyncio.sleep(0)

    async def _move_data(self, at_once: bool, deadline: float) -> Collection[TaskState]:
        clock = asyncio.get_running_loop().time
        asked: dict[TaskState, WorkerState] = {}
        moved_at = clock()
        async for _ in self._until(lambda: next(self._only_here(), None) is None):
            waiting = {
                task: recipient
                for task, recipient in asked.items()
                if self._is_only_here(task) and recipient.status == Status.running
            }
            if len(waiting) < len(asked):
                moved_at = clock()
            allowed = _STALL_SECONDS + max((t.get_nbytes() for t in waiting), default=0) / _SLOWEST
            asked, stalled = waiting, clock() - moved_at > allowed
            if asked and not stalled:
                continue
            recipients = self._recipients()
            if at_once and (stalled or not recipients):
                break
            if stalled and asked and clock() < deadline:
                return asked
            asked = self._ask(next(_batches(self._only_here())), recipients) if recipients else {}
            moved_at = clock()
        return ()

    def _only_here(self) -> Iterator[TaskState]:
        return filter(self._is_only_here, self._worker.has_what)

    def _is_only_here(self, task: TaskState) -> bool:
        holders = task.who_has or ()
        staying = (Status.running, Status.paused)
        return (
            self._worker in holders
            and not task.actor  # an actor cannot move
            and not any(other.status in staying and other is not self._worker for other in holders)
        )

    def _ask(
        self, tasks: Sequence[TaskState], recipients: Sequence[WorkerState]
    ) -> dict[TaskState, WorkerState]:
        """Give each result to whoever then has the most memory free."""
        free = [
            (recipient.nbytes - recipient.memory_limit, index)
            for index, recipient in enumerate(recipients)
        ]
        heapq.heapify(free)
        asked = {}
        for task in tasks:
            used, index = free[0]
            heapq.heapreplace(free, (used + task.get_nbytes(), index))
            asked[task] = recipients[index]
        for recipient in set(asked.values()):
            keys = [task.key for task, its in asked.items() if its is recipient]
            self._scheduler.request_acquire_replicas(recipient.address, keys, stimulus_id=STIMULUS)
        return asked


def _batches(items: Iterator[Any]) -> Iterator[list[Any]]:
    return iter(lambda: list(itertools.islice(items, _KEYS_AT_ONCE)), [])
