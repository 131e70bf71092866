"""A server's API as handlers of its scheduler, and so under the scheduler's TLS."""

import asyncio
import contextlib
import inspect
import logging
import pickle
import sys
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

import cloudpickle
from distributed import Scheduler
from distributed.comm import Comm

from ..client import routing
from ..dask_internals import clients
from ..errors import SlurmPoolError
from ..model.driver import Driver
from ..model.targets import Adapt
from ..server.server import PoolServer
from . import messages
from .messages import About, Ending, News, Seen

# An owner's pool ends when it goes. A client keeps a lasting pool open. An observer does not.
Role = Literal["owner", "client", "observer"]

_KEPT = 1000
_NEWS_SECONDS = 1
_OF_THE_SERVER = ("amend_target", "snapshot", "next_snapshot", "logs", "job_script")


class Messages(logging.Handler):
    """Keeps the package's latest log messages, for drivers to log in their turn."""

    def __init__(self) -> None:
        super().__init__()
        self.kept: deque[tuple[int, int, str]] = deque(maxlen=_KEPT)
        self.count = 0

    def emit(self, record: logging.LogRecord) -> None:
        self.kept.append((self.count, record.levelno, self.format(record)))
        self.count += 1


class Handlers:
    """Serves the drivers of one pool, and knows which are attached."""

    def __init__(
        self,
        server: PoolServer,
        scheduler: Scheduler,
        about: About,
        log: Messages,
        end: Callable[[bool], None],
    ) -> None:
        """`end` is told whether a user asked for it, or else the owner has gone."""
        self.attached: list[Role] = []
        self.driver_came = asyncio.Event()
        self._server, self._scheduler, self._about = server, scheduler, about
        self._log, self._end = log, end
        self._ending: Ending | None = None
        self._ended = asyncio.Event()
        self._calls: dict[str, Callable[..., Any]] = {
            **{name: getattr(server, name) for name in _OF_THE_SERVER},
            "define_kind": self._define_kind,
            "set_target": self._set_target,
            "is_in_use": server.is_in_use,
            "end": end,
        }
        clients.allow_many_clusters(scheduler)
        scheduler.handlers |= {
            messages.CALL: self._call,
            messages.ATTACH: self._attach,
            messages.DASHBOARD: self._carry_dashboard,
        }

    async def say_goodbye(self, text: str) -> None:
        self._ending = Ending(text, self._server.snapshot(), self._server.logs())
        self._ended.set()
        deadline = time.monotonic() + 2 * _NEWS_SECONDS
        while self.attached and time.monotonic() < deadline:
            await asyncio.sleep(0.01)

    def _define_kind(self, name: str, description: object) -> None:
        self._server.define_kind(name, description)
        for kind in self._server.kinds().values():
            routing.protect(kind.resources)

    def _set_target(self, kind: str | None, workers: int | Adapt, changes: dict[str, Any]) -> int:
        """`changes` are the fields of `Driver` that this driver may speak for."""
        follow_path(driver := replace(self._server.driver, **changes))
        return self._server.set_target(kind, workers, driver)

    async def _call(self, request: bytes) -> bytes:
        name, packed, seen = pickle.loads(request)
        try:
            result = self._calls[name](*messages.unpack(packed).values())
            result = await result if inspect.isawaitable(result) else result
        except SlurmPoolError as error:
            result = error
        return bytes(cloudpickle.dumps((result, self._news(seen))))

    async def _attach(self, comm: Comm, role: Role) -> None:
        """A driver asks for news again and again. The connection's end is the driver's."""
        clients.keep_alive_for(comm, 0.75 * self._about.lease_timeout)
        self.attached.append(role)
        if role != "observer":
            self.driver_came.set()
        try:
            await comm.write(pickle.dumps(self._about))
            news = None
            while not (news and news.ending):
                seen: Seen = pickle.loads(await comm.read())
                if news:
                    with contextlib.suppress(TimeoutError):
                        await asyncio.wait_for(self._ended.wait(), _NEWS_SECONDS)
                await comm.write(cloudpickle.dumps(news := self._news(seen)))
        except OSError:
            if role == "owner":
                self._end(False)
        finally:
            self.attached.remove(role)
            await comm.close()

    def _news(self, seen: Seen) -> News:
        log, kinds = self._log, self._server.kinds()
        first = log.count if seen.messages is None else seen.messages
        new = [message for message in list(log.kept) if message[0] >= first]
        after = new[-1][0] + 1 if new else first
        return News(new, after, None if len(kinds) == seen.kinds else kinds, self._ending)

    async def _carry_dashboard(self, comm: Comm) -> None:
        """It listens on loopback only, which a driver on another host cannot reach."""
        bound, port, *_ = self._about.dashboard
        host = "localhost" if bound in ("0.0.0.0", "::") else bound
        await messages.carry(comm, *await asyncio.open_connection(host, port))


def follow_path(driver: Driver) -> None:
    """The scheduler unpickles graphs, so it must be able to import what the driver can."""
    path = [*driver.path, driver.directory]
    sys.path[:] = dict.fromkeys([*path, *sys.path])
