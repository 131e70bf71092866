"""A pool's published datasets, from one of its servers to the next."""

import time
from collections.abc import Sequence

from ..server.server import PoolServer
from .records import Record

STOPPED = "it was stopped"


async def save(
    server: PoolServer, record: Record, seconds: float
) -> tuple[Sequence[str], Sequence[str]]:
    return (), ()


async def restore(server: PoolServer, record: Record) -> None:
    pass


def delete(record: Record) -> None:
    pass


def ending(record: Record) -> str:
    """How a pool ended, and what became of its datasets."""
    when = time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(record.since))
    parts = [f"The pool {record.name!r} ended at {when}: {record.reason}."]
    if record.saved:
        parts.append(f"Saved for the next pool of that name: {', '.join(record.saved)}.")
    if record.unsaved:
        parts.append(f"Not saved: {', '.join(record.unsaved)}.")
    return " ".join(parts)
