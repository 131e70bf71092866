"""What workers leave behind: lost data, and tasks that only they could have run."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from typing import Any

from distributed import Scheduler
from distributed.collections import LRU
from distributed.comm import Comm
from distributed.scheduler import TaskState, WorkerState

from ..errors import NoRoomError
from ..model.sizes import count
from . import blame

REMEMBERED = 20_000
_SWEEP_SECONDS = 2
_LOSSES = {
    "result": "Dask recomputes them",
    "scattered value": "they cannot be recomputed",
    "actor": "an actor cannot move",
}


def free_broken_comms() -> None:
    """A comm whose write failed is kept for ever by its own finalizer, through the traceback.

    That is 100 KiB for most workers that leave.
    """
    for comm in list(Comm._instances):
        if comm.closed() and (finalizer := getattr(comm, "_finalizer", None)):
            finalizer.detach()


class Departures:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._gone: LRU[str, None] = LRU(REMEMBERED)
        self._lost: Counter[str] = Counter()
        self._sweep_at = 0.0

    def record(self, worker: WorkerState, removal: dict[str, Any], by_order: bool) -> None:
        self._gone[worker.address] = None
        loop = asyncio.get_running_loop()
        if self._sweep_at < loop.time() + _SWEEP_SECONDS / 2:  # its comms close a moment later
            self._sweep_at = loop.call_later(_SWEEP_SECONDS, free_broken_comms).when()
        self._lost["actor"] += len(worker.actors)
        if not by_order:
            self._lost["result"] += len(removal["lost-computed-tasks"])
            self._lost["scattered value"] += len(removal["lost-scattered-tasks"])

    def news(self) -> Iterator[str]:
        lost, self._lost = +self._lost, Counter()
        return (f"Lost {count(n, what)} with workers; {_LOSSES[what]}." for what, n in lost.items())

    def fail_stranded(self, pinned: set[TaskState]) -> None:
        """`pinned` are tasks that have waited for particular workers."""
        pinned -= {task for task in pinned if task.state != "no-worker"}
        for task in list(pinned):
            addresses = task.worker_restrictions or ()
            left = (a in self._gone and a not in self._scheduler.workers for a in addresses)
            if addresses and all(left) and not task.host_restrictions:
                error = NoRoomError(
                    f"Task {task.key!r} may run only on {', '.join(addresses)}, which has left the "
                    "cluster. Name a kind instead, or pass allow_other_workers=True."
                )
                blame.fail(self._scheduler, [task.key], error)
