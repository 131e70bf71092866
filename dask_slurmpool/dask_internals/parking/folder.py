"""The pool's folder of parked results: choosing it, reaching it and removing it.

The server makes the folder under a name that nobody could guess. A worker that finds it there, from
inside its image, shares that file system. Other workers send and get their data through the
server. A folder that the user chose and that the server's host lacks is kept by workers instead.
"""

import asyncio
import contextlib
import hashlib
import os
import re
import secrets
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import psutil
from distributed import Scheduler
from distributed.collections import LRU
from distributed.core import Status
from distributed.protocol.serialize import ToPickle
from distributed.scheduler import WorkerState

from ...model.events import Notice, Post
from ...model.parking import Disk, Owner
from ...node import parking as files
from ...node.plugin import sendable
from ...planning.parking import is_abandoned, room_on
from ...tasks import in_thread
from ..departures import REMEMBERED

_NAME = re.compile(rf"{files.PREFIX}([0-9a-f]+)-(\d+)-.*")
# Calls to the file system that the server has under way. More would take all of its threads.
_THREADS = 2

T = TypeVar("T")


class NoAnswer(Exception):
    """The worker could not be asked, or no worker can reach the folder. Nothing is known."""


class Candidate(NamedTuple):
    """A place where the pool's folder could be made."""

    parent: Path
    chosen: bool  # by the user


def candidates(park_directory: str | None) -> list[Candidate]:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "dask-slurmpool")
    found = [Candidate(Path(park_directory), True)] if park_directory else []
    if os.path.isabs(scratch := os.environ.get("SCRATCH", "")):  # noqa: PTH117
        found.append(Candidate(Path(scratch), False))
    return [*found, Candidate(cache.absolute(), False)]


def this_host() -> str:
    """Containers, and hosts that share a name, have process ids of their own."""
    parts = [socket.gethostname()]
    with contextlib.suppress(OSError):  # only Linux has these
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_text())
        parts.append(str(Path("/proc/self/ns/pid").readlink()))
    return hashlib.sha256("".join(parts).encode()).hexdigest()[:12]


class Folder:
    """Runs the operations of `node/parking.py` wherever the folder can be reached."""

    def __init__(self, scheduler: Scheduler, places: list[Candidate], post: Post) -> None:
        """With no `places`, nothing can be parked."""
        self.path: str | None = None
        self.on_server = True
        self.trouble = "" if places else "park_directory=False"  # why there can be no folder
        self._scheduler, self._places, self._post = scheduler, places, post
        self._name = f"{files.PREFIX}{this_host()}-{os.getpid()}-{secrets.token_hex(8)}"
        self._in_home = False
        self._sees: LRU[str, bool] = LRU(REMEMBERED)  # by each worker process's id
        self._opening, self._threads = asyncio.Lock(), asyncio.Semaphore(_THREADS)

    async def open(self, worker: WorkerState | None) -> bool:
        """Make the folder, unless that has been tried. Returns whether there is one."""
        async with self._opening:
            if (
                self.path
                and self.on_server
                and not self.trouble
                and not await self.run(files.is_usable, self.path)
            ):
                await self.run(files.create, self.path)  # a purge may have removed it
                self._sees.clear()
            errors = []
            for place in self._places if not (self.path or self.trouble) else ():
                try:
                    await self._create(place, worker)
                    break
                except OSError as error:
                    errors.append(f"{place.parent} cannot be used: {error}.")
            if errors:
                outcome = f"Results are parked in {self.path}." if self.path else ""
                text = " ".join([*errors, outcome or "Nothing can be parked."])
                self.trouble = "" if self.path else "no folder could be made"
                self._post(Notice(f"{text} Set `park_directory`."))
        return self.path is not None

    async def sees(self, worker: WorkerState) -> bool:
        if worker.server_id not in self._sees:
            self._sees[worker.server_id] = await self.ask(worker, "is_usable", self.path)
            if not self._sees[worker.server_id]:
                text = (
                    f"Worker {worker.name} cannot use {self.path}, so its results are parked and "
                    "loaded by way of another process, which is slower. Set `park_directory` to a "
                    "folder that nodes share, and add it to `binds` if there is an image."
                )
                self._post(Notice(text, "folder out of sight"))
        return self._sees[worker.server_id]

    def file(self, number: int) -> str:
        return f"{self.path}/{number}"

    async def run(self, operation: Callable[..., T], *arguments: Any) -> T:
        if self.on_server:
            async with self._threads:
                return await in_thread(operation, *arguments)
        workers = sorted(self._scheduler.workers.values(), key=lambda w: w.status != Status.running)
        for worker in workers:
            if await self.sees(worker):
                return await self.ask(worker, operation.__name__, *arguments)  # type: ignore[no-any-return]
        if workers:
            raise FileNotFoundError(f"no worker can reach {self.path}")
        raise NoAnswer(f"only a worker can reach {self.path}")

    async def ask(self, worker: WorkerState, operation: str, *arguments: Any) -> Any:
        """Raises `OSError` only for what the worker's file system says."""
        try:
            result, error = await self._scheduler.rpc(worker.address).slurmpool_call(
                name=operation, arguments=ToPickle(sendable(list(arguments)))
            )
        except OSError as cause:
            raise NoAnswer(f"worker {worker.name} does not answer") from cause
        if error:
            raise error
        return result

    async def room(self) -> int:
        return room_on(Disk(*await self.run(files.usage, self.path)), self._in_home)

    async def remove_abandoned(self) -> None:
        """Those that killed pools have left, wherever this one might make its own."""
        for place in self._places:
            with contextlib.suppress(OSError, NoAnswer):
                found = await self.run(files.siblings, str(place.parent / self._name))
                for name, touched_at in found.items():
                    if (match := _NAME.fullmatch(name)) and is_abandoned(
                        Owner(match[1], int(match[2])),
                        time.time() - touched_at,
                        this_host(),
                        psutil.pid_exists,
                    ):
                        await self.run(files.remove, str(place.parent / name))

    async def remove(self) -> None:
        async with self._opening:
            self.trouble = "the pool is closed"
        if self.path:
            await self.run(files.remove, self.path)

    async def _create(self, place: Candidate, worker: WorkerState | None) -> None:
        path = str(place.parent / self._name)
        try:
            await self.run(files.create, path)
        except OSError:
            if not (place.chosen and worker):
                raise
            await self.ask(worker, "create", path)
            if await self.ask(worker, "is_on_own_disk", path):
                await self.ask(worker, "remove", path)
                raise OSError("it is on a node's own disk") from None
            self.on_server, self._sees[worker.server_id] = False, True
        self.path = path
        if not self.on_server:
            await self.remove_abandoned()
        elif not place.chosen:
            self._in_home = await in_thread(_is_in_home, path)


def _is_in_home(path: str) -> bool:
    return Path(path).resolve().is_relative_to(Path.home().resolve())
