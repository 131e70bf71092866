"""Turn a kind's tasks into a number of workers. Workers are cheap; nodes are expensive."""

import math
from collections.abc import Container, Mapping, Sequence

from ..model.kinds import Kind
from ..model.state import KindState
from ..model.targets import Adapt, Budget, Demand, Peaks, WorkerTargets
from ..model.tunables import MEMORY_HEADROOM, SCHEDULER_COST, UNKNOWN_TASK


def adapt(
    bounds: Adapt,
    states: Sequence[KindState],
    demand: Mapping[str, Demand],
    for_data: Mapping[str, int],
    settled: Mapping[str, int],
    in_parts: Container[str],
    now: float,
) -> list[WorkerTargets]:
    """For the kinds that follow one `adapt()`. Its minimum falls to the first of them.

    `settled` counts workers that have run for a round, so that their tasks' lengths are known
    or are known to be long. Kinds `in_parts` get no more than they ask for.
    """
    kinds = [state.kind for state in states]
    first, minimum = kinds[0], bounds.minimum.takes(kinds[0])
    beside_minimum, beside_sizes = bounds.maximum.less(first, minimum), bounds.maximum
    alike = [k for k in kinds if first.name in (k.name, k.base)]  # these count towards the minimum
    for size in alike[1:]:
        if demand[size.name].tasks and bounds.maximum.buys(size):
            beside_sizes = beside_sizes.less(size, 1)
    minimum = int(min(minimum, beside_sizes.buys(first)))
    least = {kind.name: max(for_data[kind.name], minimum * (kind is first)) for kind in kinds}
    fitting = [k for k in kinds if (bounds.maximum if k in alike else beside_minimum).buys(k)]
    most = _share(bounds.maximum, kinds, least, demand, for_data)
    if starved := _starved(fitting, most, demand):
        most[starved.name] = 1
    budget = bounds.maximum
    for kind in kinds:
        budget = budget.less(kind, most[kind.name])
    found = []
    for state, kind in zip(states, kinds, strict=True):
        name, own = kind.name, demand[kind.name]
        peaks = _with_peak(state.peaks, most[name], now, bounds.interval * bounds.wait_count)
        hard_max = most[name] + budget.buys(kind)
        keep_idle = int(min(peaks[0][1], hard_max))
        budget = budget.less(kind, keep_idle - most[name])
        useful = math.ceil(_threads_worth_nodes(own, bounds) / kind.threads)
        step = max(1, 2 * settled[name])
        if name in in_parts and state.offer:
            # As many as Dask would start at first. Then as many as a whole node would have held.
            guess = math.ceil(own.tasks * UNKNOWN_TASK / bounds.target_duration / kind.threads)
            per_node = state.offer.expected.holds(kind.size)
            step = max(step, per_node if settled[name] else min(guess, per_node))
        provision = max(least[name], min(useful, step))
        found.append(
            WorkerTargets(
                kind,
                min_workers=min(least[name], most[name]),
                provision_up_to=min(most[name], provision),
                fill_up_to=most[name],
                keep_idle=keep_idle,
                hard_max=hard_max,
                upcoming=int(min(math.ceil(own.waiting / kind.threads), bounds.maximum.buys(kind))),
                # A maximum of zero is a pause, not a mistake.
                over_maximum=kind not in fitting and all(bounds.maximum),
                peaks=peaks,
            )
        )
    return found


def _share(
    budget: Budget,
    kinds: Sequence[Kind],
    least: Mapping[str, int],
    demand: Mapping[str, Demand],
    for_data: Mapping[str, int],
) -> dict[str, int]:
    """Max-min fair: kinds that need less than an equal share get all that they need."""
    need = {k.name: max(least[k.name], math.ceil(demand[k.name].tasks / k.threads)) for k in kinds}
    shares = {}
    for served, kind in enumerate(sorted(kinds, key=lambda kind: need[kind.name])):
        share = max(budget.buys(kind, len(kinds) - served), min(1, budget.buys(kind)))
        # Even the maximum does not remove the last holder of data.
        shares[kind.name] = int(max(min(need[kind.name], share), min(1, for_data[kind.name])))
        budget = budget.less(kind, shares[kind.name])
    return shares


def _starved(
    kinds: Sequence[Kind], shares: Mapping[str, int], demand: Mapping[str, Demand]
) -> Kind | None:
    """A kind with tasks and no share, where the others only hold its inputs or wait for it."""
    served = [demand[name] for name, share in shares.items() if share]
    for kind in kinds:
        own = demand[kind.name]
        if (
            own.tasks
            and not shares[kind.name]
            and not any(d.can_finish_before(own) for d in served)
        ):
            return kind
    return None


def _with_peak(peaks: Peaks, number: int, now: float, window: float) -> Peaks:
    if peaks:  # the last number held until now
        peaks = (*peaks[:-1], (now, peaks[-1][1]))
    return (*((at, n) for at, n in peaks if n > number and at > now - window), (now, number))


def workers_for_data(
    kind: Kind, demand: Mapping[str, Demand], recipients: Sequence[tuple[Kind, int]], can_park: bool
) -> int:
    """Workers that `kind` keeps for its data. `recipients` are other kinds' that will stay.

    Data that they have room for moves to them, or is parked if they may be unable to unpickle it.
    """
    own = demand[kind.name]
    if not own.holds_data:
        return 0
    for recipient, workers in recipients:
        both = own.bytes_held + demand[recipient.name].bytes_held
        if (
            workers
            and (can_park or recipient.reads_data_of(kind))
            and both * MEMORY_HEADROOM <= workers * recipient.memory_limit
        ):
            return 0
    return max(1, math.ceil(own.bytes_held * MEMORY_HEADROOM / kind.memory_limit))


def _threads_worth_nodes(demand: Demand, bounds: Adapt) -> float:
    threads = 0.0
    for tasks, duration, *_ in demand.batches:
        if duration is None:
            threads += tasks
        else:
            to_finish_in_time = tasks * duration / bounds.target_duration
            threads += max(1e-9, min(tasks, to_finish_in_time, duration / SCHEDULER_COST))
    return threads
