"""`SlurmCluster`: the interface over the server's API, and our overrides of Dask's cluster."""

import abc
import asyncio
import contextlib
import math
import time
import weakref
from collections.abc import Iterator, Mapping
from concurrent.futures import Executor
from functools import partial
from typing import Any

from distributed import Adaptive as DaskAdaptive
from distributed import SpecCluster
from distributed.core import Status
from distributed.deploy import Cluster
from distributed.utils import Log, Logs, NoOpAwaitable

from .client import adaptive, routing
from .client.connecting import published
from .client.environment import capture
from .client.waiting import Wait
from .dask_internals import departures
from .errors import SettingsError, SlurmPoolError, nearest
from .jobqueue import JobQueueBase
from .model.driver import Driver
from .model.kinds import Kind
from .model.targets import Adapt, Budget
from .model.tunables import MOST_WORKERS
from .server.server import PoolServer
from .settings import job_class, values
from .settings.cluster import Settings
from .settings.kinds import WorkerKind
from .tasks import Tasks
from .ui.displays import Displays
from .ui.ledger import LedgerView
from .ui.progress import progress
from .ui.report import Report

_open_clusters: "weakref.WeakSet[SlurmCluster]" = weakref.WeakSet()


class SlurmCluster(JobQueueBase):
    """A Dask cluster on a pool of Slurm nodes, which it takes whole or in part and gives back.

    It takes the arguments of `dask_jobqueue.SLURMCluster`, the fields of `WorkerKind` as defaults
    for every kind, and those below. Each can also be set under `jobqueue.slurmpool` in Dask's
    configuration; docs/settings.md has them all.

    Parameters
    ----------
    kinds
        Name to `WorkerKind`, or to a dict of its fields.
    max_nodes, nodes_per_allocation
        The cap on nodes held or queued, and the nodes in one Slurm job.
    idle_timeout
        How long an adaptive pool keeps an empty node.
    renew
        Whether an allocation that is in use is replaced before its walltime ends.
    lease_timeout
        How soon an allocation ends itself once the driver's host is gone.
    exclusive
        "auto" takes a whole node only where workers fill most of it. True always does, and False
        asks for one job for each group of `processes` workers.
    launcher, submit
        "ssh", "srun" or "auto"; "salloc", "sbatch" or "auto".
    site
        "local", "ssh://user@login" or the URL of slurmrestd. By default, this host's Slurm.
    job_id
        An allocation that you already have. It is used too, and never cancelled.

    Examples
    --------
    >>> with SlurmCluster(cores=4, processes=1, memory="16GiB", account="proj") as cluster:
    ...     cluster.scale(32)
    ...     client = cluster.get_client()
    """

    def __init__(
        self,
        n_workers: int | None = None,
        job_cls: type | None = None,
        loop: Any = None,
        security: Any = None,
        shared_temp_directory: Any = None,
        silence_logs: int | str | None = None,
        name: str | None = None,
        asynchronous: bool = False,
        dashboard_address: None = None,
        host: None = None,
        scheduler_options: Mapping[str, Any] | None = None,
        scheduler_cls: Any = None,
        interface: str | None = None,
        protocol: str | None = None,
        config_name: str | None = None,
        **settings: Any,
    ) -> None:
        # The order above is dask-jobqueue's.
        self._refuse_overrides()
        if job_cls is not None:
            self.job_cls = job_cls
        if config_name is None:
            config_name = job_class.read(self.job_cls).config_name or self.config_name
        settings |= {
            "n_workers": n_workers,
            "job_cls": self.job_cls,
            "security": security,
            "shared_temp_directory": shared_temp_directory,
            "silence_logs": silence_logs,
            "dashboard_address": dashboard_address,
            "host": host,
            "scheduler_options": scheduler_options,
            "scheduler_cls": scheduler_cls,
            "interface": interface,
            "protocol": protocol,
        }
        self._settings = checked = Settings.read(settings, config_name)
        self.shared_temp_directory = checked.shared_temp_directory
        kinds = checked.first_kinds()
        self._driver = capture(Driver())
        self._server = PoolServer(checked, self._driver)
        self._adapt_options: dict[str | None, dict[str, Any]] = {}
        self._tasks = Tasks()
        self._opening: asyncio.Task[None] | None = None
        self._displays = Displays(self)
        for kind in kinds:
            self._server.add_kind(kind)
        if checked.n_workers:
            self._set_target(kinds[0].name, checked.n_workers)
        try:
            # Not JobQueueCluster's own, which builds a job script and writes the keys to disk.
            SpecCluster.__init__(
                self,
                scheduler={"cls": checked.scheduler_cls, "options": self._server.scheduler_options},
                security=self._server.security,
                silence_logs=checked.silence_logs,
                asynchronous=asynchronous,
                loop=loop,
                name=name,
            )
        except BaseException:
            if hasattr(self, "_loop_runner"):
                self.close()
                self._loop_runner.stop()
            raise

    def add_kind(self, name: str, kind: WorkerKind | dict[str, Any]) -> None:
        """Add a kind of worker. It has none until it is scaled, or `adapt()` covers every kind."""
        self._require_open()
        added = self._settings.kind(name, kind)
        self._server.add_kind(added)
        routing.protect(added.resources)

    def scale(
        self,
        n: int | None = None,
        jobs: int = 0,
        memory: str | int | None = None,
        cores: int | None = None,
        *,
        kind: str | None = None,
    ) -> Any:
        """Have exactly `n` workers of a kind, by default the first. Returns at once.

        `jobs`, `memory` and `cores` count in groups of `processes` workers, as in dask-jobqueue.
        Workers that go finish their tasks and hand over their data; at zero they go at once.
        """
        chosen, whole = self._kind(kind), values.whole(0, MOST_WORKERS)
        enough = Budget(
            0,
            values.read("cores", cores or 0, values.whole(0, 10**9)),
            values.read("memory", memory or 0, values.size),
        ).takes(chosen)
        groups = max(math.ceil(enough / chosen.group), values.read("jobs", jobs or 0, whole))
        number = max(0 if n is None else values.read("n", n, whole), groups * chosen.group)
        if values.read("The number of workers", number, whole):
            self._require_open()
        self._set_target(chosen.name, number)
        return NoOpAwaitable() if self.asynchronous else None

    scale_up = scale

    def adapt(
        self,
        Adaptive: type[DaskAdaptive] = DaskAdaptive,
        *,
        kind: str | None = None,
        **options: Any,
    ) -> adaptive.Adaptation:
        """Scale with the work: one kind, or every kind within shared bounds.

        Takes `minimum` and `maximum`, each also with `_jobs`, `_cores` or `_memory` after it;
        `interval`, `wait_count` and `target_duration`. As in Dask, later calls remember them.
        """
        self._require_open()
        first = self._kind(kind)
        custom = {} if Adaptive is DaskAdaptive else adaptive.take_unknown(options)
        options = self._adapt_options.get(kind, {}) | options
        bounds = adaptive.read(options, first)
        self._adapt_options[kind] = options
        least, most = bounds.minimum.takes(first), bounds.maximum.buys(first)
        for_all = Adaptive is DaskAdaptive and kind is None
        target = self._set_target(None if for_all else first.name, bounds)
        amend = partial(self._server.amend_target, target)
        if Adaptive is not DaskAdaptive:
            own = Adaptive(self, interval=0, minimum=least, maximum=most, **custom)
            self.loop.add_callback(self._tasks.start, adaptive.follow(own, bounds, amend))
        self._adaptive = adaptive.Adaptation(least, most, partial(amend, None))
        return self._adaptive

    def wait_for_workers(
        self, n_workers: int, timeout: float | str | None = None, *, kind: str | None = None
    ) -> Any:
        """Wait until `n_workers` run, of one kind or of all. Raises if they never can."""
        number = values.read("n_workers", n_workers, values.whole(1, MOST_WORKERS))
        seconds = values.read("timeout", timeout, values.seconds(0)) if timeout else None
        name = None if kind is None else self._kind(kind).name
        self._require_open()
        if self.asynchronous:
            return self._wait_for_workers(number, seconds, name)
        wait = Wait(number, name, seconds)
        with progress(lambda: self.ledger, number, name) as draw:
            while not self.sync(self._is_over, wait):
                draw()
        return None

    @contextlib.contextmanager
    def on(self, kind: str) -> Iterator[None]:
        """Run on that kind whatever is submitted, computed or persisted in this block.

        Delayed values, arrays and bags that are built in it keep the kind afterwards.
        """
        with routing.on(self._kind(kind).name):
            yield

    def get_executor(self, kind: str | None = None) -> Executor:
        """A `concurrent.futures.Executor` whose calls run on that kind."""
        resources = {self._kind(kind).name: 1}
        return self.get_client().get_executor(resources=resources, pure=False)  # type: ignore[no-any-return]

    @property
    def ledger(self) -> LedgerView:
        """A read-only snapshot of the pool's allocations, nodes and workers."""
        return LedgerView.of(self._server.snapshot())

    def report(self) -> Report:
        """What was billed, booked and used, and the settings that would have done."""
        return Report.of(self._server.snapshot())

    def job_script(self, kind: str | None = None) -> str:
        """The commands that the pool runs to get a node and to start an agent there."""
        return self._server.job_script(self._kind(kind).name).script

    @property
    def job_header(self) -> str:
        """The options of the first kind's jobs, as `#SBATCH` lines."""
        return self._server.job_script(self._kind(None).name).header

    @property
    def job_name(self) -> str:
        """The name of each of this cluster's Slurm jobs."""
        return self._settings.pool_name

    @property
    def dashboard_link(self) -> str:
        """The dashboard's address: behind JupyterHub, through its proxy."""
        return self._displays.access.link

    @property
    def plan(self) -> set[str]:
        return {worker.name for worker in self.ledger.workers}

    requested = plan

    @property
    def _supports_scaling(self) -> bool:
        return True

    def _repr_html_(self, cluster_status: str | None = None) -> str:
        return self._displays.html()

    def _widget(self) -> Any:
        return self._displays.widget()

    def _kind(self, name: str | None) -> Kind:
        kinds = self._server.kinds()
        if name is None:
            return next(iter(kinds.values()))
        if not isinstance(name, str) or name not in kinds:
            known = ", ".join(map(repr, kinds))
            raise SettingsError(
                f"There is no kind {name!r}. The kinds are {known}.{nearest(name, kinds)}"
            )
        return kinds[name]

    def _set_target(self, kind: str | None, workers: int | Adapt) -> int:
        if workers:
            self._driver = capture(self._driver)
        return self._server.set_target(kind, workers, self._driver)

    def _require_open(self) -> None:
        if self.status in (Status.closing, Status.closed):
            raise SlurmPoolError("The cluster is closed.")

    async def _is_over(self, wait: Wait) -> bool:
        return wait.is_over(await self._server.next_snapshot(at_once=wait.began is None))

    async def _wait_for_workers(
        self, n_workers: int = 0, timeout: float | None = None, kind: str | None = None
    ) -> None:
        await self._start()
        wait = Wait(n_workers, kind, timeout)
        while not await self._is_over(wait):
            pass

    async def _start(self) -> None:
        # Ctrl-C must not cut it short: what is half started cannot be closed.
        self._opening = self._opening or asyncio.create_task(self._open())
        await asyncio.shield(self._opening)

    async def _open(self) -> None:
        await super()._start()
        try:
            published.add(self.scheduler_address, self.security)
            await self._server.start(self.scheduler, self._close_soon)
        except BaseException:
            await self._close()
            raise
        _open_clusters.add(self)
        for kind in self._server.kinds().values():
            routing.protect(kind.resources)
        self._displays.open(self.scheduler, self._settings)
        await self._server.next_snapshot(at_once=True)

    def _close_soon(self) -> None:
        if self.status == Status.running:
            self._closer = asyncio.create_task(self._close())

    async def _close(self) -> None:
        if self._opening and self._opening is not asyncio.current_task():
            await asyncio.wait([self._opening])
        address = self.scheduler_address
        try:
            await asyncio.gather(self._tasks.cancel(), self._server.close())
        finally:
            if self.scheduler_comm:
                published.remove(address)
                # Asking over the network would hang on a scheduler that has closed by itself.
                self.scheduler_comm.terminate = self.scheduler.close
            await super()._close()
            await self._displays.close()
            departures.free_broken_comms()
            _open_clusters.discard(self)
            if not _open_clusters:
                routing.restore()

    def _update_worker_status(self, op: str, msg: Any) -> None:
        # Not SpecCluster's, which has timers for lost workers. The recovery loop replaces them.
        Cluster._update_worker_status(self, op, msg)

    async def _get_logs(
        self, cluster: bool = True, scheduler: bool = True, workers: Any = True
    ) -> Logs:
        is_open = self.status == Status.running
        logs: Logs = await super()._get_logs(False, scheduler and is_open, is_open and workers)
        if cluster:
            lines = (f"{time.ctime(entry.time)} {entry.text}" for entry in self.ledger.events)
            logs["Cluster"] = Log("\n".join(lines))
        for name, text in self._server.logs().items():
            if workers is True or name in (workers or ()):
                logs[name] = Log(text)
        return logs


class SLURMCluster(SlurmCluster, abc.ABC):
    """`SlurmCluster` under dask-jobqueue's name, for code that looks at the name of the class."""

    @classmethod
    def __subclasshook__(cls, other: type) -> Any:
        # To `isinstance`, the two names are one class.
        return True if cls is SLURMCluster and issubclass(other, SlurmCluster) else NotImplemented
