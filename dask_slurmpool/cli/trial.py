"""One short job, held as a pool would hold it, for `doctor` to try things in."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass

from distributed.comm import get_address_host

from ..errors import JobRefusedError
from ..launch.launchers import Launcher
from ..launch.script import login_shell
from ..model import events
from ..model.ledger import Node, Request
from ..server.backends import site_backends
from ..server.jobs import JobManager
from ..server.leases import LeaseServer
from ..server.scheduler import primary_address, routes_to
from ..settings.cluster import Settings
from ..shell.base import Process, Reply, run
from ..slurm.site import Unavailable
from ..tasks import Tasks


@dataclass(frozen=True)
class NodeShell:
    """The job's node, as one launcher reaches it."""

    launcher: Launcher
    job_id: str
    node: Node

    async def start(self, argv: Sequence[str]) -> Process:
        return await self.launcher.start(self.job_id, self.node, argv, False)

    async def close(self) -> None:
        await self.launcher.forget(self.node.key)

    async def run(self, settings: Settings, script: str) -> Reply:
        return await run(self, login_shell(settings), script + "\0")


@dataclass(frozen=True)
class Trial:
    job_id: str
    node: Node
    route: str  # the address at which the node found this host
    shells: list[NodeShell]


class _Leases(LeaseServer):
    async def open_towards(self, settings: Settings) -> None:
        """Listen wherever a scheduler with these settings could be found."""
        contact = settings.scheduler_options.get("contact_address")
        if settings.site == "local":
            self.routes = [host := "127.0.0.1"]
        else:
            host = "0.0.0.0"
            self.routes = [get_address_host(contact)] if contact else routes_to(primary_address())
        await self.open(host, settings.lease_port)

    def free_port(self) -> None:
        """Keep the leases that are taken. Behind a firewall, a cluster needs this very port."""
        assert self._server
        self._server.close()


@contextlib.asynccontextmanager
async def trial(
    settings: Settings, patience: float, on_queued: Callable[[str], None]
) -> AsyncIterator[Trial]:
    """Raises `LaunchError` if the job ran and found no way back, and otherwise as a pool does."""
    leases, tasks = _Leases(settings.lease_timeout), Tasks()
    site, launchers, login = site_backends(settings, leases)
    news: asyncio.Queue[events.Event] = asyncio.Queue()
    clerk = JobManager(site, leases, news.put_nowait, settings.start_timeout)
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(login.close)
        stack.push_async_callback(leases.close)
        await leases.open_towards(settings)
        # If Slurm does not hear the cancellation, the lease ends the job.
        stack.enter_context(contextlib.suppress(Unavailable))
        stack.push_async_callback(site.close)
        stack.push_async_callback(tasks.cancel)
        await site.open(clerk.query_soon)
        kind = settings.first_kinds()[0]
        clerk.submit(0, Request(kind, 1, kind.size))
        tasks.start(clerk.run())
        granted = await _grant(news, patience, on_queued)
        leases.free_port()
        shells = [NodeShell(launcher, granted.job_id, granted.nodes[0]) for launcher in launchers]
        for shell in shells:
            stack.push_async_callback(shell.close)
        yield Trial(granted.job_id, granted.nodes[0], leases.routes[0], shells)


async def _grant(
    news: asyncio.Queue[events.Event], patience: float, on_queued: Callable[[str], None]
) -> events.Granted:
    reason = ""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(patience):
            while True:
                match event := await news.get():
                    case events.Granted():
                        return event
                    case events.Refused():
                        raise event.error
                    case events.Ended(fault=fault):
                        raise (
                            fault.error
                            if fault
                            else JobRefusedError(f"The job ended: {event.why}.")
                        )
                    case events.Queued() if event.reason not in ("", reason):
                        on_queued(reason := event.reason)
    raise TimeoutError(
        f"No node came within {patience:g} s{reason and f' ({reason})'}. "
        "Give a longer --wait, or a --queue that is less busy."
    )
