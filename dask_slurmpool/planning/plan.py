"""The planner: the steps from what the ledger holds to what is wanted."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from .actions import Action, Drain, Expire, Load, MarkIdle, Release, Want
from .growing import Growth, Room
from .ledger import Holdings
from .shrinking import shrink
from .walltime import Margins
from .warming import cool, warm


def plan(
    holdings: Holdings,
    wanted: Sequence[Want],
    now: float,
    *,
    margins: Margins,
    nodes_per_allocation: int = 1,
    load: Callable[[str], Load] = lambda worker: Load(),
) -> Iterator[Action]:
    """Actions come one by one, so that a large pool's plan can be acted on in slices."""
    if expired := [held for held in holdings.held if now >= held.ends_at]:
        yield from (Expire(held.id) for held in expired)
        return
    if crowding := list(cool(holdings, wanted)):
        yield from crowding
        return
    # An ending allocation wants a successor; a closing one has no time left for new tasks.
    ending = {held.id for held in holdings.held if now >= margins.renew_at(held)}
    closing = {held.id for held in holdings.held if now >= margins.drain_at(held)}
    growth = Growth(holdings, wanted, ending, closing, nodes_per_allocation, load)
    spare = [replace(want, keep=want.needed) for want in wanted if want.keep > want.needed]
    if spare and growth.is_crowded():
        # Workers that are only kept in case work comes back give way at once.
        drains = [d for want in spare for d in shrink(holdings, want, ending, closing, load)]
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
        yield from shrink(holdings, want, ending, closing, load)
    yield from warm(holdings, wanted, ending)
    in_use = growth.needed | {node.allocation for node in holdings.nodes if node.workers}
    yield from _release(holdings, [] if growth.stuck else wanted, in_use, closing, now)


def _release(
    holdings: Holdings, wanted: Sequence[Want], in_use: set[int], closing: set[int], now: float
) -> Iterator[Action]:
    nodes = {node.allocation: node for node in holdings.nodes}
    for allocation in holdings.allocations:
        request, idle_since = allocation.request, allocation.idle_since
        if request is None or allocation.id in in_use:
            if idle_since is not None:
                yield MarkIdle(allocation.id, None)
            continue
        room = Room(request.expected, request, nodes.get(allocation.id))
        linger = max((want.linger for want in wanted if room.admits(want)), default=0)
        if allocation.id in closing or now - (now if idle_since is None else idle_since) >= linger:
            yield Release(allocation.id)
        elif idle_since is None:
            yield MarkIdle(allocation.id, now)
