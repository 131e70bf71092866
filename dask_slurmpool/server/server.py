"""The server's API. Apart from `start`, each call takes and returns plain data.

Those that are not coroutines may come from any thread.
"""

import asyncio
import dataclasses
import shlex
from collections.abc import Callable, Mapping
from typing import NamedTuple

from distributed import Scheduler

from ..dask_internals.check import check_private_parts
from ..dask_internals.workload import Workload
from ..model.driver import Driver
from ..model.kinds import Kind
from ..model.ledger import Node, Request
from ..model.snapshot import Snapshot
from ..model.state import PoolConfig
from ..model.targets import Adapt
from ..model.tunables import RETRANSMIT_DELAY
from ..planning.offers import group_size
from ..settings.arguments import DASK_WORKER
from ..settings.cluster import Settings
from ..settings.directives import spell
from ..slurm.options import job_options
from ..tasks import Tasks
from .backends import Backends
from .inbox import Inbox
from .reconciler import Reconciler
from .scheduler import scheduler_address, scheduler_arguments


class JobScript(NamedTuple):
    """What the pool would run for one kind, for people to read."""

    header: str
    script: str


class PoolServer:
    """One pool: its targets, the recovery loop and the backends, around a Dask scheduler."""

    def __init__(self, settings: Settings, driver: Driver) -> None:
        check_private_parts()
        self.scheduler_options, self.security = scheduler_arguments(settings)
        self._settings, self._inbox = settings, Inbox()
        self._backends = Backends.of(settings, self.security, driver, self._inbox.post)
        self._reconciler: Reconciler | None = None
        self._work: Workload | None = None
        self._tasks = Tasks()
        self._closing: asyncio.Task[None] | None = None

    async def start(self, scheduler: Scheduler, on_end: Callable[[], object]) -> None:
        """`on_end` is called if the pool has to close unasked."""
        settings, inbox = self._settings, self._inbox
        await self._backends.open(scheduler_address(scheduler))

        async def end() -> None:
            await self.close()
            on_end()

        has_crash_reports = settings.worker_command == DASK_WORKER
        longest_cut = settings.lease_timeout + RETRANSMIT_DELAY
        self._work = Workload(
            scheduler,
            inbox.post,
            inbox.wake,
            end,
            has_crash_reports,
            longest_cut,
            settings.park_directory,
        )
        self._reconciler = Reconciler(pool_config(settings), inbox, self._backends, self._work)
        running = self._tasks.start(self._reconciler.run())
        running.add_done_callback(lambda task: task.cancelled() or on_end())

    def kinds(self) -> Mapping[str, Kind]:
        """The user's own, without the sizes that the pool has made of them."""
        return {name: kind for name, kind in self._inbox.targets.kinds.items() if not kind.base}

    def add_kind(self, kind: Kind) -> None:
        self._inbox.add_kind(kind)

    def set_target(self, kind: str | None, workers: int | Adapt, driver: Driver) -> int:
        """For one kind, or for all, later ones included. Returns the target's id."""
        self._backends.context.driver = driver
        return self._inbox.set_target(kind, workers)

    def amend_target(self, target_id: int, bounds: Adapt | None) -> bool:
        """Change it for the kinds that still follow it, and return whether any does.

        With None they stop adapting, and keep the workers that they have.
        """
        return self._inbox.amend_target(target_id, bounds or self.snapshot().live)

    def snapshot(self) -> Snapshot:
        return self._reconciler.snapshot if self._reconciler else Snapshot()

    async def next_snapshot(self, at_once: bool = False) -> Snapshot:
        """One that reflects every earlier call. Raises once the pool is closed."""
        assert self._reconciler
        return await self._reconciler.next_snapshot(at_once)

    def logs(self) -> dict[str, str]:
        """Those that Dask cannot fetch: of agents, and of workers that have died."""
        return self._backends.context.logs.beyond_dask()

    def job_script(self, kind: str) -> JobScript:
        settings, backends, chosen = self._settings, self._backends, self.kinds()[kind]
        exclusive = settings.exclusive if chosen.exclusive is None else chosen.exclusive
        nodes = settings.nodes_per_allocation
        whole = nodes > 1 if exclusive is None else exclusive
        request = Request(chosen, nodes, group_size(chosen), whole=whole)
        options = job_options(request, settings)
        lease = backends.leases.script("TOKEN")
        return JobScript(
            "\n".join(f"#SBATCH {shlex.join(spell(*option))}" for option in options.items()),
            f"# For each allocation:\n{backends.site.script(request, lease)}\n\n"
            + backends.agents.describe(chosen, Node("NODE", request.expected), lease),
        )

    async def close(self) -> None:
        self._closing = self._closing or asyncio.create_task(self._close())
        await asyncio.shield(self._closing)

    async def _close(self) -> None:
        try:
            await self._tasks.cancel()
            if self._work:
                await self._work.stop()
        finally:
            await self._backends.close()


def pool_config(settings: Settings) -> PoolConfig:
    derived = {
        "shares_nodes": not settings.over_rest,
        "local": settings.site == "local",
        "hidden_resources": bool(settings.job_script_prologue)
        or settings.worker_command != DASK_WORKER,
    }
    names = {field.name for field in dataclasses.fields(PoolConfig)} - derived.keys()
    return PoolConfig(**{name: getattr(settings, name) for name in names} | derived)
