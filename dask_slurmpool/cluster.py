"""`SlurmCluster`: the interface over the server's API."""

import abc
import contextlib
import math
from collections.abc import Iterator, Mapping
from concurrent.futures import Executor
from functools import partial
from typing import Any, Self

from distributed import Adaptive as DaskAdaptive
from distributed.core import Status
from distributed.utils import NoOpAwaitable

from .client import adaptive, routing
from .client.environment import capture
from .client.waiting import Wait
from .errors import SettingsError, nearest
from .lifecycle import Lifecycle
from .model.driver import Driver
from .model.kinds import Kind
from .model.targets import Adapt, Budget
from .model.tunables import MOST_WORKERS
from .remote.placement import Call, attach, open_server
from .server.server import PoolServer
from .settings import job_class, values
from .settings.kinds import WorkerKind
from .ui.progress import progress
from .ui.report import Report


class SlurmCluster(Lifecycle):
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
    server, server_directives
        Where the scheduler runs: "driver", "login", "job" or "auto"; and the options of that job.
    shutdown_on_close, no_client_timeout
        False makes a lasting pool, found again by its `name`; and how long that goes on unused.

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
        call, self._driver = Call.of(name, settings, config_name), capture(Driver())
        self.shared_temp_directory = call.arguments.shared_temp_directory
        self._adapt_options: dict[str | None, dict[str, Any]] = {}
        self._server = server = open_server(call, self._driver) or _in_driver(call, self._driver)
        if call.arguments.n_workers:
            with self._leaving_on_error():
                self._set_target(self._kind(None).name, call.arguments.n_workers)
        self._begin(
            server, call.arguments.silence_logs, asynchronous=asynchronous, loop=loop, name=name
        )

    @classmethod
    def from_name(
        cls,
        name: str,
        *,
        site: str | None = None,
        python: Any = None,
        asynchronous: bool = False,
        loop: Any = None,
    ) -> Self:
        """Attach to the pool of that name, from any host that has its home folder or its `site`.

        A lasting pool that has ended by itself and has saved datasets is started again. It then
        takes nodes as work comes, up to as many workers as it had.
        """
        arguments = Call.of(name, {"site": site, "python": python}, cls.config_name).arguments
        self = cls.__new__(cls)
        self._driver, self._adapt_options, self.shared_temp_directory = Driver(), {}, None
        server = attach(name, arguments)
        self._begin(server, arguments.silence_logs, asynchronous=asynchronous, loop=loop)
        return self

    def add_kind(self, name: str, kind: WorkerKind | dict[str, Any]) -> None:
        """Add a kind of worker. It has none until it is scaled, or `adapt()` covers every kind."""
        self._require_open()
        self._server.define_kind(name, kind)
        for known in self._server.kinds().values():
            routing.protect(known.resources)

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
        is_detached = self._is_lasting and self.status == Status.closed
        if values.read("The number of workers", number, whole) or is_detached:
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
        return self._server.job_name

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

    async def _is_over(self, wait: Wait) -> bool:
        return wait.is_over(await self._server.next_snapshot(at_once=wait.began is None))

    async def _wait_for_workers(
        self, n_workers: int = 0, timeout: float | None = None, kind: str | None = None
    ) -> None:
        await self._start()
        wait = Wait(n_workers, kind, timeout)
        while not await self._is_over(wait):
            pass


def _in_driver(call: Call, driver: Driver) -> PoolServer:
    settings = call.settings()
    kinds, server = settings.first_kinds(), PoolServer(settings, driver)
    for kind in kinds:
        server.add_kind(kind)
    return server


class SLURMCluster(SlurmCluster, abc.ABC):
    """`SlurmCluster` under dask-jobqueue's name, for code that looks at the name of the class."""

    @classmethod
    def __subclasshook__(cls, other: type) -> Any:
        # To `isinstance`, the two names are one class.
        return True if cls is SLURMCluster and issubclass(other, SlurmCluster) else NotImplemented
