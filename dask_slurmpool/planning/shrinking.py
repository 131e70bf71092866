"""Choose the workers that go, so that whole allocations come free."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from ..model.actions import Drain
from ..model.ledger import LIVE, Holdings, Node, State
from ..model.targets import Load, WorkerTargets


def shrink(
    holdings: Holdings,
    want: WorkerTargets,
    ending: set[int],
    load: Callable[[str], Load],
) -> Iterator[Drain]:
    kind = want.kind.name
    if want.at_once:
        for node in holdings.nodes:
            if names := _names(node, kind, (*LIVE, "draining")):
                yield Drain(tuple(names), at_once=True)
        return
    old = [node for node in holdings.nodes if node.allocation in ending]
    live = holdings.live(kind) - _count(old, kind, LIVE)
    # An ending node's workers go as their successors arrive.
    successors = holdings.census[kind, "running"] - _count(old, kind, ("running",))
    relieved = _count(old, kind, LIVE) - max(0, want.keep_idle - successors)
    yield from _choose(holdings, old, kind, relieved, relieved, load)
    if live > want.keep_idle:
        fresh = [node for node in holdings.nodes if node.allocation not in ending]
        yield from _choose(holdings, fresh, kind, live - want.keep_idle, live - want.hard_max, load)


def _choose(
    holdings: Holdings,
    nodes: Sequence[Node],
    kind: str,
    surplus: int,
    forced: float,
    load: Callable[[str], Load],
) -> Iterator[Drain]:
    """Drain up to `surplus` workers. Only the first `forced` of them may be busy."""
    if surplus <= 0:
        return
    ours: Counter[int] = Counter()
    mixed = set()
    for node in nodes:
        for (name, state), number in node.census.items():
            if state in LIVE and name == kind:
                ours[node.allocation] += number
            elif state in LIVE:
                mixed.add(node.allocation)
    existing = {held.id for held in holdings.held if held.request is None}

    def easiest_to_empty(node: Node) -> tuple[bool, bool, int, int]:
        allocation = node.allocation
        return allocation in existing, allocation in mixed, ours[allocation], -allocation

    ordered = sorted((node for node in nodes if ours[node.allocation]), key=easiest_to_empty)
    for pinned in (False, True):
        for node in ordered:
            if surplus <= 0:
                return
            candidates = sorted(
                (load(name), node.workers[name].state == "running", name)
                for name in _names(node, kind, LIVE)
            )
            victims = []
            for busy, _, name in candidates:
                idle = not (busy.pinned or busy.tasks)
                if busy.pinned == pinned and surplus > 0 and (idle or forced > 0):
                    victims.append(name)
                    surplus, forced = surplus - 1, forced - 1
            if victims:
                yield Drain(tuple(victims))
        if forced <= 0:
            return


def _names(node: Node, kind: str, states: Sequence[State]) -> list[str]:
    if not _count([node], kind, states):
        return []
    return [w.name for w in node.workers.values() if w.kind == kind and w.state in states]


def _count(nodes: Sequence[Node], kind: str, states: Sequence[State]) -> int:
    return sum(node.census[kind, state] for node in nodes for state in states)
