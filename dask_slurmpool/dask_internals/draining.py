"""Take a worker out of the scheduler without running a task twice or losing a result.

Dask's own retirement does both: it restarts running tasks, and gives up on data that has nowhere
to go just now.
"""

import asyncio
import contextlib
import pickle
from collections.abc import AsyncIterator, Callable, Collection, Iterable
from typing import Any

import cloudpickle
from dask.typing import Key
from distributed import Scheduler
from distributed.core import Status
from distributed.protocol import deserialize
from distributed.scheduler import TaskState, WorkerState
from toolz import partition_all

from .handover import Handover
from .parking.saving import Failures
from .patches import takes_part_in_shuffle

STIMULUS = "slurmpool-drain"
_KEYS_AT_ONCE = 500
# Results that could not be saved are tried again this often.
_RETRY_SECONDS = 3
# A forced removal leaves data behind once the worker has been silent for this long, and for as
# long as pickling its largest result at this many bytes a second would take; or once no file of
# the pool's has been finished for the longer time.
_SILENCE_SECONDS, _SLOWEST = 15, 20e6
_DISK_STALL_SECONDS = 300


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


class _Stalled(Exception):
    """Why a forced removal gives up on a worker's data."""


class WorkerDrain:
    """One worker's drain: its data is copied while its tasks finish, and then it is removed."""

    def __init__(
        self,
        scheduler: Scheduler,
        worker: WorkerState,
        handover: Handover,
        is_pinned: Callable[[], bool],
        on_failures: Callable[[Failures], None],
    ) -> None:
        """`on_failures` hears once of each result that cannot be saved."""
        self._scheduler, self._worker, self._handover = scheduler, worker, handover
        self._is_pinned, self._on_failures = is_pinned, on_failures
        self._failures: Failures = {}
        self._failed_at = 0.0
        self._clock = asyncio.get_running_loop().time

    async def run(self, at_once: bool, deadline: float) -> Collection[Key]:
        """Returns the results that would not move, if the worker has gone back to work for them."""
        scheduler, worker, clock = self._scheduler, self._worker, self._clock
        async for _ in self._until(lambda: at_once or clock() >= deadline or not self._is_pinned()):
            pass
        scheduler.handle_worker_status_change(Status.closing_gracefully, worker, STIMULUS)
        try:
            async with asyncio.TaskGroup() as group:
                beside = group.create_task(self._watch() if at_once else self._give_back_tasks())
                await self._save(at_once, deadline)
                beside.cancel()
                # Leaving the group would give a task time to finish, and its result would be lost.
                return await self._leave(at_once)
        except* _Stalled as stalled:
            left = filter(self._handover.is_only_here, worker.has_what)
            self._note({task.key: str(stalled.exceptions[0]) for task in left})
        return await self._leave(at_once)

    async def _leave(self, at_once: bool) -> Collection[Key]:
        scheduler, worker = self._scheduler, self._worker
        if worker.status == Status.closed:
            return ()
        if not at_once and (
            stuck := [task.key for task in worker.has_what if self._is_stuck(task)]
        ):
            await self._run_on_worker(_RESUME)  # or a task that needs them would wait for ever
            return stuck
        # Dask's shuffle plugin remembers what it has restarted for each stimulus.
        stimulus = f"{STIMULUS}-{worker.server_id}"
        await scheduler.remove_worker(
            worker.address, stimulus_id=stimulus, expected=True, close=False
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
        async for _ in self._until(lambda: not self._worker.processing):
            with contextlib.suppress(OSError):  # if it has died, the scheduler is about to notice
                reply = await self._run_on_worker(_HOLD_BACK)
                await self._release(deserialize(reply["result"].header, reply["result"].frames))

    async def _release(self, keys: Iterable[Key]) -> None:
        scheduler, worker = self._scheduler, self._worker
        for batch in partition_all(_KEYS_AT_ONCE, keys):
            await self._handover.pause()
            if worker.status != Status.closed:
                # A worker that was paused may have said "running" since.
                scheduler.handle_worker_status_change(Status.closing_gracefully, worker, STIMULUS)
            tasks = filter(None, map(scheduler.tasks.get, batch))
            back = {task.key: "released" for task in tasks if task.processing_on is worker}
            scheduler.transitions(back, STIMULUS)  # type: ignore[arg-type]

    async def _save(self, at_once: bool, deadline: float) -> None:
        """Returns once the worker has nothing left that could be saved."""
        worker, handover, clock = self._worker, self._handover, self._clock
        async for _ in self._until(lambda: False):
            finished, urgent = at_once or not worker.processing, clock() >= deadline
            here = await handover.only_here(list(worker.has_what))
            retry = clock() - self._failed_at > _RETRY_SECONDS and not at_once
            to_try = here if retry else [task for task in here if task.key not in self._failures]
            failures = await handover.run(to_try, urgent)
            self._note(failures)
            left = await handover.only_here(here)
            if urgent and not at_once:
                handover.give_up(left)
            if not finished or (left and urgent and not at_once):
                continue  # a successor may yet come, or room on the disk
            if at_once:
                await self._release(
                    [task.key for task in worker.processing - worker.executing.keys()]
                )
            elif left and all(task.key in self._failures for task in left):
                return
            elif left:
                continue
            await self._let_go()
            # A task may have finished meanwhile, or another holder begun to drain.
            if not any(map(handover.is_only_here, worker.has_what - {*left})):
                return

    def _note(self, failures: Failures) -> None:
        if failures and self._worker.status != Status.closed:
            self._failed_at = self._clock()
            if new := {key: why for key, why in failures.items() if key not in self._failures}:
                self._on_failures(new)
            self._failures |= failures

    def _is_stuck(self, task: TaskState) -> bool:
        return task.key in self._failures and self._handover.is_only_here(task)

    async def _let_go(self) -> None:
        """Drop the replicas that are safe elsewhere. Dask's removal would do all in one go."""
        worker = self._worker
        for batch in partition_all(_KEYS_AT_ONCE, list(worker.has_what)):
            await self._handover.pause()
            for task in batch:
                if task in worker.has_what and not (
                    task.actor or self._handover.is_only_here(task)
                ):
                    self._scheduler.remove_replica(task, worker)

    async def _watch(self) -> None:
        """A task that holds the GIL, or a file system that hangs, must not keep the node."""
        worker, silent, stalled = self._worker, 0, 0
        while True:
            # Counted in rounds, since the server itself may have been stopped.
            last_seen, progress_at = worker.last_seen, self._handover.progress_at
            await asyncio.sleep(1)
            silent = (silent + 1) * (worker.last_seen == last_seen)
            stalled = (stalled + 1) * (self._handover.progress_at == progress_at)
            if silent > _SILENCE_SECONDS:
                largest = max((task.get_nbytes() for task in worker.has_what), default=0)
                if silent > _SILENCE_SECONDS + largest / _SLOWEST:
                    raise _Stalled(f"worker {worker.name} does not answer")
            if stalled > _DISK_STALL_SECONDS + worker.nbytes / _SLOWEST:
                raise _Stalled("the file system does not answer")
