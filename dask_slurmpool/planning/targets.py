"""From the user's targets and the work that there is, to numbers of workers for each kind."""

import math
from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import replace
from typing import Any

from ..model.kinds import Kind
from ..model.ledger import Holdings, Stage
from ..model.state import PoolState
from ..model.targets import UNLIMITED, Observation, Targets, WorkerTargets
from ..model.tunables import (
    FILES_PER_NODE,
    FILES_PER_WORKER,
    IDLE_SHARE,
    IDLE_TIMEOUT,
    MOST_NODES,
    OWN_FILES,
    PARK_AFTER,
    UNBOUNDED_NODES,
)
from .adapting import adapt, workers_for_data
from .shapes import OWN_LIMIT, shape_of
from .sizing import give_way


def worker_targets(
    state: PoolState, holdings: Holdings, seen: Observation, now: float
) -> list[WorkerTargets]:
    config, targets, demand = state.config, state.targets, seen.demand
    parks_at = {name: parking_time(state, holdings, seen, name) for name in state.kinds}
    parking = {name for name, at in parks_at.items() if now >= at}
    found, for_data = {}, _for_data(state, holdings, seen, parking)
    max_nodes = config.max_nodes or MOST_NODES
    in_parts = {name for name in state.kinds if shape_of(state, name, now).mode == "auto"}
    for target in {target.id: target for target in targets.by_kind.values()}.values():
        followers = [state.kinds[name] for name in targets.followers(target.id)]
        if isinstance(bounds := target.workers, int):
            for kind in (follower.kind for follower in followers):
                found[kind.name] = replace(WorkerTargets.exactly(kind, bounds), max_nodes=max_nodes)
            continue
        settled = _settled(holdings, now - bounds.interval)
        for want in adapt(bounds, followers, demand, for_data, settled, in_parts, now):
            linger = IDLE_TIMEOUT if config.idle_timeout is None else config.idle_timeout
            name = want.kind.name
            want = replace(want, adaptive=True, linger=linger, max_nodes=max_nodes)
            want = replace(want, for_data=for_data[name], parks_at=parks_at[name])
            if state.kinds[name].parked:  # it has been idle for long enough already
                want = replace(want, linger=0)
            if config.idle_timeout is None and want.kind.name in in_parts:
                want = replace(want, linger_share=IDLE_SHARE)
            if config.max_nodes is None and bounds.maximum == UNLIMITED:
                if holdings.live(want.kind.name) < want.min_workers:
                    want = replace(want, provision_up_to=want.min_workers)
                else:
                    want = replace(
                        want, max_nodes=UNBOUNDED_NODES + _fixed_nodes(targets, holdings)
                    )
            found[want.kind.name] = want
    found = give_way(found, targets, demand)
    return [_restrict(found[name], state, holdings, seen, now) for name in state.kinds]


def within_file_limit(
    wanted: Sequence[WorkerTargets], last_round: Sequence[WorkerTargets], files: float
) -> list[WorkerTargets]:
    """Stop growing before the server needs more than `files`.

    A kind keeps what it was allowed in the last round, and can always have one worker.
    """
    had = {want.kind: _asked(want) for want in last_round if want.offer}
    allowed = {w.kind.name: min(_asked(w), max(1, had.get(w.kind, 0))) for w in wanted}
    left = files - OWN_FILES - sum(allowed[w.kind.name] * _files_each(w) for w in wanted)
    limited = []
    for want in wanted:
        most = allowed[want.kind.name]
        more = int(min(_asked(want) - most, max(0, left / _files_each(want))))
        left -= more * _files_each(want)
        # Until its offer is known, a kind gets no nodes, and its workers' cost cannot be told.
        if want.offer and most + more < _asked(want):
            want = _at_most(want, most + more, file_limited=want.fill_up_to > most + more)
            want = replace(want, keep_idle=min(want.keep_idle, most + more))
        limited.append(want)
    return limited


def files_needed(wanted: Sequence[WorkerTargets]) -> int:
    known = (want for want in wanted if want.offer)
    return OWN_FILES + math.ceil(sum(_asked(want) * _files_each(want) for want in known))


def files_for_parts(holdings: Holdings) -> int:
    """A part of a node takes as many files as a whole one, which the count by workers misses."""
    requests = (allocation.request for allocation in holdings.allocations)
    return math.ceil(FILES_PER_NODE * sum(1 - request.portion for request in requests if request))


def lapsed_kinds(state: PoolState, holdings: Holdings, seen: Observation, now: float) -> set[str]:
    """Kinds whose nodes are not to be renewed: no task has run for a while, or `renew` is off."""
    renew = state.config.renew
    unused_for = now - state.used_at if renew else math.inf
    due = {
        held.id
        for held in holdings.held
        if held.stage >= Stage.ENDING and unused_for >= held.walltime / 4
    }
    lapsed = {kind for node in holdings.nodes if node.allocation in due for kind, _ in node.census}
    if renew:  # their workers may just be slow to start
        lapsed = {name for name in lapsed if not (seen.general or seen.demand[name].tasks)}
    for name, kind_state in state.kinds.items():
        # Work brings a kind back, unless it was scaled by hand under `renew=False`.
        has_work = seen.ran or seen.general or seen.demand[name].tasks
        if kind_state.lapsed and not (has_work and (renew or state.targets.adapt(name))):
            lapsed.add(name)
    return lapsed


def _restrict(
    want: WorkerTargets, pool: PoolState, holdings: Holdings, seen: Observation, now: float
) -> WorkerTargets:
    state = pool.kinds[want.kind.name]
    failures = state.failures
    want = replace(
        want,
        offer=state.offer,
        shape=shape_of(pool, want.kind.name, now),
        paused=now < failures.paused_until,
        avoid=failures.avoided(now),
        in_backoff=failures.in_backoff(now),
    )
    if state.lapsed:
        want = _at_most(want, 0, upcoming=0)
        # Nothing has run for a while, so the rest of the walltime would be paid for in vain.
        idle = pool.config.renew and seen.can_park
        return replace(want, keep_idle=0, linger=0) if idle else want
    if not failures.error:
        return want
    want = replace(want, min_workers=0, provision_up_to=0, upcoming=0, linger=0)
    # Workers that do run are kept, and are replaced where they are.
    return want if holdings.census[want.kind.name, "running"] else _at_most(want, 0, keep_idle=0)


def _at_most(want: WorkerTargets, number: int, **changes: Any) -> WorkerTargets:
    return replace(
        want,
        min_workers=min(want.min_workers, number),
        provision_up_to=min(want.provision_up_to, number),
        fill_up_to=min(want.fill_up_to, number),
        **changes,
    )


def parking_time(state: PoolState, holdings: Holdings, seen: Observation, kind: str) -> float:
    """When an adaptive kind that only holds data parks it, unless it gets a task first."""
    if not (seen.can_park and seen.demand[kind].holds_data) or seen.demand[kind].tasks:
        return math.inf
    used_at = state.kinds[kind].used_at
    if state.kinds[kind].kind.base:  # a size is only for its tasks
        return used_at
    reasons = (job.reason for job in holdings.pending)
    # The user's limits or `max_nodes` may be keeping out the workers that the data waits for.
    if state.crowded or any(OWN_LIMIT.search(why) or why == "Dependency" for why in reasons):
        return used_at
    return used_at + max(PARK_AFTER, state.config.idle_timeout or 0, state.queue_wait)


def _for_data(
    state: PoolState, holdings: Holdings, seen: Observation, parking: Container[str]
) -> dict[str, int]:
    def staying(kind: Kind) -> int:
        """Its workers that will be there to take over data."""
        running = holdings.census[kind.name, "running"]
        if isinstance(workers := state.targets.by_kind[kind.name].workers, int):
            return min(running, workers)
        for_tasks = math.ceil(demand[kind.name].tasks / kind.threads)
        return min(running, max(for_tasks, kept.get(kind.name, 0)))

    kept: dict[str, int] = {}
    demand = seen.demand
    kinds = state.targets.kinds.values()
    for kind in kinds:
        recipients = [(other, staying(other)) for other in kinds if other is not kind]
        needed = workers_for_data(kind, demand, recipients, seen.can_park)
        kept[kind.name] = 0 if kind.name in parking else needed
    return kept


def _settled(holdings: Holdings, since: float) -> Counter[str]:
    settled: Counter[str] = Counter()
    for node in holdings.nodes:
        for (kind, state), at in node.changed_at.items():
            if state == "running" and at <= since:
                settled[kind] += node.census[kind, state]
    return settled


def _fixed_nodes(targets: Targets, holdings: Holdings) -> float:
    """Nodes that are there because of `scale`, and do not count against an adaptive cap."""
    fixed = {
        name for name, its in targets.by_kind.items() if its.workers and not targets.adapt(name)
    }
    requests = (allocation.request for allocation in holdings.allocations)
    return sum(
        request.nodes * request.portion
        for request in requests
        if request and request.kind.name in fixed
    )


def _asked(want: WorkerTargets) -> int:
    return int(min(max(want.fill_up_to, want.keep_idle), want.max_nodes * _per_node(want)))


def _files_each(want: WorkerTargets) -> float:
    return FILES_PER_WORKER + FILES_PER_NODE / _per_node(want)


def _per_node(want: WorkerTargets) -> float:
    if want.offer is None or want.offer.guessed:
        return math.inf
    if want.shape.mode == "groups":
        return want.kind.group
    return max(1, want.offer.expected.holds(want.kind.size))
