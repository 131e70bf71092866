"""Agents that have no workers: started ahead of them, and ended when their memory is needed.

What an agent imports can take as much memory as one of its workers may, and nothing is booked for
it. So it may stay only while that much of its node is unbooked.
"""

from collections.abc import Iterator, Sequence

from .actions import Cool, Want, Warm
from .growing import Room
from .ledger import Holdings, Node


def warm(holdings: Holdings, wanted: Sequence[Want], ending: set[int]) -> Iterator[Warm]:
    """For tasks that still wait for others, on no more held nodes than they could fill."""
    coming = [w for w in wanted if w.upcoming and w.offer and not holdings.live(w.kind.name)]
    if not coming:
        return
    requests = {held.id: held.request for held in holdings.held}
    nodes = [node for node in holdings.nodes if node.allocation not in ending]
    spare = {node.key: _spare_memory(node) for node in nodes if _is_calm(node)}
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
                yield Warm(node.key, kind)


def cool(holdings: Holdings, wanted: Sequence[Want]) -> Iterator[Cool]:
    """Those that no work is in sight for go first, and of them the largest."""
    in_sight = {want.kind for want in wanted if want.most or want.upcoming}
    for node in holdings.nodes:
        if node.idle_agents and node.workers and (spare := _spare_memory(node)) < 0:
            for kind in sorted(node.idle_agents, key=lambda k: (k in in_sight, -k.size.memory)):
                if spare < 0:
                    spare += kind.size.memory
                    yield Cool(node.key, kind)


def _spare_memory(node: Node) -> int:
    return node.free.memory - sum(kind.size.memory for kind in node.idle_agents)


def _is_calm(node: Node) -> bool:
    """Imports must take no time from workers that are starting."""
    return {state for _, state in node.census} == {"running"}
