"""Put a pool together around a running scheduler, and take it apart again."""

import asyncio
import contextlib
import logging
import shlex
from collections.abc import Awaitable, Callable
from dataclasses import replace

from distributed import Scheduler
from distributed.comm import get_address_host_port, parse_address
from distributed.security import Security

from ..dask_internals.workload import Workload
from ..launch import script
from ..launch.agent import LaunchContext
from ..launch.agents import Agents
from ..launch.logs import Logs
from ..model.driver import Driver
from ..model.kinds import Kind
from ..model.ledger import Node, Request
from ..model.tunables import CLOSE_TIMEOUT
from ..settings.arguments import DASK_WORKER
from ..settings.cluster import Settings
from ..settings.directives import spell
from ..slurm.options import job_options
from ..slurm.site import Unavailable
from ..tasks import Tasks
from . import keys
from .backends import site_backends
from .jobs import JobManager
from .leases import LeaseServer
from .open_files import OpenFiles
from .preflight import Preflight
from .reconciler import Inbox, Reconciler
from .scheduler import routes_to
from .state import Backends

logger = logging.getLogger(__name__)


class PoolServer:
    def __init__(self, settings: Settings, security: Security, driver: Driver) -> None:
        self._settings = settings
        self.inbox = Inbox()
        self.logs = Logs(settings.log_directory, settings.pool_name)
        self._leases = LeaseServer(settings.lease_timeout)
        self._site, launchers, self._login = site_backends(settings, self._leases)
        packed = keys.pack(security, "worker")
        self.context = LaunchContext(
            settings, launchers, self._leases, self.logs, self.inbox.post, ("", 0), packed, driver
        )
        self._tasks = Tasks()
        self._edges: Backends | None = None
        self._closing: asyncio.Task[None] | None = None

    async def open(self, scheduler: Scheduler, on_end: Callable[[], object]) -> Reconciler:
        """`on_end` is called if the pool has to close unasked."""
        settings, post = self._settings, self.inbox.post
        await self._listen(scheduler)
        agents = Agents(self.context, self._login)
        clerk = JobManager(self._site, self._leases, post, settings.start_timeout, agents.have_left)
        await self._site.open(clerk.query_soon)

        async def end() -> None:
            await self.close()
            on_end()

        has_crash_reports = settings.worker_command == DASK_WORKER
        self.work = Workload(scheduler, post, self.inbox.wake, end, has_crash_reports)
        preflight = Preflight(self._site, agents.prepare, post)
        self._edges = Backends(clerk, preflight, agents, self.work, OpenFiles())
        pool = Reconciler(settings, self.inbox, self._edges)
        for work in (pool.run(), clerk.run()):
            # With either of them dead, nodes would be paid for and never given back.
            self._tasks.start(work).add_done_callback(lambda task: task.cancelled() or on_end())
        return pool

    async def close(self) -> None:
        self._closing = self._closing or asyncio.create_task(self._close())
        await asyncio.shield(self._closing)

    def job_script(self, kind: Kind) -> str:
        request = self._sample_request(kind)
        lease = self._leases.script("TOKEN")
        # Variables may hold secrets, and this text gets pasted into bug reports.
        driver = replace(self.context.driver, environment={})
        node = Node("NODE", request.expected)
        on_node = script.agent_script(self._settings, kind.software, driver, "JOB", node, lease)
        shell, gpus = script.agent_shell(self._settings, kind.software), kind.software.uses_gpus
        launches = "\n# or else\n".join(
            shlex.join(launcher.argv("JOB", node, shell, gpus))
            for launcher in self.context.launchers
        )
        return (
            f"# For each allocation:\n{self._site.script(request, lease)}\n\n"
            f"# On each of its nodes:\n{launches}\n\n"
            f"# Its input, which also carries the driver's environment, `env`, the keys and the\n"
            f"# agent:\n{on_node}\n"
        )

    def job_header(self, kind: Kind) -> str:
        options = job_options(self._sample_request(kind), self._settings, ask_memory=True)
        return "\n".join(f"#SBATCH {shlex.join(spell(*option))}" for option in options.items())

    def _sample_request(self, kind: Kind) -> Request:
        return Request(kind, self._settings.nodes_per_allocation, kind.size.times(kind.group))

    async def _listen(self, scheduler: Scheduler) -> None:
        """Offer leases wherever the scheduler can be reached."""
        bound, _ = get_address_host_port(scheduler.listen_address)
        contact = scheduler.contact_address or scheduler.address
        host, port = get_address_host_port(contact)
        anywhere = bound in ("", "0.0.0.0", "::")
        self._leases.routes = (
            routes_to(host) if anywhere and not scheduler.contact_address else [host]
        )
        self.context.scheduler = (parse_address(contact)[0], port)
        await self._leases.open(bound or "0.0.0.0", self._settings.lease_port)

    async def _close(self) -> None:
        """Stop deciding, end the agents, end the jobs, cancel what is left, and drop the leases."""
        await self._tasks.cancel()
        endings: list[Awaitable[None]] = [self._site.close()]
        if edges := self._edges:
            await edges.work.stop()
            await edges.agents.flush()
            edges.agents.leave_all()
            await edges.agents.have_left()
            endings += [edges.preflight.stop(), edges.agents.close()]
            await edges.clerk.give_back_all()
        try:
            async with asyncio.timeout(CLOSE_TIMEOUT):
                for result in await asyncio.gather(*endings, return_exceptions=True):
                    if isinstance(result, Exception):
                        raise result
        except (Unavailable, TimeoutError) as error:
            logger.warning(
                "Slurm or a node did not answer (%s). The jobs named %s will end themselves.",
                str(error) or "timed out",
                self._settings.pool_name,
            )
        finally:
            await self._leases.close()
            with contextlib.suppress(OSError):
                await self._login.close()
