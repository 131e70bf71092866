"""Serve parked results to workers and clients, and give up those that cannot be read."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from dask.typing import Key
from distributed import Scheduler
from distributed.protocol import Serialized
from distributed.protocol.serialize import ToPickle
from toolz import partition_all

from ...errors import SlurmPoolError
from ...model.events import DataLost, Post
from ...model.kinds import Kind, kind_name
from ...model.sizes import listed
from ...node import parking as files
from ...node.parking import Span
from ...node.plugin import sendable
from ...tasks import Yielder
from ..rerouting import Rerouting
from .folder import Folder, NoAnswer
from .replicas import ParkedReplicas, is_computable

# An error may pass, and a scattered value that is given up is gone for good.
_TRIES, _RETRY_SECONDS = 4, 0.5


class Loader:
    """Answers for the worker that holds parked results, which does not exist."""

    def __init__(
        self,
        scheduler: Scheduler,
        folder: Folder,
        replicas: ParkedReplicas,
        rerouting: Rerouting,
        kinds: Callable[[], Mapping[str, Kind]],
        post: Post,
    ) -> None:
        # Reads that only a worker can do while there is none, by the kind that wrote the file.
        self.awaited: Counter[str | None] = Counter()
        self._scheduler, self._folder, self._replicas = scheduler, folder, replicas
        self._rerouting, self._kinds, self._post = rerouting, kinds, post
        self._refusal: tuple[str | None, SlurmPoolError] | None = None
        self._from_workers = scheduler.gather
        scheduler.gather = scheduler.handlers["gather"] = self._gather  # type: ignore[method-assign]
        scheduler.handlers |= {
            "slurmpool_locate": self._locate,
            "slurmpool_read": self._read_for_worker,
            "slurmpool_unreadable": self._unreadable,
        }

    def refuse(self, kind: str | None, error: SlurmPoolError) -> None:
        """The kind gets no worker, so reads that wait for one raise."""
        if self.awaited[kind]:
            self._refusal = kind, error

    async def _gather(self, keys: Collection[Key], serializers: list[str] | None = None) -> Any:
        if not self._replicas.holds_any():
            return await self._from_workers(keys, serializers)
        data: dict[Key, Serialized] = {}
        others, pause = [], Yielder()
        parked: defaultdict[int, list[Key]] = defaultdict(list)
        for key in keys:
            if self._replicas.is_only_parked(key):
                parked[self._replicas.places.get(key, (0,))[0]].append(key)
            else:
                others.append(key)
            await pause()
        missing: list[Key] = []

        async def read(batch: list[Key]) -> None:
            for key, record in zip(batch, await self._read(batch), strict=True):
                if record is None:
                    missing.append(key)
                else:
                    data[key] = Serialized(*files.decode(memoryview(record)))
                await pause()

        # Two at a time, so that one file is read while another is decoded.
        for pair in partition_all(2, parked.values()):
            await asyncio.gather(*map(read, pair))
        if missing:  # the client waits for them to be computed again, and asks anew
            return {"status": "error", "keys": missing}
        reply: Any = await self._from_workers(others, serializers)
        if reply["status"] == "OK":
            data |= reply["data"]
            reply["data"] = data
        return reply

    def _locate(self, keys: Sequence[Key]) -> list[tuple[str, list[Key], list[Span]]]:
        found = self._replicas.by_file(keys)
        return [(self._folder.file(number), *inside) for number, inside in found.items()]

    async def _read_for_worker(self, keys: Sequence[Key]) -> Any:
        return ToPickle(sendable(await self._read(keys)))

    async def _read(self, keys: Sequence[Key]) -> list[memoryview | None]:
        """None stands for a result that is no longer parked, or no longer where it was."""
        records: dict[Key, memoryview | None] = {}
        for number, (inside, spans) in self._replicas.by_file(keys).items():
            try:
                found, why = await self._read_file(number, spans), "is damaged"
            except OSError as error:
                found, why = [None] * len(inside), f"cannot be read: {error.strerror or error}"
            places = self._replicas.places
            still = [
                (k, record)
                for k, record in zip(inside, found, strict=True)
                if k in places and places[k][0] == number
            ]
            records |= still
            await self._lose(
                [key for key, record in still if record is None],
                f"{self._folder.file(number)} {why}",
            )
        for key in [key for key in keys if key not in self._replicas.places]:
            self._replicas.lose(key)  # if it was deferred, it is computed now
        return list(map(records.get, keys))

    async def _read_file(self, number: int, spans: list[Span]) -> list[memoryview | None]:
        kind = file.kind if (file := self._replicas.files.get(number)) else None
        tries = _TRIES
        while True:
            try:
                return await self._folder.run(files.read, self._folder.file(number), spans)
            except NoAnswer:
                await self._await_worker(kind)
            except OSError as error:
                tries -= 1
                if not tries or (isinstance(error, FileNotFoundError) and self._folder.on_server):
                    raise
                await asyncio.sleep(_RETRY_SECONDS)

    async def _await_worker(self, kind: str | None) -> None:
        self.awaited[kind] += 1
        self._refusal = None
        try:
            await asyncio.sleep(_RETRY_SECONDS)
            while not self._scheduler.running:
                if self._refusal and self._refusal[0] == kind:
                    raise self._refusal[1]
                await asyncio.sleep(_RETRY_SECONDS / 5)
        finally:
            self.awaited[kind] -= 1

    async def _unreadable(self, errors: Sequence[tuple[Key, str]], worker: str) -> None:
        """A worker could not unpickle these. Its software may lack what the writer's had."""
        scheduler, kinds, hopeless = self._scheduler, self._kinds(), []
        if (reader := scheduler.workers.get(worker)) is None:
            return
        ours = kinds.get(kind_name(reader.name))
        for key, error in errors:
            if (place := self._replicas.places.get(key)) is None:
                continue
            writer = kinds.get(self._replicas.files[place[0]].kind or "")
            alike = writer and ours and ours.reads_data_of(writer)
            if alike and is_computable(scheduler.tasks[key]):
                hopeless.append(key)
            else:
                self._rerouting.follow_input(
                    scheduler.tasks[key], writer.name if writer else None, reader, error
                )
        await self._lose(hopeless, f"A parked value cannot be unpickled: {errors[0][1]}")

    async def _lose(self, keys: Sequence[Key], why: str) -> None:
        lost: dict[bool, list[Key]] = {True: [], False: []}
        pause = Yielder()
        for key in keys:
            task = self._scheduler.tasks.get(key)
            computable = bool(task and is_computable(task))
            if self._replicas.lose(key):
                lost[computable].append(key)
            await pause()
        outcomes = [
            f"{verb} {listed(lost[computable])}."
            for computable, verb in ((True, "Dask recomputes"), (False, "Nothing can recompute"))
            if lost[computable]
        ]
        if outcomes:
            self._post(DataLost(" ".join([f"{why}.", *outcomes])))
