"""The real reconciler, planner, job manager and shutdown, around a simulated site and scheduler."""

import asyncio
import inspect
import itertools
import math
from types import SimpleNamespace

from dask_slurmpool.model.sizes import Size
from dask_slurmpool.model.tunables import OWN_MEMORY
from dask_slurmpool.server.backends import Backends
from dask_slurmpool.server.inbox import Inbox
from dask_slurmpool.server.jobs import JobManager
from dask_slurmpool.server.preflight import Preflight
from dask_slurmpool.server.reconciler import Reconciler
from dask_slurmpool.server.server import pool_config
from dask_slurmpool.settings.cluster import Settings
from dask_slurmpool.shell.local import LocalShell

from .clock import VirtualLoop
from .slurm import Leases, Slurm
from .workers import Agents, Files, Work

GIB = 2**30
KINDS = {
    "small": {"cores": 1, "memory": "2GiB"},
    "large": {"cores": 8, "memory": "40GiB", "imports": ["json"]},
}
WITH_GPUS = {**KINDS, "gpu": {"cores": 4, "memory": "8GiB", "gpus": 1, "queue": "gpu"}}

# The calls that cross from the pool's own code to a backend, or back.
EDGES = [
    (backend, method)
    for backend, methods in {
        "slurm": "survey vacancies submit query progress describe time_limits protect_lease "
        "failed_before_start cancel cancel_all close",
        "leases": "grant silences",
        "agents": "prepare start_agent stop_agent start_workers stop_worker retime leave "
        "leave_all have_left close",
        "work": "observe load state_of drain refuse remove_workers remove_leftovers blame fail",
        "jobs": "submit release allocations query_soon keep_fresh",
    }.items()
    for method in methods.split()
]


class Simulation:
    def __init__(
        self,
        kinds,
        nodes=8,
        size=(16, 64 * GIB, 0),
        walltime=math.inf,
        loop=None,
        shared=False,
        **more,
    ):
        self.loop = loop or VirtualLoop()
        settings = Settings.read({"site": "ssh://simulated", "kinds": kinds, **more})
        self.inbox, self.leases, self.files = Inbox(), Leases(), Files()
        post = self.post = self.inbox.post
        self.slurm = Slurm(
            self.leases, nodes, Size(*size).plus(Size(memory=OWN_MEMORY)), walltime, shared
        )
        self.work = Work(post)
        self.agents = Agents(post, self.work)
        self.slurm.on_end = self.agents.job_ended
        # Through lambdas, so that `spoil` reaches these too.
        self.jobs = JobManager(
            self.slurm, self.leases, post, settings.start_timeout, lambda: self.agents.have_left()
        )
        preflight = Preflight(self.slurm, lambda kind: self.agents.prepare(kind), post)
        context = SimpleNamespace(settings=settings)
        self.backends = Backends(
            context,
            self.leases,
            self.slurm,
            LocalShell(),
            self.jobs,
            self.agents,
            preflight,
            self.files,
        )
        self.reconciler = Reconciler(pool_config(settings), self.inbox, self.backends, self.work)
        for kind in settings.first_kinds():
            self.inbox.add_kind(kind)
        self._task = self.loop.create_task(self._serve())

    async def _serve(self):
        self.backends.tasks.start(self.jobs.run())
        try:
            await self.reconciler.run()
        finally:
            await self.backends.close()

    @property
    def ledger(self):
        return self.reconciler.snapshot

    @property
    def closed(self):
        return self._task.done()

    def target(self, kind, workers):
        """With None, for every kind."""
        self.inbox.set_target(kind, workers)

    def do(self, action, *arguments):
        """Call something that needs the running loop."""
        self.loop.call_soon(action, *arguments)

    def spoil(self, backend, method, times=1):
        """Its next calls raise an error that no code expects."""
        owner = getattr(self, backend)
        real, left = getattr(owner, method), itertools.count(times, -1)

        def spoilt(*arguments, **keywords):
            if next(left) > 0:
                raise ZeroDivisionError(f"{backend}.{method}")
            return real(*arguments, **keywords)

        async def awaited(*arguments, **keywords):
            return await spoilt(*arguments, **keywords)

        setattr(owner, method, awaited if inspect.iscoroutinefunction(real) else spoilt)

    def run(self, seconds):
        self.loop.run_until_complete(asyncio.sleep(seconds))
        if self.closed and not self._task.cancelled():
            self._task.result()

    def running(self):
        return {name: kind.running for name, kind in self.ledger.kinds.items()}

    def calls(self, name=None, since=0):
        """When Slurm was called."""
        return [at for at, what in self.slurm.calls if at > since and name in (None, what)]

    def close_pool(self):
        self._task.cancel()
        self.loop.run_until_complete(asyncio.wait([self._task]))

    def close(self):
        self.close_pool()
        for task in (tasks := asyncio.all_tasks(self.loop)):
            task.cancel()
        if tasks:
            self.loop.run_until_complete(asyncio.wait(tasks))
        self.loop.close()
