"""A pool's published datasets, from one of its servers to the next."""

import asyncio
import dataclasses
import logging
import shutil
import time
from pathlib import Path

from ..model.sizes import count
from ..server.server import PoolServer
from .records import Record

logger = logging.getLogger("dask_slurmpool")

STOPPED = "it was stopped"
_PREFIX = "slurmpool-saved-"


async def save(server: PoolServer, record: Record, seconds: float) -> Record:
    """The record, with what was saved and what was not. If it fails, the earlier ones stay."""
    unfinished = server.unfinished_tasks()
    tasks = [f"{count(unfinished, 'task')} had not finished"] if unfinished else []
    # Beside the parked results, the files are linked and not copied.
    new = server.parked_beside() / (_PREFIX + record.job_name.rpartition("-")[2])
    folder = Path(record.saved_in or new)
    try:
        async with asyncio.timeout(seconds):
            saved = await server.save_datasets(folder)
    except Exception as error:  # whatever it is, the nodes must be released
        why = f"it took over {seconds:.0f} s" if isinstance(error, TimeoutError) else repr(error)
        failure = f"anything that this server has published, since saving failed: {why}"
        return dataclasses.replace(record, unsaved=[failure, *tasks])
    return dataclasses.replace(
        record,
        saved=list(map(str, saved.names)),
        saved_in=str(folder) if saved.names else "",
        unsaved=[*(f"{name} ({why})" for name, why in saved.left_out.items()), *tasks],
    )


async def restore(server: PoolServer, record: Record) -> Record:
    if not record.saved_in:
        return record
    names = list(map(str, await server.restore_datasets(Path(record.saved_in))))
    if names:
        logger.info("The saved datasets are published again: %s.", ", ".join(names))
    if lost := [name for name in record.saved if name not in names]:
        logger.warning("These are not in %s just now: %s.", record.saved_in, ", ".join(lost))
    return dataclasses.replace(record, saved=names + lost)


def delete(record: Record) -> None:
    folder = Path(record.saved_in)
    # With those of a save that was cut short.
    for found in folder.parent.glob(f"{folder.name}*") if folder.name.startswith(_PREFIX) else ():
        shutil.rmtree(found, ignore_errors=True)


def ending(record: Record) -> str:
    """How a pool ended, and what became of its work."""
    when = time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(record.since))
    parts = [f"The pool {record.name!r} ended at {when}: {record.reason}."]
    if record.unsaved:
        parts.append(f"Not saved: {'; '.join(record.unsaved)}.")
    if record.saved:
        parts.append(f"Saved for the next pool of that name: {', '.join(record.saved)}.")
    return " ".join(parts)
