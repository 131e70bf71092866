"""How a cluster opens and closes around its server: our overrides of Dask's cluster."""

import asyncio
import atexit
import contextlib
import logging
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from distributed import Client, SpecCluster
from distributed.core import Status
from distributed.deploy import Cluster
from distributed.utils import Log, Logs

from .client import routing
from .client.connecting import published
from .client.silence import Silence
from .dask_internals import clients, departures, references
from .errors import SlurmPoolError
from .jobqueue import JobQueueBase
from .model.sizes import count
from .remote.proxy import RemoteScheduler, RemoteServer
from .server.server import PoolServer
from .tasks import Tasks, in_thread
from .ui.displays import Displays, pool_dashboard
from .ui.ledger import LedgerView

logger = logging.getLogger("dask_slurmpool")

_LOOK_SECONDS = 1
_silence = Silence()
_open_clusters: "weakref.WeakSet[Lifecycle]" = weakref.WeakSet()


class Lifecycle(JobQueueBase):
    """A Dask cluster whose scheduler belongs to a server, in this process or in another.

    Nothing of ours holds it strongly, so that it can be closed once the user cannot reach it.
    """

    def _begin(self, server: PoolServer | RemoteServer, silence_logs: Any, **dasks: Any) -> None:
        """In place of JobQueueCluster's constructor, which builds a job script and saves keys."""
        self._server, self._tasks = server, Tasks()
        self._opening: asyncio.Task[None] | None = None
        self._displays = Displays(weakref.proxy(self))
        if isinstance(server, RemoteServer):
            scheduler = {"cls": RemoteScheduler, "options": {"address": server.address}}
            dasks["name"] = server.name  # by which the command line knows it
        else:
            scheduler = {"cls": server.settings.scheduler_cls, "options": server.scheduler_options}
        _name_others()
        _silence.set(id(self), silence_logs)
        with self._leaving_on_error():
            SpecCluster.__init__(
                self,
                scheduler=scheduler,
                security=server.security,
                silence_logs=False,
                shutdown_on_close=not self._is_lasting,
                **dasks,
            )

    @contextlib.contextmanager
    def _leaving_on_error(self) -> Iterator[None]:
        """For a constructor that has its server."""
        try:
            yield
        except BaseException:
            _silence.set(id(self), False)
            if hasattr(self, "_loop_runner"):
                self.close()
                self._loop_runner.stop()
            if isinstance(self._server, RemoteServer):
                self._server.leave()
            raise

    def shutdown(self) -> Any:
        """End the pool, even a lasting one, and delete what it has saved. Then close."""
        if self.asynchronous:
            return self._shut_down()
        self._end_pool()
        return self.close()

    @property
    def ledger(self) -> LedgerView:
        """A read-only snapshot of the pool's allocations, nodes and workers."""
        return LedgerView.of(self._server.snapshot())

    @property
    def scheduler_address(self) -> str:
        """Where clients connect. A link that has dropped is opened again first."""
        self._require_link()
        return str(super().scheduler_address)

    def get_client(self) -> Client:
        """The current client if it is this cluster's, and otherwise a new one."""
        self._require_link()
        with contextlib.suppress(ValueError):
            # Dask's own takes any cluster of the same name for this one.
            if (current := Client.current()).cluster is self:
                return current  # type: ignore[no-any-return]
        return Client(self)

    def get_logs(self, cluster: bool = True, scheduler: bool = True, workers: Any = True) -> Any:
        if self.status == Status.closed and not self.asynchronous:  # its loop may have gone
            return self._own_logs(cluster, workers)
        self._require_link()
        return super().get_logs(cluster, scheduler, workers)

    def _require_link(self) -> None:
        if self.status == Status.running and isinstance(self._server, RemoteServer):
            self._server.require_link()

    @property
    def _is_lasting(self) -> bool:
        return isinstance(self._server, RemoteServer) and self._server.lasting

    def _require_open(self) -> None:
        if self.status in (Status.closing, Status.closed):
            why = self._server.last_words if isinstance(self._server, RemoteServer) else ""
            raise SlurmPoolError(f"The cluster is closed. {why}".strip())

    def _end_pool(self) -> None:
        if isinstance(self._server, RemoteServer):
            self._server.shut_down()

    async def _shut_down(self) -> None:
        await in_thread(self._end_pool)
        await self._close()

    async def _start(self) -> None:
        # Ctrl-C must not cut it short: what is half started cannot be closed.
        self._opening = self._opening or asyncio.create_task(self._open())
        await asyncio.shield(self._opening)

    async def _open(self) -> None:
        await super()._start()
        server, address = self._server, self.scheduler.address
        try:
            if isinstance(server, RemoteServer):
                if server.is_far:
                    published.add(address, self.security)
                else:
                    published.borrow(address)
                server.on_attach = self._soon(Lifecycle._follow_workers_again)
                server.call_at_end(self._soon(Lifecycle._close_soon))
                self._displays.open(lambda: server.dashboard)
            else:
                published.add(address, self.security)
                await server.start(self.scheduler, self._soon(Lifecycle._close_soon))
                dashboard = pool_dashboard(self.scheduler, server.snapshot, server.settings)
                self._displays.open(lambda: dashboard.access)
        except BaseException:
            await self._close()
            raise
        _open_clusters.add(self)
        for kind in server.kinds().values():
            routing.protect(kind.resources)
        self._tasks.start(_close_when_abandoned(weakref.ref(self)))
        await server.next_snapshot(at_once=True)

    def _soon(self, method: Callable[["Lifecycle"], None]) -> Callable[[], None]:
        """A function that any thread may call, to have `method` called on the cluster's loop."""
        loop, cluster = self.loop, weakref.ref(self)

        def call() -> None:
            if alive := cluster():
                method(alive)

        return lambda: loop.add_callback(call)

    def _close_soon(self) -> None:
        if self.status == Status.running:
            self._closer = asyncio.create_task(self._close())

    def _follow_workers_again(self) -> None:
        if self.status == Status.running:
            self._tasks.start(clients.subscribe_again(self))

    async def _close(self) -> None:
        if self._opening and self._opening is not asyncio.current_task():
            await asyncio.wait([self._opening])
        try:
            await asyncio.gather(self._tasks.cancel(), self._server.close())
        finally:
            if self.scheduler_comm:
                published.remove(self.scheduler.address)
                # Asking over the network would hang on a scheduler that has closed by itself.
                self.scheduler_comm.terminate = self.scheduler.close
            await super()._close()
            await self._displays.close()
            _silence.set(id(self), False)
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
        return Logs(logs | self._own_logs(cluster, workers))

    def _own_logs(self, cluster: bool, workers: Any) -> Logs:
        logs = Logs()
        if cluster:
            lines = (f"{time.ctime(entry.time)} {entry.text}" for entry in self.ledger.events)
            logs["Cluster"] = Log("\n".join(lines))
        for name, text in self._server.logs().items():
            if workers is True or name in (workers or ()):
                logs[name] = Log(text)
        return logs


def _name_others() -> None:
    """Tell of this process's other pools that hold nodes or wait for them."""
    for other in list(_open_clusters):
        if not other._is_lasting:
            with contextlib.suppress(SlurmPoolError):
                ledger = other.ledger
                if ledger.nodes or ledger.pending:
                    logger.warning(
                        "The pool %r is open too, with %s and %s queued. It is closed once no "
                        "variable or client refers to it, or by its close().",
                        other.name,
                        count(len(ledger.nodes), "node"),
                        count(len(ledger.pending), "job"),
                    )


async def _close_when_abandoned(cluster: "weakref.ref[Lifecycle]") -> None:
    """As when the cell that made it is run again. A lasting pool is only detached from."""
    while not await _close_if_abandoned(cluster):
        await asyncio.sleep(_LOOK_SECONDS)


async def _close_if_abandoned(cluster: "weakref.ref[Lifecycle]") -> bool:
    if (its_clients := references.abandoned_clients(cluster)) is None or not (found := cluster()):
        return False
    try:
        if await found._server.is_in_use([client.id for client in its_clients]):
            return False
    except SlurmPoolError:
        return False
    logger.info("Closing the cluster %r, to which no variable or client refers.", found.name)
    for client in its_clients:
        await client.close()
    found._close_soon()
    return True


@atexit.register
def _detach_at_exit() -> None:
    """Dask closes the others."""
    for cluster in list(_open_clusters):
        if cluster._is_lasting:
            with contextlib.suppress(TimeoutError):
                cluster.close(timeout=10)


clients.shut_down_with(Lifecycle, Lifecycle._shut_down)
