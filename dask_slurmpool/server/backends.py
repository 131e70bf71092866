"""Wire up all that reaches Slurm and the nodes, for a cluster and for `doctor` alike."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from distributed.security import Security

from ..launch.agent import LaunchContext
from ..launch.agents import Agents
from ..launch.launchers import Launchers, LocalLauncher, SrunLauncher, SshLauncher
from ..launch.logs import Logs
from ..model.driver import Driver
from ..model.events import JobGotNotice, Post
from ..model.tunables import CLOSE_TIMEOUT, RETRANSMIT_DELAY
from ..settings.cluster import Settings
from ..shell.base import Shell
from ..shell.local import LocalShell
from ..shell.ssh import SshShell, keepalive_for
from ..shell.ssh_config import address
from ..slurm.client import SlurmClient
from ..slurm.commands import CommandSite
from ..slurm.local import LocalSite
from ..slurm.rest import RestSite
from ..slurm.rest_client import RestClient
from ..slurm.site import Site, Unavailable
from ..tasks import Tasks
from .jobs import JobManager
from .keys import pack
from .leases import LeaseServer
from .open_files import OpenFiles
from .preflight import Preflight
from .scheduler import SchedulerAddress

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Backends:
    """What the reconciler acts through, besides the scheduler."""

    context: LaunchContext
    leases: LeaseServer
    site: Site
    login: Shell  # on the host that has Slurm's commands
    jobs: JobManager
    agents: Agents
    preflight: Preflight
    files: OpenFiles
    tasks: Tasks = field(default_factory=Tasks)

    @classmethod
    def of(cls, settings: Settings, security: Security, driver: Driver, post: Post) -> "Backends":
        leases = LeaseServer(settings.lease_timeout, lambda number: post(JobGotNotice(number)))
        site, launchers, login = _site_and_launchers(settings, leases)
        logs = Logs(settings.log_directory, settings.pool_name)
        keys = pack(security, "worker")
        context = LaunchContext(settings, launchers, leases, logs, post, keys, driver)
        agents = Agents(context, login)
        jobs = JobManager(site, leases, post, settings.start_timeout, agents.have_left)
        preflight = Preflight(site, agents.prepare, post)
        return cls(context, leases, site, login, jobs, agents, preflight, OpenFiles())

    async def open(self, scheduler: SchedulerAddress) -> None:
        """Offer leases wherever the scheduler can be reached, and log in to the site."""
        self.context.scheduler = scheduler.protocol, scheduler.port
        await self.leases.open(scheduler.bound, self.context.settings.lease_port, scheduler.routes)
        await self.site.open(self.jobs.query_soon)
        self.tasks.start(self.jobs.run())

    async def close(self) -> None:
        """In this order, within one deadline. A step that fails keeps no later one from running."""
        clock = asyncio.get_running_loop().time
        deadline = clock() + CLOSE_TIMEOUT

        async def attempt(step: Callable[[], Awaitable[None]], seconds: float) -> str | None:
            try:
                async with asyncio.timeout(seconds):
                    await step()
            except (Unavailable, TimeoutError) as error:
                return str(error) or "timed out"
            except Exception as error:
                logger.exception("Closing the pool met an unexpected error, and went on")
                return repr(error)
            return None

        for step in (self.tasks.cancel, self.preflight.stop, self.agents.leave_all):
            await attempt(step, CLOSE_TIMEOUT / 3)
        trouble = await attempt(self.jobs.close, deadline - clock())
        # Without its lease, a job that Slurm did not cancel ends itself, and needs no salloc.
        for step in (self.leases.close, self.site.close, self.agents.close, self.login.close):
            await attempt(step, max(1, deadline - clock()))
        self.files.claim(0)
        if trouble:
            logger.warning(
                "Slurm did not cancel the jobs named %s, so they will end themselves: %s",
                self.context.settings.pool_name,
                trouble,
            )


def _site_and_launchers(settings: Settings, leases: LeaseServer) -> tuple[Site, Launchers, Shell]:
    """The site, its launchers, and a shell on its login host."""
    if settings.site == "local":
        return LocalSite(), Launchers([LocalLauncher()]), LocalShell()
    host, options = address(settings.site or "")
    # A login must outlast any network cut that its job does.
    keepalive = keepalive_for(settings.lease_timeout + RETRANSMIT_DELAY)
    if settings.site and settings.over_rest:
        options.pop("port", None)
        site = RestSite(RestClient(settings.site, settings.token), settings)
        return site, Launchers([SshLauncher(None, **options, **keepalive)]), LocalShell()
    login = SshShell([host], **options, **keepalive) if host else None
    slurm = SlurmClient(login or LocalShell(), settings)
    ssh, srun = SshLauncher(login, **keepalive), SrunLauncher(slurm)
    chosen = [one for one in (ssh, srun) if settings.launcher in ("auto", one.name)]
    launchers = Launchers(chosen, spare=None if srun in chosen else srun)
    return CommandSite(slurm, settings, leases), launchers, slurm.shell
