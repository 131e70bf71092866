"""The drains that are under way, and the workers that their data may go to."""

import asyncio
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from itertools import islice

from dask.typing import Key
from distributed import Scheduler
from distributed.collections import LRU
from distributed.core import Status
from distributed.scheduler import WorkerState
from toolz import groupby

from ..model.events import DataLost, DrainFailed, Event, Post, WorkerDrained, WorkerKept
from ..model.kinds import Kind, kind_name
from ..model.sizes import listed
from ..tasks import Tasks, unexpected
from .departures import REMEMBERED
from .draining import WorkerDrain, is_irreplaceable
from .handover import Handover
from .history import History
from .parking import Parking
from .parking.saving import Failures

_RECIPIENTS = 64


class Drains:
    """Runs one `WorkerDrain` for each leaving worker, and posts how it ended."""

    def __init__(
        self,
        scheduler: Scheduler,
        parking: Parking,
        history: History,
        kinds: Callable[[], Mapping[str, Kind]],
        by_kind: Mapping[str, Collection[WorkerState]],
        post: Post,
    ) -> None:
        self.leaving: LRU[str, None] = LRU(REMEMBERED)  # names of all that were drained
        self.not_saved = parking.folder.trouble  # why a result last could not be
        self._scheduler, self._parking, self._history = scheduler, parking, history
        self._kinds, self._by_kind, self._post = kinds, by_kind, post
        self._running: dict[str, asyncio.Task[None]] = {}
        self._immovable: LRU[str, Sequence[Key]] = LRU(REMEMBERED)  # by worker
        self._tasks = Tasks()

    def __contains__(self, name: object) -> bool:
        return name in self._running

    def start(self, name: str, at_once: bool, deadline: float) -> None:
        self.leaving[name] = None
        if earlier := self._running.pop(name, None):
            earlier.cancel()
        self._running[name] = self._tasks.start(self._drain(name, at_once, deadline))

    def is_pinned(self, worker: WorkerState) -> bool:
        keys = self._immovable[name] if (name := str(worker.name)) in self._immovable else ()
        tasks = filter(None, map(self._scheduler.tasks.get, keys))
        return is_irreplaceable(self._scheduler, worker) or any(
            task.who_has == {worker} for task in tasks
        )

    async def stop(self) -> None:
        await self._tasks.cancel()

    async def _drain(self, name: str, at_once: bool, deadline: float) -> None:
        scheduler = self._scheduler
        outcome: Event = WorkerDrained(name)
        try:
            if worker := scheduler.workers.get(scheduler.aliases.get(name, "")):
                recipients = partial(self._recipients, kind_name(name))
                handover = Handover(scheduler, worker, self._parking, recipients)
                is_pinned = partial(self.is_pinned, worker)
                drain = WorkerDrain(scheduler, worker, handover, is_pinned, self._report)
                if stuck := await drain.run(at_once, deadline):
                    self._immovable[name] = list(stuck)
                    del self.leaving[name]
                    outcome = WorkerKept(name)
                elif asyncio.get_running_loop().time() >= deadline:
                    self._history.ended([name], at_walltime=not at_once)
        except Exception as error:
            outcome = DrainFailed(name, unexpected(error, "a drain").text)
        del self._running[name]
        self._post(outcome)

    def _report(self, failures: Failures) -> None:
        for why, keys in groupby(failures.get, failures).items():
            self.not_saved = why
            self._post(DataLost(f"Could not save {listed(keys)}: {why}."))

    def _recipients(self, name: str, only_alike: bool) -> list[WorkerState]:
        """Workers of the same kind, or else of the same image, or else any."""
        kinds = self._kinds()
        alike = [kind.name for kind in kinds.values() if kind.reads_data_of(kinds[name])]
        for names in ([name], alike, [] if only_alike else list(self._by_kind)):
            workers = (worker for kind in names for worker in self._by_kind[kind])
            staying = (w for w in workers if w.status == Status.running and w.name not in self)
            if recipients := list(islice(staying, _RECIPIENTS)):
                return recipients
        return []
