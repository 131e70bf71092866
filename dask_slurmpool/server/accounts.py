"""Add up, for each kind, what is billed, booked and used."""

import math
import operator
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..model.events import Used
from ..model.kinds import Kind
from ..model.ledger import Held, Holdings, Node
from ..model.usage import Amounts, KindUsage, Moment, Usage

_MOST_MOMENTS = 240
# Slurm bills from a job's start. If its lease comes later than this, the start is not believed.
_LONGEST_START = 600


class Accounts:
    """Follows the ledger from round to round, and the agents' reports."""

    def __init__(self) -> None:
        self._kinds: dict[str, KindUsage] = {}
        self._history: list[Moment] = []
        self._step = 1.0  # between moments; it doubles as the history fills
        self._began: float | None = None
        self._last, self._metered_at = Holdings(), 0.0
        self._billed: dict[str, Amounts] = {}  # these two are for each second
        self._booked: dict[str, Amounts] = {}
        self._started: dict[int, float] = {}  # each held allocation, by Slurm's reckoning
        self._oldest: dict[str, float] = {}  # the earliest of those that each kind is in

    def usage(self) -> Usage:
        return Usage(dict(self._kinds), (*self._history, *self._moment()))

    def meter(self, holdings: Holdings, kinds: Mapping[str, Kind], now: float) -> None:
        for name in kinds.keys() - self._kinds.keys():
            self._kinds[name] = KindUsage(kinds[name].size, kinds[name].group, kinds[name].base)
        self._kinds = {name: self._kinds[name] for name in kinds}
        self._accrue(now - self._metered_at, now)
        last, self._last, self._metered_at = self._last.nodes, holdings, now
        if len(last) != len(holdings.nodes) or any(map(operator.is_not, last, holdings.nodes)):
            self._work_out_rates(holdings, kinds, now)
        for moment in self._moment():
            if not self._history or moment.time - self._history[-1].time >= self._step:
                self._history.append(moment)
        if len(self._history) > _MOST_MOMENTS:
            self._history, self._step = self._history[::2], 2 * self._step

    def add_use(self, event: Used) -> None:
        if its := self._kinds.get(event.kind):
            # Nothing measures a GPU. It counts as used while its worker runs a task.
            gpus = event.busy_seconds * float(its.size.gpus)
            self._amend(
                event.kind,
                used=its.used.plus(Amounts(event.cpu_seconds, event.byte_seconds, gpus)),
                peak_memory=max(its.peak_memory, event.peak_memory),
                peak_cores=max(its.peak_cores, event.peak_cores),
            )

    def add_loan(self, kind: str) -> None:
        self._amend(kind, loans=self._kinds[kind].loans + 1)

    def add_retries(self, kind: str, tasks: int) -> None:
        self._amend(kind, retries=self._kinds[kind].retries + tasks)

    def _amend(self, kind: str, **changes: Any) -> None:
        self._kinds[kind] = replace(self._kinds[kind], **changes)

    def _accrue(self, seconds: float, now: float) -> None:
        for name, billed in self._billed.items():
            its = self._kinds[name]
            self._amend(
                name,
                billed=its.billed.plus(billed, seconds),
                booked=its.booked.plus(self._booked.get(name, Amounts()), seconds),
                longest_job=max(its.longest_job, now - self._oldest[name]),
            )
        for name in {job.request.kind.name for job in self._last.pending if job.request}:
            self._amend(name, queue_seconds=self._kinds[name].queue_seconds + seconds)

    def _work_out_rates(self, holdings: Holdings, kinds: Mapping[str, Kind], now: float) -> None:
        """A node's bill is shared by its workers' kinds, in proportion to what they book."""
        held, known = {held.id: held for held in holdings.held}, self._started
        self._started = {number: known.get(number) or _start(its) for number, its in held.items()}
        billed: defaultdict[str, Amounts] = defaultdict(Amounts)
        booked: defaultdict[str, Amounts] = defaultdict(Amounts)
        self._oldest = {}
        for node in holdings.nodes:
            request, started = held[node.allocation].request, self._started[node.allocation]
            owner = request.kind.name if request else next(iter(kinds))
            if node.allocation not in known:
                self._began = self._began or started
                before = self._kinds[owner].billed
                self._amend(owner, billed=before.plus(node.granted, now - started))
            for name, size in node.booked_by_kind.items():
                booked[name] = booked[name].plus(size)
            for name, share in (_shares(node) or {owner: 1}).items():
                billed[name] = billed[name].plus(node.granted, share)
                self._oldest[name] = min(started, self._oldest.get(name, math.inf))
        self._billed, self._booked = billed, booked

    def _moment(self) -> list[Moment]:
        if self._began is None:
            return []
        held = booked = used = Amounts()
        for its in self._kinds.values():
            held, booked, used = held.plus(its.billed), booked.plus(its.booked), used.plus(its.used)
        return [Moment(self._metered_at - self._began, held, booked, used)]


def _start(held: Held) -> float:
    start = held.ends_at - held.walltime
    return start if held.request and 0 <= held.since - start <= _LONGEST_START else held.since


def _shares(node: Node) -> dict[str, float]:
    parts = {name: size.share_of(node.capacity) for name, size in node.booked_by_kind.items()}
    total = sum(parts.values())
    return {name: part / total for name, part in parts.items() if total}
