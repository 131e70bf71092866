"""The worker's half of parking, and of refusing tasks that the walltime would cut off.

The scheduler sends this plugin to every worker, pickled whole with the `parking` module.
"""

import asyncio
import pickle
from collections.abc import Collection, Sequence
from typing import Any

import distributed.worker
from dask.typing import Key
from distributed import Worker, WorkerPlugin
from distributed.protocol import deserialize
from distributed.protocol.serialize import ToPickle
from distributed.worker_state_machine import RescheduleEvent
from toolz import partition_all

from .parking import OPERATIONS, Span, decode, encode, read, write

KEYS_AT_ONCE = 2000
# The address of the worker that holds parked results. It does not exist, and is never dialled.
PARKED = "tcp://parked.invalid:0"


def sendable(value: Any) -> Any:
    """The same lists, with their buffers marked to travel beside a pickle without a copy."""
    if isinstance(value, memoryview):
        return pickle.PickleBuffer(value)
    return list(map(sendable, value)) if isinstance(value, list) else value


class PoolPlugin(WorkerPlugin):
    """Writes and loads parked results, and sends back the tasks that it is told to refuse."""

    name = "slurmpool"

    def __init__(self) -> None:
        self._refused: Collection[str] = ()
        self._sent_back: set[Key] = set()

    def setup(self, worker: Worker) -> None:
        self._worker = worker
        worker.handlers["slurmpool_call"] = self._call
        worker.stream_handlers["slurmpool-refuse"] = self._refuse
        from_worker = distributed.worker.get_data_from_worker
        self._execute = worker.execute

        async def get_data(rpc: Any, keys: Collection[Key], worker: str, **more: Any) -> Any:
            if worker != PARKED:
                return await from_worker(rpc, keys, worker, **more)
            values: dict[Key, Any] = {}
            for batch in partition_all(KEYS_AT_ONCE, keys):
                values |= await self._load(batch)
            return {"status": "OK", "data": values}

        distributed.worker.get_data_from_worker = get_data
        worker.execute = self._execute_unless_refused  # type: ignore[method-assign]

    def _refuse(self, functions: Collection[str]) -> None:
        self._refused = functions

    async def _execute_unless_refused(self, key: Key, *, stimulus_id: str) -> Any:
        # A task that comes back can run nowhere else, and may as well try.
        if self._worker.state.tasks[key].prefix in self._refused and key not in self._sent_back:
            self._sent_back.add(key)
            return RescheduleEvent(key=key, stimulus_id=stimulus_id)
        return await self._execute(key, stimulus_id=stimulus_id)

    async def _call(self, name: str, arguments: Sequence[Any]) -> Any:
        """Returns the result and an error of the file system, one of which is None."""
        try:
            if name == "park":
                path, keys, limit = arguments
                result: Any = await asyncio.to_thread(write, path, self._records(keys), limit)
            elif name == "encode":
                records = self._records(*arguments)
                result = await asyncio.to_thread(lambda: list(records))
            else:
                result = await asyncio.to_thread(OPERATIONS[name], *arguments)
        except OSError as error:
            return ToPickle((None, error))
        return ToPickle((sendable(result), None))

    def _records(self, keys: Sequence[Key]) -> Any:
        """The values are taken now, on the worker's own thread. Each is encoded as it is needed."""
        data = self._worker.data
        values = {key: data[key] for key in keys if key in data}
        return (encode(values[key]) if key in values else "the worker lacks it" for key in keys)

    async def _load(self, keys: Sequence[Key]) -> dict[Key, Any]:
        """Keys that are left out count as missing, so the worker asks about them again."""
        scheduler = self._worker.scheduler
        records = await asyncio.to_thread(_read_all, await scheduler.slurmpool_locate(keys=keys))
        if rest := [key for key in keys if key not in records]:
            # The folder may be out of sight from here. Only the server declares a result lost.
            records |= zip(rest, await scheduler.slurmpool_read(keys=rest), strict=True)
        values, errors = await asyncio.to_thread(_unpickle, records)
        if errors:
            await scheduler.slurmpool_unreadable(errors=errors, worker=self._worker.address)
        return values


def _read_all(files: Sequence[tuple[str, Sequence[Key], Sequence[Span]]]) -> dict[Key, Any]:
    records: dict[Key, Any] = {}
    for path, keys, spans in files:
        try:
            found = zip(keys, read(path, spans), strict=True)
        except OSError:
            continue
        records |= {key: record for key, record in found if record is not None}
    return records


def _unpickle(records: dict[Key, Any]) -> tuple[dict[Key, Any], list[tuple[Key, str]]]:
    values, errors = {}, []
    for key, record in records.items():
        try:
            if record is not None:
                values[key] = deserialize(*decode(memoryview(record)))
        except Exception as error:
            errors.append((key, repr(error)))
    return values, errors
