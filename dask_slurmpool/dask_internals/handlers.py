"""Calls that clients make to the scheduler: `scatter`, `Environ`, and two of our own."""

import asyncio
import contextlib
import math
import pickle
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping
from typing import Any

import dask.config
from dask.utils import parse_timedelta
from distributed import Environ, Scheduler, SchedulerPlugin

from ..errors import SlurmPoolError
from ..model.driver import Driver
from ..model.kinds import kind_name
from ..model.snapshot import KindStatus, Snapshot
from .placement import Placement

# In the scheduler's metadata, so that a client can tell that these calls are there.
IS_POOL = "slurmpool"
# Stands for all of a kind's workers, where Dask takes a list of workers.
OF_KIND = "kind://"

_POLL_SECONDS = 0.02

Refresh = Callable[[Driver | None, Mapping[str, str]], Awaitable[Collection[str]]]


class Handlers(SchedulerPlugin):
    """Adds them to the scheduler. A `scatter` that waits for a worker counts as a task."""

    name = "slurmpool-handlers"

    def __init__(
        self,
        scheduler: Scheduler,
        placement: Placement,
        next_round: Callable[[], Awaitable[Snapshot]],
        refresh: Refresh,
    ) -> None:
        self._scheduler, self._placement = scheduler, placement
        self._next_round, self._refresh = next_round, refresh
        self._waits: defaultdict[str, list[list[SlurmPoolError]]] = defaultdict(list)
        self._dasks = dict(scheduler.handlers)
        scheduler.handlers |= {
            "scatter": self._scatter,
            "ncores_running": self._threads_of_running,
            "replicate": self._replicate,
            "register_nanny_plugin": self._register_nanny_plugin,
            "slurmpool_threads": self._most_threads,
            "slurmpool_refresh": self._refresh_agents,
        }
        scheduler.add_plugin(self)
        self.restart(scheduler)

    def restart(self, scheduler: Scheduler) -> None:
        scheduler.set_metadata([IS_POOL], True)

    def awaits_worker(self, kind: str) -> bool:
        return bool(self._waits.get(kind))

    def fail(self, kind: str, error: SlurmPoolError) -> None:
        for errors in self._waits.get(kind, ()):
            errors.append(error)

    async def _scatter(
        self, workers: Any = None, broadcast: Any = False, timeout: float = 2, **more: Any
    ) -> Any:
        async with self._workers(workers, bool(broadcast), timeout) as chosen:
            scatter = self._dasks["scatter"]
            return await scatter(workers=chosen, broadcast=broadcast, timeout=timeout, **more)

    async def _threads_of_running(self, workers: Any = None) -> Any:
        """A client that scatters straight to the workers asks this."""
        async with self._workers(workers, False, _default_timeout()) as chosen:
            return self._dasks["ncores_running"](workers=chosen)

    async def _replicate(self, workers: Any = None, **more: Any) -> Any:
        if kind := _kind_in(workers):
            workers = [worker.address for worker in self._placement.workers_for(kind)]
        return await self._dasks["replicate"](workers=workers, **more)

    async def _most_threads(self, kind: str | None) -> int:
        await self._next_round()
        routes = self._placement.routes
        kinds = [kind] if kind else routes.threads.keys() - routes.reserved
        return sum(routes.threads.get(name, 0) for name in kinds)

    async def _register_nanny_plugin(self, comm: Any, plugin: bytes, **more: Any) -> Any:
        """Libraries read variables as they are imported, so new ones need new agents."""
        answers = await self._dasks["register_nanny_plugin"](comm, plugin=plugin, **more)
        found = None
        with contextlib.suppress(Exception):  # only nodes need to have a plugin's class
            found = pickle.loads(plugin)
        if isinstance(found, Environ) and plugin in self._scheduler.nanny_plugins.values():
            await self._relaunch(None, found.environ, 4 * _default_timeout(), wait=True)
        return answers

    async def _refresh_agents(self, driver: bytes, timeout: float, wait: bool) -> None:
        await self._relaunch(pickle.loads(driver), {}, timeout, wait)

    async def _relaunch(
        self, driver: Driver | None, variables: Mapping[str, str], timeout: float, wait: bool
    ) -> None:
        """After Dask's restart, whose workers were forked from the agents that there were."""
        workers = self._scheduler.workers
        before = {worker.name: worker for worker in workers.values()}
        had = Counter(map(kind_name, before))

        def is_back(kind: str, status: KindStatus) -> bool:
            if status.failure and status.blocked_by:
                raise status.blocked_by
            return not wait or len(self._placement.workers_for(kind)) >= min(
                had[kind], status.wanted
            )

        try:
            async with asyncio.timeout(timeout):
                names = await self._refresh(driver, variables)
                ending = {before[name] for name in names if name in before}
                while names:
                    await asyncio.sleep(5 * _POLL_SECONDS)
                    kinds = (await self._next_round()).kinds
                    back = [is_back(kind, kinds[kind]) for kind in set(map(kind_name, names))]
                    if all(back) and ending.isdisjoint(workers.values()):
                        return
        except TimeoutError:
            raise TimeoutError(f"The new agents' workers did not start in {timeout} s.") from None

    @contextlib.asynccontextmanager
    async def _workers(self, given: Any, broadcast: bool, timeout: float) -> AsyncIterator[Any]:
        """The addresses that data may go to, once there is one."""
        if (kind := _kind_in(given)) is None and given is not None:
            yield given
            return
        placement, errors = self._placement, list[SlurmPoolError]()
        if not placement.workers_for(kind):
            await self._next_round()
        waits = self._waits[name := kind or placement.routes.default or ""]
        waits.append(errors)
        try:
            clock = asyncio.get_running_loop().time
            deadline = clock() + timeout
            while not (workers := placement.workers_for(kind)):
                # Dask's own timeout is too short for Slurm's queue.
                coming = placement.routes.threads.get(name) and timeout == _default_timeout()
                if errors:
                    raise errors[0]
                if clock() > (math.inf if coming else deadline):
                    raise TimeoutError(f"No worker of kind {name!r} came to take the data.")
                await asyncio.sleep(_POLL_SECONDS)
            if broadcast and kind is None:
                kinds = placement.routes.kinds
                sizes = {other for other in kinds if kinds[other].base}
                workers = {w for w in self._scheduler.running if kind_name(w.name) not in sizes}
            yield [worker.address for worker in workers]
        finally:
            waits[:] = [other for other in waits if other is not errors]


def _kind_in(workers: Any) -> str | None:
    first = str(workers[0]) if isinstance(workers, list | tuple) and workers else ""
    return first.removeprefix(OF_KIND) if first.startswith(OF_KIND) else None


def _default_timeout() -> float:
    return float(parse_timedelta(dask.config.get("distributed.comm.timeouts.connect")))
