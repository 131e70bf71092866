"""The process of a server that is outside its driver."""

import asyncio
import contextlib
import dataclasses
import logging
import math
import os
import signal
import socket
import sys
import time
from typing import Any, NamedTuple

import dask.config
from distributed.utils import import_term

from .. import errors
from ..client import routing
from ..client.connecting import published
from ..client.silence import Silence
from ..dask_internals import clients
from ..errors import SlurmPoolError
from ..model.targets import UNLIMITED, Adapt
from ..model.tunables import QUERY_SLOWEST
from ..server.keys import pack
from ..server.server import PoolServer
from ..slurm.server_job import ServerJob
from ..slurm.site import Unavailable
from ..tasks import Tasks
from ..ui.displays import pool_dashboard
from ..ui.view import duration
from . import records, saving
from .handlers import Handlers, Messages, follow_path
from .messages import About
from .records import Record
from .starting import START, CannotSubmit, Start

logger = logging.getLogger("dask_slurmpool")

_WATCH_SECONDS = 1
# A job's server ends this long before its walltime, or a quarter of it, to have time to save.
_WALLTIME_MARGIN = 600
# How long saving may take where nothing else sets a limit.
_SAVE_SECONDS = 3600


class End(NamedTuple):
    """Why the server ends, and what becomes of the pool's published datasets."""

    reason: str
    save_within: float = 0  # with none, those that an earlier server saved stay as they are
    delete: bool = False


class StandaloneServer:
    """Runs one pool from the claim of its record until that record says how it ended."""

    def __init__(self, record: Record) -> None:
        self._record = record.of_this_process()
        self._end: asyncio.Future[End] = asyncio.get_running_loop().create_future()
        self._log, self._tasks, self._silence = Messages(), Tasks(), Silence()
        self._writing = asyncio.Lock()

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            end = End(f"its server got {number.name}", _SAVE_SECONDS)
            loop.add_signal_handler(number, self._finish, end)
        async with contextlib.AsyncExitStack() as stack:
            try:
                await self._open(stack)
            except (SlurmPoolError, CannotSubmit) as error:
                await self._write(error=(type(error).__name__, str(error)))
            except Exception as error:
                logger.exception("The server could not start")
                text = f"The pool's server could not start: {error!r}"
                await self._write(error=(errors.LaunchError.__name__, text))
            else:
                await self._close(await self._end)

    async def _open(self, stack: contextlib.AsyncExitStack) -> None:
        record = self._record
        start = self._start = Start.read(record)
        if not record.lasting:  # it holds the driver's variables, and is not needed again
            (record.folder / START).unlink()
        self._take_over(start)
        settings = self._settings = start.settings()
        self._silence.set(record.job_name, settings.silence_logs)
        in_job = record.server == "job"
        if in_job and (words := await ServerJob(settings).refusal_of(start.kinds[0])):
            raise CannotSubmit(words)
        server = self._server = PoolServer(settings, start.driver)
        for kind in start.kinds:
            server.add_kind(kind)
            routing.protect(kind.resources)
        cls = settings.scheduler_cls
        scheduler = (import_term(cls) if isinstance(cls, str) else cls)(**server.scheduler_options)
        self._scheduler = await stack.enter_async_context(scheduler)
        stack.push_async_callback(server.close)
        stack.push_async_callback(self._tasks.cancel)
        await server.start(scheduler, lambda: self._finish(End("its scheduler was closed")))
        published.add(scheduler.address, server.security)
        stack.callback(published.remove, scheduler.address)
        about = About(
            socket.gethostname(),
            pool_dashboard(scheduler, server.snapshot, settings).place,
            settings.lease_timeout,
            settings.site is not None,
        )
        self._handlers = Handlers(server, scheduler, about, self._log, self._asked)
        self._record = await saving.restore(server, self._record)
        for name, most in start.workers.items():
            server.set_target(name, Adapt(maximum=UNLIMITED._replace(workers=most)), start.driver)
        await server.next_snapshot(at_once=True)
        protocol, port, addresses = server.addresses()
        keys = pack(server.security, "client")
        await self._write(
            phase="running", protocol=protocol, addresses=addresses, port=port, keys=keys
        )
        self._tasks.start(self._watch_record())
        self._tasks.start(self._watch_clients() if record.lasting else self._wait_for_owner())
        if in_job:
            self._tasks.start(self._watch_walltime())

    def _take_over(self, start: Start) -> None:
        """Be, for the scheduler, what the driver's own process would have been."""
        with contextlib.suppress(OSError):
            os.chdir(start.driver.directory)
        follow_path(start.driver)
        dask.config.update(dask.config.config, start.driver.config)
        printer = logging.StreamHandler()
        printer.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        logger.handlers = [printer, self._log]
        logger.propagate = False
        logger.setLevel(min(logging.INFO, start.log_level))

    def _finish(self, end: End) -> None:
        if not self._end.done():
            self._end.set_result(end)

    def _asked(self, shut_down: bool) -> None:
        self._finish(End("it was shut down", delete=True) if shut_down else End("its driver left"))

    async def _close(self, end: End) -> None:
        await self._write(phase="ending", reason=end.reason)
        is_named = self._record.name != self._record.job_name
        if end.save_within and is_named and records.is_current(self._record):
            self._keep_start()
            self._record = await saving.save(self._server, self._record, end.save_within)
            await self._write()
        await self._server.close()
        await self._tasks.cancel()
        published.remove(self._scheduler.address)
        saved = () if end.delete else self._record.saved
        await self._write(phase="ended", saved=saved, keys=None)
        logger.info("%s", text := saving.ending(self._record))
        is_forgotten = end.delete or not (saved or self._record.lasting)
        if is_forgotten and records.is_current(self._record):
            await asyncio.to_thread(saving.delete, self._record)
            await asyncio.to_thread(records.remove, self._record)
        await self._handlers.say_goodbye(text)

    def _keep_start(self) -> None:
        """For `from_name`, whose pool takes nodes only once it is asked for something."""
        kinds, declared = self._server.snapshot().kinds, self._server.kinds()
        most = {
            name: kind.maximum if kind.adaptive else kind.wanted for name, kind in kinds.items()
        }
        workers = {name: max(1, most.get(name, 0)) for name in declared}
        every = tuple(declared.values())
        start = dataclasses.replace(
            self._start, driver=self._server.driver, kinds=every, workers=workers
        )
        with contextlib.suppress(OSError):
            if self._record.lasting:
                start.write(self._record)

    async def _write(self, **changes: Any) -> None:
        since = time.time() if "phase" in changes else self._record.since
        parked_in = self._server.snapshot().parked.folder if "error" not in changes else None
        self._record = dataclasses.replace(
            self._record, since=since, parked_in=parked_in or "", **changes
        )
        try:
            async with self._writing:
                if await asyncio.to_thread(records.is_current, self._record):
                    await asyncio.to_thread(records.write, self._record)
        except (OSError, SlurmPoolError) as error:  # the nodes must be released all the same
            if changes.get("phase") == "running":
                raise
            logger.error("The pool's record cannot be written: %s", error)

    async def _watch_record(self) -> None:
        while True:
            with contextlib.suppress(OSError, SlurmPoolError):
                if end := await asyncio.to_thread(_look_at, self._record):
                    self._finish(end)
            if (self._server.snapshot().parked.folder or "") != self._record.parked_in:
                await self._write()
            await asyncio.sleep(_WATCH_SECONDS)

    async def _watch_clients(self) -> None:
        loop, timeout = asyncio.get_running_loop(), self._settings.no_client_timeout
        await self._driver_comes()
        used_at = loop.time()
        while loop.time() - max(used_at, self._server.busy_at()) < timeout:
            await asyncio.sleep(_WATCH_SECONDS)
            if "client" in self._handlers.attached or clients.of_users(self._scheduler):
                used_at = loop.time()
        reason = f"it had no client and ran no task for {duration(timeout)} (no_client_timeout)"
        self._finish(End(reason, _SAVE_SECONDS))

    async def _wait_for_owner(self) -> None:
        if not await self._driver_comes():
            self._finish(End("its driver never came"))

    async def _driver_comes(self) -> bool:
        """The one that has started this server may have been killed since."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0.75 * self._settings.lease_timeout):
                await self._handlers.driver_came.wait()
        return self._handlers.driver_came.is_set()

    async def _watch_walltime(self) -> None:
        """Slurm's SIGTERM would leave only seconds to save in."""
        clock, job = asyncio.get_running_loop().time, ServerJob(self._settings)
        began, ends_at = clock(), math.inf
        while True:
            with contextlib.suppress(Unavailable):
                if (status := await job.status()) and status.time_left is not None:
                    ends_at = clock() + status.time_left
            margin = min(_WALLTIME_MARGIN, (ends_at - began) / 4)
            if (left := ends_at - margin - clock()) <= 1:
                break
            await asyncio.sleep(min(left, QUERY_SLOWEST))
        self._finish(End("its server's job was near its walltime", max(1, 0.75 * margin)))


def _look_at(record: Record) -> End | None:
    if (newest := records.read(record.name)) is None or newest.job_name != record.job_name:
        return End("its record had gone")
    if newest.phase == "ended":  # `stop` has given it up
        return End(saving.STOPPED)
    records.touch(record)
    if (keep := records.stop_request(record)) is None:
        return None
    return End(saving.STOPPED, _SAVE_SECONDS if keep else 0, delete=not keep)


def main() -> None:
    name, job_name = sys.argv[1:]

    async def serve() -> None:
        record = records.read(name)
        if record and record.job_name == job_name and record.phase == "starting":
            await StandaloneServer(record).run()

    asyncio.run(serve())
