"""What workers leave behind: lost data, addresses that tasks may still name, and comms."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from dask.typing import Key
from distributed import Scheduler
from distributed.collections import LRU
from distributed.comm import Comm
from distributed.scheduler import WorkerState

from ..model.sizes import count

REMEMBERED = 20_000
_NAMED = 5
_SWEEP_SECONDS = 2
# The scheduler often loses a worker before the pool knows why.
_CAUSE_SECONDS = 2.5
_CONSEQUENCES = {
    "result": "Dask recomputes results.",
    "scattered value": "Scattered values cannot be recomputed.",
    "actor": "An actor cannot move.",
}


def free_broken_comms() -> None:
    """A comm whose write failed is kept for ever by its own finalizer, through the traceback.

    That is 100 KiB for most workers that leave.
    """
    for comm in list(Comm._instances):
        if comm.closed() and (finalizer := getattr(comm, "_finalizer", None)):
            finalizer.detach()


class Departures:
    """Records each worker that leaves, and words what was lost with it."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._gone: LRU[str, None] = LRU(REMEMBERED)
        self._causes: LRU[str, str] = LRU(REMEMBERED)
        self._lost: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._keys: defaultdict[str, list[Key]] = defaultdict(list)  # a few of those
        self._tell_at = self._sweep_at = 0.0

    def record(self, worker: WorkerState, removal: dict[str, Any], drained: bool) -> None:
        self._gone[worker.address] = None
        loop = asyncio.get_running_loop()
        if self._sweep_at < loop.time() + _SWEEP_SECONDS / 2:  # its comms close a moment later
            self._sweep_at = loop.call_later(_SWEEP_SECONDS, free_broken_comms).when()
        lost = Counter(actor=len(worker.actors))
        asked_for = drained and str(worker.name) not in self._causes
        if not asked_for and (removal["lost-computed-tasks"] or removal["lost-scattered-tasks"]):
            lost["result"] = len(removal["lost-computed-tasks"])
            lost["scattered value"] = len(removal["lost-scattered-tasks"])
            keys = chain(removal["lost-scattered-tasks"], removal["lost-computed-tasks"])
            self._keys[str(worker.name)] += islice(keys, _NAMED)
        if lost.total():
            if not self._lost:
                self._tell_at = loop.time() + _CAUSE_SECONDS
            self._lost[str(worker.name)] += lost

    def explain(self, names: Iterable[str], cause: str) -> None:
        for name in names:
            self._causes[name] = cause

    def has_left(self, address: str) -> bool:
        return address in self._gone and address not in self._scheduler.workers

    def losses(self) -> Iterator[str]:
        """A message for each cause of the losses since the last call."""
        if not self._lost or asyncio.get_running_loop().time() < self._tell_at:
            return
        by_cause: defaultdict[str, Counter[str]] = defaultdict(Counter)
        keys: defaultdict[str, list[Key]] = defaultdict(list)
        for name, lost in self._lost.items():
            known = name in self._causes
            start = (
                f"{self._causes[name]} while its workers" if known else "Workers left while they"
            )
            by_cause[start] += lost
            keys[start] += self._keys.pop(name, ())
        self._lost.clear()
        for start, lost in by_cause.items():
            kinds = [what for what in _CONSEQUENCES if lost[what]]
            amounts = " and ".join(count(lost[what], what) for what in kinds)
            names = ", ".join(map(repr, keys[start][:_NAMED]))
            such_as = "such as " * (lost.total() > min(_NAMED, len(keys[start])))
            text = f"{start} held {amounts}{f' ({such_as}{names})' * bool(names)}."
            yield " ".join([text, *(_CONSEQUENCES[what] for what in kinds)])
