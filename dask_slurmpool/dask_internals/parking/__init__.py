"""Parking: results wait on disk while no worker can hold them.

replicas    a file counts as a replica, so a parked result stays in Dask's "memory" state
folder      where the files are, and who can reach them
saving      workers write what they hold
loading     workers and clients read it
datasets    published datasets that outlive the pool
"""

import asyncio
import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Literal

import cloudpickle
from dask.typing import Key
from distributed import Scheduler

from ...model.events import Post
from ...model.kinds import Kind
from ...model.parking import Parked
from ...node import parking, plugin
from ...tasks import Tasks, Yielder, unexpected
from ..rerouting import Rerouting
from .folder import Folder, NoAnswer, candidates
from .loading import Loader
from .replicas import ParkedReplicas
from .saving import Saver

_CHORE_SECONDS = 0.5
# A node whose data would take longer than this to park gets the speed measured.
_WORTH_MEASURING_SECONDS = 2


class Parking:
    """The parts of parking, wired to one scheduler, and their background work."""

    def __init__(
        self,
        scheduler: Scheduler,
        directory: str | Literal[False] | None,
        rerouting: Rerouting,
        kinds: Callable[[], Mapping[str, Kind]],
        cost_of: Callable[[Key], float],
        post: Post,
    ) -> None:
        """`directory` is the setting `park_directory`."""
        self.replicas = ParkedReplicas(scheduler)
        self.folder = Folder(scheduler, [] if directory is False else candidates(directory), post)
        self.saver = Saver(self.folder, self.replicas, cost_of)
        self.loader = Loader(scheduler, self.folder, self.replicas, rerouting, kinds, post)
        self.restored: set[Key] = set()  # names of datasets that an earlier pool had saved
        self.seconds = 0.0  # that the fullest node would take to park all that it holds
        self._scheduler, self._post, self._tasks = scheduler, post, Tasks()
        self._checking: asyncio.Task[None] | None = None
        scheduler.worker_plugins[plugin.PoolPlugin.name] = _pickled_plugin()
        if directory is not False:
            self._tasks.start(self.folder.remove_abandoned())
            self._tasks.start(self._tidy_regularly())
            self._tasks.start(self._estimate_regularly(check_early=bool(directory)))

    @property
    def possible(self) -> bool:
        return not self.folder.trouble

    @property
    def parked(self) -> Parked:
        return Parked(len(self.replicas.places), self.replicas.bytes, self.folder.path)

    async def close(self, seconds: float) -> None:
        """Remove the folder. After `seconds`, that goes on in a thread or falls to a later pool."""
        await self._tasks.cancel()
        with contextlib.suppress(OSError, NoAnswer):
            async with asyncio.timeout(seconds):
                await self.folder.remove()

    async def _tidy_regularly(self) -> None:
        while True:
            await asyncio.sleep(_CHORE_SECONDS)
            try:
                async with self.saver.files_stay:
                    await self.saver.tidy()
            except Exception as error:
                self._post(unexpected(error, "deleting parked results"))

    async def _estimate_regularly(self, check_early: bool) -> None:
        """A folder that the user chose is checked as soon as there is a worker."""
        while True:
            await asyncio.sleep(_CHORE_SECONDS * (1 + len(self._scheduler.workers) / 100))
            seconds: Counter[str] = Counter()
            pause = Yielder()
            for worker in list(self._scheduler.workers.values()):
                seconds[worker.host] += self.saver.seconds_for(worker.nbytes, len(worker.has_what))  # type: ignore[assignment]
                await pause()
            self.seconds = max(seconds.values(), default=0) * self.possible
            measure = self.saver.speed is None and self.seconds > _WORTH_MEASURING_SECONDS
            idle = self._checking is None or self._checking.done()
            if (measure or check_early) and idle and self._scheduler.running:
                worker, check_early = next(iter(self._scheduler.running)), False
                self._checking = self._tasks.start(self.saver.check(worker, measure))


@functools.cache
def _pickled_plugin() -> bytes:
    """With its code, since a worker's image need not have this package."""
    for module in (parking, plugin):
        cloudpickle.register_pickle_by_value(module)
    try:
        return cloudpickle.dumps(plugin.PoolPlugin())  # type: ignore[no-any-return]
    finally:
        for module in (parking, plugin):
            cloudpickle.unregister_pickle_by_value(module)
