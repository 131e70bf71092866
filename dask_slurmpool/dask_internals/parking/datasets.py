"""Save published datasets in a folder that outlives the pool, and publish them in another pool.

The folder has files of parked results, and an `index`. That is one more such file, whose only
record is followed by its length and its CRC-32, as two little-endian 64-bit integers. The record is
a pickle of built-in types:

    {"version": 1,
     "datasets": [(name, keys, header, frames), ...],    the last two as Dask serialized it
     "files": {number: (kind, [(key, nbytes, offset, length, crc), ...]), ...}}
"""

import asyncio
import contextlib
import os
import pickle
import secrets
import shutil
import struct
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from dask.typing import Key
from dask.utils import stringify
from distributed import Scheduler
from distributed.protocol import Serialized
from distributed.scheduler import TaskState, WorkerState

from ...errors import SlurmPoolError
from ...node import parking as files
from ...tasks import Yielder, in_thread
from . import Parking

_VERSION = 1
_TRAILER = struct.Struct("<2Q")


class Saved(NamedTuple):
    """What became of each published dataset."""

    names: list[Key]
    left_out: dict[Key, str]  # and why


async def save(scheduler: Scheduler, parking: Parking, folder: Path) -> Saved:
    """Replace `folder` with one that has the finished datasets; or remove it, if there are none.

    An earlier copy goes only if it is replaced, or this pool has had it and unpublished it.
    Workers park what only they have, so call this before they go. Raises `OSError`, and then
    leaves the earlier folder as it was.
    """
    published = dict(scheduler.extensions["publish"].datasets)
    tasks = {
        name: [scheduler.tasks.get(key) for key in its["keys"]] for name, its in published.items()
    }
    left_out = {name: why for name, its in tasks.items() if (why := _unfinished(its))}
    finished = {
        name: list(filter(None, its)) for name, its in tasks.items() if name not in left_out
    }
    failures = await _park(parking, {task for its in finished.values() for task in its})
    async with parking.saver.files_stay:
        for name, its in finished.items():
            if missing := next((t.key for t in its if t.key not in parking.replicas.places), None):
                left_out[name] = (
                    f"{missing!r} could not be parked: {failures.get(missing, 'it was lost')}"
                )
        names = [name for name in finished if name not in left_out]
        index: dict[str, Any] = {
            "version": _VERSION,
            "datasets": [(name, *_plain(published[name])) for name in names],
            "files": _contents(parking, {task for name in names for task in finished[name]}),
        }
        sources = {number: Path(parking.folder.file(number)) for number in index["files"]}
        earlier = None
        with contextlib.suppress(SlurmPoolError):  # damaged since this pool read it
            earlier = await in_thread(_read_index, folder)
        dropped = {*names, *(parking.restored - published.keys())}
        kept = _carry_over(earlier, dropped, folder, index, sources) if earlier else []
        await in_thread(_write, folder, index, sources)
    left_out |= {
        name: f"{left_out[name]}; its earlier copy is kept" for name in kept if name in left_out
    }
    return Saved(names + kept, left_out)


async def restore(scheduler: Scheduler, parking: Parking, folder: Path) -> list[Key]:
    """Publish the folder's datasets, and return their names. The folder stays as it is."""
    index = await in_thread(_read_index, folder)
    if index is None:
        return []
    if not await parking.folder.open(None):
        raise SlurmPoolError(f"The datasets in {folder} need parking: {parking.folder.trouble}.")
    pause = Yielder()
    async with parking.saver.files_stay:
        for old, (kind, results) in index["files"].items():
            number = parking.saver.new_file(kind, sum(result[3] for result in results))
            if (source := folder / str(old)).exists():  # or else only its own results are lost
                await in_thread(_link, source, Path(parking.folder.file(number)))
            for key, nbytes, *span in results:
                if key not in scheduler.tasks:
                    parking.replicas.adopt(key, number, tuple(span), nbytes)
                await pause()
    for name, keys, header, frames in index["datasets"]:
        scheduler.client_desires_keys(keys, f"published-{stringify(name)}")
        scheduler.extensions["publish"].datasets[name] = {
            "data": Serialized(header, frames),
            "keys": keys,
        }
    parking.restored.update(names := [dataset[0] for dataset in index["datasets"]])
    return names


def _unfinished(tasks: Sequence[TaskState | None]) -> str:
    if any(task is None or task.state == "erred" or task.actor for task in tasks):
        return "it has failed, was lost or holds an actor"
    done = sum(task.state == "memory" for task in filter(None, tasks))
    return "" if done == len(tasks) else f"only {done:,} of its {len(tasks):,} parts were finished"


async def _park(parking: Parking, tasks: set[TaskState]) -> dict[Key, str]:
    by_worker: defaultdict[WorkerState, list[TaskState]] = defaultdict(list)
    for task in tasks:
        if task.who_has and task.key not in parking.replicas.places:
            by_worker[next(iter(task.who_has))].append(task)
    failures = await asyncio.gather(*(parking.saver.save(*pair) for pair in by_worker.items()))
    return {key: why for some in failures for key, why in some.items()}


def _plain(dataset: Mapping[str, Any]) -> tuple[Any, ...]:
    data = dataset["data"]
    return tuple(dataset["keys"]), data.header, [bytes(frame) for frame in data.frames]


def _contents(parking: Parking, tasks: set[TaskState]) -> dict[int, Any]:
    replicas = parking.replicas
    found: dict[int, Any] = {}
    for task in tasks:
        number, *span = replicas.places[task.key]
        results = found.setdefault(number, (replicas.files[number].kind, []))[1]
        results.append((task.key, task.get_nbytes(), *span))
    return found


def _carry_over(
    earlier: dict[str, Any],
    dropped: set[Key],
    folder: Path,
    index: dict[str, Any],
    sources: dict[int, Path],
) -> list[Key]:
    """Add the earlier save's other datasets to `index`, and their files to `sources`."""
    datasets = [dataset for dataset in earlier["datasets"] if dataset[0] not in dropped]
    keys = {key for dataset in datasets for key in dataset[1]}
    index["datasets"] += datasets
    for old, (kind, results) in earlier["files"].items():
        if wanted := [result for result in results if result[0] in keys]:
            number = max(sources, default=0) + 1
            index["files"][number], sources[number] = (kind, wanted), folder / str(old)
    return [dataset[0] for dataset in datasets]


def _write(folder: Path, index: dict[str, Any], sources: Mapping[int, Path]) -> None:
    new, old = folder.with_name(f"{folder.name}.{secrets.token_hex(4)}.new"), _previous(folder)
    try:
        if index["datasets"]:
            files.create(str(new))
            for number, source in sources.items():
                if source.exists():  # or else only its own results are lost
                    _link(source, new / str(number))
            record = pickle.dumps(index, protocol=5)
            ((_, size, checksum),) = files.write(str(new / "index"), [[record]], len(record))  # type: ignore[misc, str-unpack]
            with (new / "index").open("ab") as file:
                file.write(_TRAILER.pack(size, checksum))
                file.flush()
                os.fsync(file)
        if folder.exists():
            shutil.rmtree(old, ignore_errors=True)
            folder.rename(old)
        if index["datasets"]:
            new.rename(folder)
        shutil.rmtree(old, ignore_errors=True)
    finally:
        shutil.rmtree(new, ignore_errors=True)


def _read_index(folder: Path) -> dict[str, Any] | None:
    if not folder.exists() and _previous(folder).exists():  # a save was cut short
        _previous(folder).rename(folder)
    if not folder.exists():
        return None
    path, record = folder / "index", None
    if len(whole := path.read_bytes() if path.exists() else b"") > _TRAILER.size:
        size, checksum = _TRAILER.unpack(whole[-_TRAILER.size :])
        (record,) = files.read(str(path), [(len(files.MAGIC), min(size, len(whole)), checksum)])
    index: dict[str, Any] = pickle.loads(record) if record else {}
    if index.get("version") != _VERSION:
        raise SlurmPoolError(
            f"{path} is damaged, or is from a later release of dask_slurmpool. Upgrade, or delete "
            "its folder to do without the saved datasets."
        )
    return index


def _previous(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.old")


def _link(source: Path, target: Path) -> None:
    try:
        target.hardlink_to(source)
    except OSError:  # another file system, or one with no links
        shutil.copy(source, target)
