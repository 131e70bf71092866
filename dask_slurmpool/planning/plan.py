"""The second half of a round: the steps from what the ledger holds to what is wanted.

An agent without workers is started ahead of them. What it imports can take as much memory as one
of its workers may, and nothing is booked for it. So it stays only while that much is unbooked.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from ..model.actions import Action, Drain, MarkIdle, Release, StartAgent, StopAgent, Stuck
from ..model.ledger import Held, Holdings, Node, Stage
from ..model.targets import Load, WorkerTargets
from ..model.tunables import OVERSIZED_FOR, TICK
from .growing import Growth, Room
from .shapes import review_sizes
from .shrinking import shrink


def plan(
    holdings: Holdings,
    wanted: Sequence[WorkerTargets],
    now: float,
    *,
    longest_task: float = 0,
    nodes_per_allocation: int = 1,
    load: Callable[[str], Load] = lambda worker: Load(),
) -> Iterator[Action | Stuck]:
    """Actions come one by one, so that a large pool's plan can be acted on in slices."""
    if crowding := list(_stop_idle_agents(holdings, wanted)):
        yield from crowding
        return
    # An ending allocation wants a successor, perhaps a smaller one. A closing one takes no
    # new workers.
    ending = {held.id for held in holdings.held if held.stage >= Stage.ENDING}
    closing = {held.id for held in holdings.held if held.stage >= Stage.FULL}
    oversized = (held for held in holdings.held if held.oversized_since is not None)
    ending |= {held.id for held in oversized if now - (held.oversized_since or 0) >= OVERSIZED_FOR}
    growth = Growth(holdings, wanted, ending, closing, nodes_per_allocation, load)
    spare = [
        replace(want, keep_idle=want.needed) for want in wanted if want.keep_idle > want.needed
    ]
    if spare and growth.is_crowded():
        # Workers that are only kept in case work comes back give way at once.
        drains = [d for want in spare for d in shrink(holdings, want, ending, load)]
        if drains:
            yield from drains
            return
    evicting = False
    for action in growth.actions(now):
        evicting |= isinstance(action, Drain)
        yield action
    if evicting:
        return  # the next round counts what is left
    for want in wanted:
        yield from shrink(holdings, want, ending, load)
    yield from _start_agents_ahead(holdings, wanted, ending)
    # A size that is stuck is given room. A successor beside it would only exceed `max_nodes`.
    sized = any(want.kind.base and want.fill_up_to for want in wanted)
    yield from review_sizes(holdings, wanted, load, longest_task, growth.stuck and not sized, now)
    in_use = growth.needed | {node.allocation for node in holdings.nodes if node.workers}
    yield from _release(holdings, [] if growth.stuck else wanted, in_use, closing, now)


def _release(
    holdings: Holdings,
    wanted: Sequence[WorkerTargets],
    in_use: set[int],
    closing: set[int],
    now: float,
) -> Iterator[Action]:
    nodes = {node.allocation: node for node in holdings.nodes}
    for allocation in holdings.allocations:
        request, idle_since = allocation.request, allocation.idle_since
        if request is None or allocation.id in in_use:
            if idle_since is not None:
                yield MarkIdle(allocation.id, None)
            continue
        room = Room(request.expected, request, nodes.get(allocation.id))
        # A queued job costs nothing, so it keeps its place for the whole time.
        used_for = math.inf
        if isinstance(allocation, Held):
            used_for = max(TICK, (idle_since or now) - allocation.since)
        lingers = (min(w.linger, w.linger_share * used_for) for w in wanted if room.admits(w))
        linger = max(lingers, default=0)
        if allocation.id in closing or now - (now if idle_since is None else idle_since) >= linger:
            yield Release(allocation.id)
        elif idle_since is None:
            yield MarkIdle(allocation.id, now)


def _start_agents_ahead(
    holdings: Holdings, wanted: Sequence[WorkerTargets], ending: set[int]
) -> Iterator[StartAgent]:
    """For tasks that still wait for others, on no more held nodes than they could fill."""
    coming = [w for w in wanted if w.upcoming and w.offer and not holdings.live(w.kind.name)]
    if not coming:
        return
    requests = {held.id: held.request for held in holdings.held}
    nodes = [node for node in holdings.nodes if node.allocation not in ending]
    spare = {node.key: _spare_memory(node) for node in nodes if _all_running(node)}
    for want in coming:
        kind, uncovered = want.kind, want.upcoming
        for node in sorted(nodes, key=lambda node: kind not in node.agents):
            if uncovered <= 0:
                break
            if not Room(node.free, requests[node.allocation], node).admits(want):
                continue
            uncovered -= node.capacity.holds(kind.size)
            if kind not in node.agents and spare.get(node.key, -1) >= kind.size.memory:
                spare[node.key] -= kind.size.memory
                yield StartAgent(node.key, kind)


def _stop_idle_agents(holdings: Holdings, wanted: Sequence[WorkerTargets]) -> Iterator[StopAgent]:
    """Those that no work is expected for go first, and of them the largest."""
    expected = {want.kind for want in wanted if want.fill_up_to or want.upcoming}
    for node in holdings.nodes:
        if node.idle_agents and node.workers and (spare := _spare_memory(node)) < 0:
            for kind in sorted(node.idle_agents, key=lambda k: (k in expected, -k.size.memory)):
                if spare < 0:
                    spare += kind.size.memory
                    yield StopAgent(node.key, kind)


def _spare_memory(node: Node) -> int:
    return node.free.memory - sum(kind.size.memory for kind in node.idle_agents)


def _all_running(node: Node) -> bool:
    """Imports must take no time from workers that are starting."""
    return {state for _, state in node.census} == {"running"}
