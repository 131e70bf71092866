"""Turn a kind's tasks into a number of workers. Workers are cheap; nodes are dear."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ..model.kinds import Kind
from ..model.targets import Adapt, Demand, WorkerTargets
from ..model.tunables import MEMORY_HEADROOM, SCHEDULER_COST


@dataclass
class HighWater:
    """The largest number seen lately."""

    _seen: deque[tuple[float, int]] = field(default_factory=deque)

    def update(self, number: int, now: float, window: float) -> int:
        if self._seen:  # the last number held until now
            self._seen[-1] = (now, self._seen[-1][1])
        while self._seen and self._seen[-1][1] <= number:
            self._seen.pop()
        self._seen.append((now, number))
        while len(self._seen) > 1 and self._seen[0][0] <= now - window:
            self._seen.popleft()
        return self._seen[0][1]


def adapt(
    wish: Adapt,
    kinds: Sequence[Kind],
    demand: Mapping[str, Demand],
    for_data: Mapping[str, int],
    settled: Mapping[str, int],
    high_water: Mapping[str, HighWater],
    now: float,
) -> list[WorkerTargets]:
    """Wants for the kinds that follow `wish`. Its minimum falls to the first of them.

    `settled` counts workers that have run for a round, so that their tasks' lengths are known
    or are known to be long.
    """
    least = {kind.name: for_data[kind.name] for kind in kinds}
    least[kinds[0].name] = max(least[kinds[0].name], wish.minimum.takes(kinds[0]))
    need = {k.name: max(least[k.name], math.ceil(demand[k.name].tasks / k.threads)) for k in kinds}
    budget, most = wish.maximum, {}
    # The modest are served first, and what they leave is split among the rest.
    for served, kind in enumerate(sorted(kinds, key=lambda kind: need[kind.name])):
        share = max(budget.buys(kind, len(kinds) - served), min(1, budget.buys(kind)))
        # Even the maximum does not remove the last holder of data.
        most[kind.name] = int(max(min(need[kind.name], share), min(1, for_data[kind.name])))
        budget = budget.less(kind, most[kind.name])
    wants = []
    for kind in kinds:
        name = kind.name
        lately = high_water[name].update(most[name], now, wish.interval * wish.wait_count)
        ceiling = most[name] + budget.buys(kind)
        keep = int(min(lately, ceiling))
        budget = budget.less(kind, keep - most[name])
        useful = math.ceil(_threads_worth_nodes(demand[name], wish) / kind.threads)
        worth = min(most[name], max(least[name], min(useful, max(1, 2 * settled[name]))))
        upcoming = int(min(math.ceil(demand[name].waiting / kind.threads), wish.maximum.buys(kind)))
        floor = min(least[name], most[name])
        wants.append(
            WorkerTargets(kind, floor, worth, most[name], keep, ceiling, upcoming=upcoming)
        )
    return wants


def workers_for_data(
    kind: Kind, demand: Mapping[str, Demand], recipients: Sequence[tuple[Kind, int]]
) -> int:
    """Workers that `kind` keeps for its data. `recipients` are other kinds' that will stay."""
    own = demand[kind.name]
    if not own.holds_data:
        return 0
    for recipient, workers in recipients:
        both = own.bytes_held + demand[recipient.name].bytes_held
        if (
            workers
            and recipient.reads_data_of(kind)
            and both * MEMORY_HEADROOM <= workers * recipient.memory_limit
        ):
            return 0
    return max(1, math.ceil(own.bytes_held * MEMORY_HEADROOM / kind.memory_limit))


def _threads_worth_nodes(demand: Demand, wish: Adapt) -> float:
    threads = 0.0
    for tasks, duration in demand.batches:
        if duration is None:
            threads += tasks
        else:
            to_finish_in_time = tasks * duration / wish.target_duration
            threads += max(1e-9, min(tasks, to_finish_in_time, duration / SCHEDULER_COST))
    return threads
