"""The API of a server that is outside the driver, called through its scheduler's handlers."""

import asyncio
import concurrent.futures
import contextlib
import copy
import logging
import pickle
import socket
import threading
from collections.abc import Callable, Collection, Mapping
from typing import Any

from distributed.comm import Comm, connect
from distributed.core import rpc
from distributed.deploy import ProcessInterface

from ..client import routing
from ..dask_internals import clients
from ..errors import SlurmPoolError
from ..model.driver import Driver
from ..model.kinds import Kind
from ..model.snapshot import Snapshot
from ..model.targets import Adapt
from ..model.tunables import COMMAND_TIMEOUT, RETRY_SLOWEST
from ..node.keys import unpack
from ..server.server import JobScript
from ..settings.kinds import as_worker_kind, as_written
from ..tasks import LoopThread, in_thread
from ..ui import links
from . import messages
from .access import Access
from .handlers import Role
from .messages import About, Ending, News, Seen
from .pools import Pool

logger = logging.getLogger("dask_slurmpool")

# A scheduler answers nothing while it reads a large graph.
_CALL_SECONDS = 5 * COMMAND_TIMEOUT
_END_SECONDS = 30
_HUNG_SECONDS = 5


class RemoteScheduler(ProcessInterface):
    """Stands in for `cluster.scheduler`, which Dask's cluster wants to start and close."""

    def __init__(self, address: str) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.address = address


class RemoteServer:
    """Has the calls of `PoolServer`. Any thread may make them, and each waits for its answer.

    A connection stays open for as long as the driver is attached. When it drops, a pool that this
    driver owns ends, and any other is attached to again when it is next used.
    """

    def __init__(
        self, access: Access, pool: Pool, role: Role, speaks_for_driver: bool = False
    ) -> None:
        """If it `speaks_for_driver`, new workers take after this process, as they always do."""
        record = pool.record
        self.name, self.job_name, self.lasting = record.name, record.job_name, record.lasting
        self.security = unpack(record.keys)
        self.is_far = access.is_far
        self._on_end: Callable[[], object] = lambda: None
        self.on_attach: Callable[[], object] = lambda: None
        self._access, self._role, self._speaks_for_driver = access, role, speaks_for_driver
        self._kinds: Mapping[str, Kind] = {}
        self._next_message = 0 if pool.is_new else None
        self._last = Ending("", Snapshot(), {})
        self._attached, self._over = threading.Event(), threading.Event()
        self._leaving = self._has_ended = False
        self._attaching = threading.Lock()
        self._loop = LoopThread()
        try:
            self._attach(pool)
            self._dashboard_port = self._loop.run(self._serve_dashboard())
        except BaseException:
            self._release()
            raise

    @property
    def dashboard(self) -> links.Access:
        bound, port, host, page = self.about.dashboard
        if self._dashboard_port:
            return links.access("127.0.0.1", self._dashboard_port, "", page, self.is_far)
        return links.access(bound, port, host, page, self.about.local_browser)

    @property
    def last_words(self) -> str:
        return self._last.text

    def call_at_end(self, on_end: Callable[[], object]) -> None:
        """If the pool ends unasked."""
        self._on_end = on_end
        if self._has_ended:
            on_end()

    def kinds(self) -> Mapping[str, Kind]:
        return self._kinds

    def define_kind(self, name: str, description: object) -> None:
        checked = as_worker_kind(name, description)
        self._call("define_kind", name, as_written(description) if self.is_far else checked)

    def set_target(self, kind: str | None, workers: int | Adapt, driver: Driver) -> int:
        if self._over.is_set() and not workers:
            return 0  # as Dask's cluster does when it closes
        changes = vars(driver) if self._speaks_for_driver else {}
        return int(self._call("set_target", kind, workers, changes))

    def amend_target(self, target_id: int, bounds: Adapt | None) -> bool:
        return not self._over.is_set() and bool(self._call("amend_target", target_id, bounds))

    def snapshot(self) -> Snapshot:
        """Once the pool has ended or the driver has left it, the last."""
        return self._unless_over("snapshot")  # type: ignore[no-any-return]

    def logs(self) -> dict[str, str]:
        return dict(self._unless_over("logs"))

    async def next_snapshot(self, at_once: bool = False) -> Snapshot:
        return await in_thread(self._call, "next_snapshot", at_once)  # type: ignore[no-any-return]

    def job_script(self, kind: str) -> JobScript:
        return self._call("job_script", kind)  # type: ignore[no-any-return]

    async def is_in_use(self, but_for: Collection[str]) -> bool:
        """Whether `close` would take something from anybody."""
        return self._role == "owner" and await in_thread(self._call, "is_in_use", but_for)

    def require_link(self) -> None:
        """Attach again if the link has dropped. Only the main thread can be sure of a user."""
        if self._attached.is_set():
            return
        may_ask = threading.current_thread() is threading.main_thread()
        with self._attaching:
            if self._over.is_set():
                raise SlurmPoolError(f"The cluster is closed. {self.last_words}".strip())
            if self._attached.is_set():
                return
            if self._access.needs_user and not may_ask:
                raise SlurmPoolError(
                    f"The link to the pool {self.name!r} has dropped. Use the cluster from your "
                    "main thread, or run a cell that does, to log in again."
                )
            self._access.reopen(may_ask)
            pool = self._access.call("find", self.name)
            if pool.is_over or pool.record.job_name != self.job_name:
                gone = f"The pool {self.name!r} has ended, and another has its name."
                self._end(self._last._replace(text=str(pool) if pool.is_over else gone))
                raise SlurmPoolError(self._last.text)
            if pool.state != "running":
                raise SlurmPoolError(str(pool))
            self._attach(pool)
        self.on_attach()

    def shut_down(self) -> None:
        """End the pool, whoever made it."""
        if self._has_ended or (self._leaving and self._role == "owner"):
            return
        if self._leaving:
            raise SlurmPoolError(
                "The cluster is closed, and its pool goes on. To end that, call "
                f"SlurmCluster.from_name({self.name!r}).shutdown()."
            )
        self.require_link()
        self._leaving = True
        self._call("end", True, seconds=_END_SECONDS)
        if not self._over.wait(_END_SECONDS):
            raise SlurmPoolError(
                f"The pool {self.name!r} has not said that it has ended. See `dask-slurmpool list`."
            )

    async def close(self) -> None:
        await in_thread(self.leave)

    def leave(self) -> None:
        """End the pool if this driver owns it, and otherwise only detach."""
        self._leaving = True
        if self._attached.is_set() and not self._has_ended:
            with contextlib.suppress(SlurmPoolError):
                if self._role == "owner":
                    self._end_own_pool()
                else:
                    self._last = self._last._replace(
                        snapshot=self._call("snapshot", seconds=_HUNG_SECONDS)
                    )
        self._release()

    def _end_own_pool(self) -> None:
        with contextlib.suppress(SlurmPoolError):
            self._call("end", False, seconds=_HUNG_SECONDS)
            self._over.wait(_END_SECONDS)
        if not (self._has_ended or self.is_far):  # a server that hangs would keep its nodes
            self._access.call("stop", self.name, True)

    def _release(self) -> None:
        self._attached.clear()
        self._over.set()
        self._loop.close()
        self._access.close()

    def _unless_over(self, part: str) -> Any:
        try:
            return self._call(part)
        except SlurmPoolError:
            if self._over.is_set():
                return getattr(self._last, part)
            raise

    def _call(self, name: str, *arguments: Any, seconds: float = _CALL_SECONDS) -> Any:
        labels = (f"Argument {number} of {name}" for number in range(1, len(arguments) + 1))
        packed = messages.pack(dict(zip(labels, arguments, strict=True)))
        for is_last in (False, True):
            self.require_link()
            try:
                result = self._loop.run(self._ask(name, packed, seconds))
            except TimeoutError:
                raise SlurmPoolError(
                    f"The server of the pool {self.name!r} has not answered for {seconds:g} s. "
                    "`dask-slurmpool stop` ends it."
                ) from None
            except (OSError, concurrent.futures.CancelledError) as error:
                if is_last or self._leaving:
                    raise SlurmPoolError(f"The pool's server was lost: {error!r}") from None
                self._dropped.wait(1)
            else:
                break
        if isinstance(result, SlurmPoolError):
            raise result
        return result

    async def _ask(self, name: str, packed: Mapping[str, bytes], seconds: float) -> Any:
        request = pickle.dumps((name, packed, self._seen()))
        async with asyncio.timeout(seconds):
            answer = await getattr(self._rpc, messages.CALL)(request=request)
        result, news = pickle.loads(answer)
        self._hear(news)
        return result

    def _attach(self, pool: Pool) -> None:
        self.address = self._access.route_to(pool)
        try:
            comm = self._loop.run(self._greet())
        except OSError as error:
            raise SlurmPoolError(f"The pool {self.name!r} cannot be reached: {error}") from None
        self._dropped = threading.Event()
        self._attached.set()
        self._loop.start(self._follow(comm))

    async def _connect(self, handler: str, **arguments: Any) -> Comm:
        comm: Comm = await connect(self.address, **self.security.get_connection_args("client"))
        await comm.write({"op": handler, "reply": False, **arguments})
        return comm

    async def _greet(self) -> Comm:
        comm = await self._connect(messages.ATTACH, role=self._role)
        self.about: About = pickle.loads(await comm.read())
        clients.keep_alive_for(comm, self.about.lease_timeout)
        await self._ask_for_news(comm)
        self._rpc = rpc(self.address, connection_args=self.security.get_connection_args("client"))
        return comm

    async def _follow(self, comm: Comm) -> None:
        ending = None
        calls: Any = self._rpc
        try:
            with contextlib.suppress(OSError):
                while not (ending := (await self._ask_for_news(comm)).ending):
                    pass
        finally:
            self._attached.clear()
            comm.abort()
            for one in calls.comms:
                one.abort()
            await calls.close_rpc()
        if ending or self._role == "owner":
            lost = f"The server of the pool {self.name!r} has gone, or the link to it has dropped."
            self._end(ending or self._last._replace(text=lost))
        elif not self._access.needs_user:
            threading.Thread(target=self._keep_attaching, daemon=True).start()
        self._dropped.set()

    def _keep_attaching(self) -> None:
        """Where it takes no prompt. A `Client` then reconnects by itself."""
        pause = 0.2
        while not (self._over.wait(pause) or self._attached.is_set()):
            with contextlib.suppress(SlurmPoolError):
                self.require_link()
            pause = min(RETRY_SLOWEST, 2 * pause + 1)

    def _end(self, ending: Ending) -> None:
        self._last, self._has_ended = ending, True
        self._over.set()
        if not self._leaving:
            logger.warning("%s", ending.text)
            self._on_end()

    async def _ask_for_news(self, comm: Comm) -> News:
        await comm.write(pickle.dumps(self._seen()))
        self._hear(news := pickle.loads(await comm.read()))
        return news  # type: ignore[no-any-return]

    def _seen(self) -> Seen:
        return Seen(self._next_message, len(self._kinds))

    def _hear(self, news: News) -> None:
        for number, level, text in news.messages:
            if number >= (self._next_message or 0):
                logger.log(level, "%s", text)
        self._next_message = max(self._next_message or 0, news.next_message)
        if news.kinds and len(news.kinds) > len(self._kinds):
            self._kinds = news.kinds
            for kind in news.kinds.values() if self._role != "observer" else ():
                routing.protect(kind.resources)

    async def _serve_dashboard(self) -> int:
        """The port on this host that leads to it. None is needed on the server's own."""
        is_here = not self.is_far and self.about.host == socket.gethostname()
        if is_here or self._role == "observer":
            return 0

        async def carry(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.CancelledError):
                await messages.carry(await self._connect(messages.DASHBOARD), reader, writer)

        try:
            server = await asyncio.start_server(carry, "127.0.0.1", self.about.dashboard[1])
        except OSError:
            server = await asyncio.start_server(carry, "127.0.0.1", 0)
        self._serving = asyncio.create_task(server.serve_forever())
        return int(server.sockets[0].getsockname()[1])


def portable(driver: Driver) -> dict[str, Any]:
    """The fields that mean the same on another computer."""
    config = copy.deepcopy(dict(driver.config))
    for name in ("temporary-directory", "temporary_directory"):
        config.pop(name, None)
    config.get("distributed", {}).pop("dashboard", None)
    return {"config": config, "imports": driver.imports}
