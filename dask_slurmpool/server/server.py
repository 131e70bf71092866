"""The server's API. Apart from `start`, each call takes and returns plain data.

Those that are not coroutines may come from any thread.
"""

import asyncio
import dataclasses
import os
import shlex
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from dask.typing import Key
from distributed import Scheduler

from ..dask_internals import clients
from ..dask_internals.check import check_private_parts
from ..dask_internals.parking.datasets import Saved
from ..dask_internals.parking.folder import candidates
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
        self.job_name = settings.pool_name
        self._scheduler: Scheduler | None = None
        self._backends = Backends.of(settings, self.security, driver, self._inbox.post)
        self._reconciler: Reconciler | None = None
        self._work: Workload | None = None
        self._tasks = Tasks()
        self._closing: asyncio.Task[None] | None = None

    async def start(self, scheduler: Scheduler, on_end: Callable[[], object]) -> None:
        """`on_end` is called if the pool has to close unasked."""
        settings, inbox, self._scheduler = self._settings, self._inbox, scheduler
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

    @property
    def settings(self) -> Settings:
        return self._settings

    @property
    def driver(self) -> Driver:
        """The process that new workers take after."""
        return self._backends.context.driver

    def addresses(self) -> tuple[str, int, list[str]]:
        """The scheduler's protocol and port, and the addresses at which a client may find it."""
        assert self._scheduler
        address = scheduler_address(self._scheduler, for_nodes=False)
        return address.protocol, address.port, address.routes

    async def is_in_use(self, but_for: Collection[str]) -> bool:
        """Whether it has tasks or results, or any client besides those with these ids."""
        assert self._scheduler
        return clients.has_work(self._scheduler) or bool(
            clients.of_users(self._scheduler).difference(but_for)
        )

    def kinds(self) -> Mapping[str, Kind]:
        """The user's own, without the sizes that the pool has made of them."""
        return {name: kind for name, kind in self._inbox.targets.kinds.items() if not kind.base}

    def add_kind(self, kind: Kind) -> None:
        self._inbox.add_kind(kind)

    def define_kind(self, name: str, description: object) -> None:
        """Add a kind from a `WorkerKind` or its fields, with the pool's settings as defaults."""
        kind, known = self._settings.kind(name, description), self.kinds()
        # The code that made a lasting pool is run again to attach to it.
        repeated = kind.name in known and vars(known[kind.name]) == vars(kind)
        if self._settings.shutdown_on_close or not repeated:
            self.add_kind(kind)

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

    def busy_at(self) -> float:
        """When a task last ran or waited for a worker on its way, on the snapshots' clock."""
        return self._reconciler.busy_at if self._reconciler else 0

    def unfinished_tasks(self) -> int:
        assert self._scheduler
        return clients.unfinished_tasks(self._scheduler)

    def parked_beside(self) -> Path:
        """The folder in which the pool has its own for parked results, or would make it."""
        if folder := self.snapshot().parked.folder:
            return Path(folder).parent
        places = candidates(self._settings.park_directory or None)
        return next((one for one in places if os.access(one.parent, os.W_OK)), places[-1]).parent

    async def save_datasets(self, folder: Path) -> Saved:
        """The finished published ones. Call it before `close`, which takes the workers away."""
        assert self._work
        return await self._work.save_datasets(folder)

    async def restore_datasets(self, folder: Path) -> list[Key]:
        assert self._work
        return await self._work.restore_datasets(folder)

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
