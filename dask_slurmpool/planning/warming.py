"""Start a kind's agent while its tasks still wait for others, so that its workers come at once."""

from collections.abc import Iterator, Sequence

from .actions import Want, Warm
from .growing import Room
from .ledger import Holdings
from .tunables import OWN_MEMORY


def warm(holdings: Holdings, wanted: Sequence[Want], ending: set[int]) -> Iterator[Warm]:
    """Only on held nodes, and on no more of them than those tasks could fill."""
    coming = [w for w in wanted if w.upcoming and w.offer and not holdings.live(w.kind.name)]
    if not coming:
        return
    requests = {held.id: held.request for held in holdings.held}
    nodes = [node for node in holdings.nodes if node.allocation not in ending]
    for want in coming:
        uncovered = want.upcoming
        for node in sorted(nodes, key=lambda node: want.kind.name not in node.warmed):
            if uncovered <= 0:
                break
            if not Room(node.free, requests[node.allocation], node).admits(want):
                continue
            uncovered -= node.capacity.holds(want.kind.size)
            # It must take neither time from workers that are starting, nor memory from any.
            calm = {state for _, state in node.census} == {"running"}
            if calm and node.free.memory >= OWN_MEMORY and want.kind.name not in node.warmed:
                yield Warm(node.key, want.kind)
