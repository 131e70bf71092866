"""Find another place for results that only a leaving worker has: other workers, or the disk."""

import asyncio
import heapq
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence

from distributed import Scheduler
from distributed.core import Status
from distributed.scheduler import TaskState, WorkerState

from ..node.plugin import KEYS_AT_ONCE
from .parking import Parking
from .parking.saving import FILE_BYTES, Failures

# A transfer has failed if it takes this long, and longer than at this many bytes a second.
_STALL_SECONDS, _SLOWEST = 10, 20e6
# Dask's default `memory.target`. Above it a worker spills, so the data may as well be parked.
_ROOMY_SHARE = 0.6

Step = Callable[[list[TaskState]], Awaitable[Failures]]


class Handover:
    """Copies one worker's results. They stay on the worker too."""

    def __init__(
        self,
        scheduler: Scheduler,
        worker: WorkerState,
        parking: Parking,
        recipients: Callable[[bool], Sequence[WorkerState]],
    ) -> None:
        """`recipients(True)` are staying workers that are sure to unpickle its results."""
        self._scheduler, self._worker = scheduler, worker
        self._parking, self._recipients = parking, recipients
        self.pause = parking.saver.pause

    @property
    def progress_at(self) -> float:
        """When any worker last finished a file."""
        return self._parking.saver.written_at

    def is_only_here(self, task: TaskState) -> bool:
        holders = task.who_has or ()
        staying = (Status.running, Status.paused)
        return (
            task.key not in self._parking.replicas.places
            and self._worker in holders
            and not task.actor  # an actor cannot move
            and not any(other.status in staying and other is not self._worker for other in holders)
        )

    async def only_here(self, tasks: Sequence[TaskState]) -> list[TaskState]:
        found: list[TaskState] = []
        for start in range(0, len(tasks), KEYS_AT_ONCE):
            await self.pause()
            found += filter(self.is_only_here, tasks[start : start + KEYS_AT_ONCE])
        return found

    async def run(self, tasks: list[TaskState], urgent: bool) -> Failures:
        """Returns those that were tried and failed. With nowhere to go, a result is not tried.

        When it is `urgent` the disk comes first, since a drain's margin follows the disk's speed.
        """
        steps: list[Step] = [self._to_any_worker]
        if self._parking.possible:
            steps[:0] = [self._to_disk] if urgent else [self._to_roomy_workers, self._to_disk]
        failures: Failures = {}
        for step in steps:
            if tasks:
                failures = await step(tasks) | failures
                tasks = await self.only_here(tasks)
        return {task.key: failures[task.key] for task in tasks if task.key in failures}

    def give_up(self, tasks: Iterable[TaskState]) -> None:
        """The walltime is about to take these."""
        for task in tasks:
            self._parking.replicas.defer(task)

    async def _to_disk(self, tasks: list[TaskState]) -> Failures:
        return await self._parking.saver.save(self._worker, tasks)

    async def _to_roomy_workers(self, tasks: list[TaskState]) -> Failures:
        await self._to_workers(tasks, self._recipients(True), only_with_room=True)
        return {}

    async def _to_any_worker(self, tasks: list[TaskState]) -> Failures:
        return await self._to_workers(tasks, self._recipients(False), only_with_room=False)

    async def _to_workers(
        self, tasks: list[TaskState], recipients: Sequence[WorkerState], only_with_room: bool
    ) -> Failures:
        """Give each result to whoever then has the most memory free."""
        limits = [_ROOMY_SHARE * (worker.memory_limit or 2**60) for worker in recipients]
        excess = [(worker.nbytes - limits[i], i) for i, worker in enumerate(recipients)]
        heapq.heapify(excess)
        shares: defaultdict[int, list[TaskState]] = defaultdict(list)
        for task in tasks if recipients else ():
            over, index = excess[0]
            if not only_with_room or over + task.get_nbytes() <= 0:
                heapq.heapreplace(excess, (over + task.get_nbytes(), index))
                shares[index].append(task)
            await self.pause()
        failures: Failures = {}
        # One at a time: they would share this worker's connection and CPU anyway.
        for index, share in shares.items():
            failures |= await self._send(share, recipients[index])
        return failures

    async def _send(self, tasks: list[TaskState], recipient: WorkerState) -> Failures:
        failures: Failures = {}
        batches = list(_batches(tasks))
        while batches and recipient.status == Status.running:
            batch = list(filter(self.is_only_here, batches.pop()))
            who_has = {task.key: [self._worker.address] for task in batch}
            try:
                async with asyncio.timeout(
                    _STALL_SECONDS + sum(t.get_nbytes() for t in batch) / _SLOWEST
                ):
                    failed = batch and await self._scheduler.gather_on_worker(
                        recipient.address, who_has
                    )
            except TimeoutError:
                return failures | {t.key: f"worker {recipient.name} did not take it" for t in tasks}
            # One value that cannot be pickled or unpickled spoils its whole message.
            if failed and len(batch) > 1:
                batches += batch[: len(batch) // 2], batch[len(batch) // 2 :]
            elif failed:
                why = f"it cannot be pickled, or worker {recipient.name} cannot unpickle it"
                failures[batch[0].key] = why
        return failures


def _batches(tasks: Sequence[TaskState]) -> Iterator[list[TaskState]]:
    batch: list[TaskState] = []
    size = 0
    for task in tasks:
        if batch and (len(batch) == KEYS_AT_ONCE or size + task.get_nbytes() > FILE_BYTES):
            yield batch
            batch, size = [], 0
        batch.append(task)
        size += task.get_nbytes()
    yield batch
