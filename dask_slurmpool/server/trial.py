"""One short job, held by a pool's own backends, for `doctor` to try things in."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable

from distributed import Scheduler
from distributed.utils import silence_logging_cmgr

from ..errors import JobRefusedError
from ..launch.script import login_shell
from ..model.driver import Driver
from ..model.events import Event, JobEnded, JobGranted, JobQueued, JobRefused
from ..model.kinds import Kind
from ..model.ledger import Request
from ..model.offers import NodeClass
from ..planning.offers import capacity_of, offer, suits
from ..settings.cluster import Settings
from ..shell.base import Reply, ShellError, finish
from ..slurm.site import Unavailable
from .backends import Backends
from .scheduler import scheduler_address, scheduler_arguments


class Trial:
    """A job that has been granted. Its calls take and return plain data."""

    def __init__(self, backends: Backends, granted: JobGranted) -> None:
        self.job_id, self.node = granted.job_id, granted.nodes[0]
        self.route = backends.leases.routes[0]  # at which the node found this host
        self._launchers = {
            launcher.name: launcher for launcher in backends.context.launchers.chosen
        }
        self.launchers = list(self._launchers)
        self._site = backends.site

    async def check_size(self, kind: Kind) -> None:
        """Raises `NoRoomError` if the site has no node that could hold a worker of that kind."""
        with contextlib.suppress(Unavailable):
            offer(kind, await self._site.survey(kind))

    def holds(self, kind: Kind) -> bool:
        return suits(kind, capacity_of(self.node, None), self.node.gpu_types)

    async def run(self, launcher: str, settings: Settings, script: str) -> Reply:
        """Run a script in a login shell on the node. A failed launch has the status 255."""
        try:
            chosen, argv = self._launchers[launcher], login_shell(settings)
            return await finish(
                await chosen.start(self.job_id, self.node, argv, False), script + "\0"
            )
        except ShellError as error:
            return Reply(255, "", str(error))

    async def close(self) -> None:
        for launcher in self._launchers.values():
            await launcher.forget(self.node.key)


@contextlib.asynccontextmanager
async def trial(
    settings: Settings, timeout: float, on_queued: Callable[[str], None]
) -> AsyncIterator[Trial]:
    """Raises `LaunchError` if the job ran and found no way back, and otherwise as a pool does."""
    options, security = scheduler_arguments(settings)
    news: asyncio.Queue[Event] = asyncio.Queue()
    backends = Backends.of(settings, security, Driver(), news.put_nowait)
    # Only to learn where it listens: the cluster that `doctor` starts later needs its port.
    options |= {"dashboard_address": "127.0.0.1:0", "dashboard": False}
    with silence_logging_cmgr(logging.ERROR):
        async with Scheduler(**options) as scheduler:
            address = scheduler_address(scheduler)
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(backends.close)
        await backends.open(address)
        backends.jobs.submit(1, await _request(backends, settings))
        job = Trial(backends, await _grant(news, timeout, on_queued))
        stack.push_async_callback(job.close)
        backends.leases.stop_listening()  # behind a firewall, that cluster needs this port too
        yield job


async def _request(backends: Backends, settings: Settings) -> Request:
    """For one worker, or for a whole node if the settings insist."""
    kind = settings.first_kinds()[0]
    classes: tuple[NodeClass, ...] = ()
    with contextlib.suppress(Unavailable):
        classes = await backends.site.survey(kind)
    nodes = offer(kind, classes)
    whole = bool(settings.exclusive if kind.exclusive is None else kind.exclusive)
    size = nodes.expected if whole else kind.size.rounded_up()
    return Request(kind, 1, size, whole=whole, memory=nodes.memory)


async def _grant(
    news: asyncio.Queue[Event], timeout: float, on_queued: Callable[[str], None]
) -> JobGranted:
    reason = ""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            while True:
                match event := await news.get():
                    case JobGranted():
                        return event
                    case JobRefused():
                        raise event.error
                    case JobEnded(fault=fault):
                        raise (
                            fault.error
                            if fault
                            else JobRefusedError(f"The job ended: {event.why}.")
                        )
                    case JobQueued() if event.reason not in ("", reason):
                        on_queued(reason := event.reason)
    raise TimeoutError(
        f"No node came within {timeout:g} s{reason and f' ({reason})'}. "
        "Give a longer --wait, or a --queue that is less busy."
    )
