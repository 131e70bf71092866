"""From what the user has asked for, and the work there is, to a `WorkerTargets` for each kind."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from ..model.kinds import Kind
from ..model.ledger import Holdings
from ..model.offers import Offer
from ..model.targets import UNLIMITED, Adapt, Demand, WorkerTargets
from ..model.tunables import (
    FILES_PER_NODE,
    FILES_PER_WORKER,
    MOST_NODES,
    OWN_FILES,
    UNBOUNDED_NODES,
)
from .adapting import HighWater, adapt, workers_for_data
from .failures import FailureTracker


@dataclass
class KindState:
    """All that is remembered about one kind."""

    kind: Kind
    wish: int | Adapt = 0
    offer: Offer | None = None
    failures: FailureTracker = field(default_factory=FailureTracker)
    high_water: HighWater = field(default_factory=HighWater)
    # Its nodes are running out and are not to be renewed.
    lapsed: bool = False

    def lapses(self, lapsing: bool, busy: bool, renew: bool) -> bool:
        """Tasks bring a lapsed kind back, unless it was scaled by hand under `renew=False`."""
        revived = busy and (renew or isinstance(self.wish, Adapt))
        return lapsing or (self.lapsed and not revived)


def wants(
    kind_states: Sequence[KindState],
    holdings: Holdings,
    demand: Mapping[str, Demand],
    now: float,
    *,
    max_nodes: int | None,
    idle_timeout: float,
) -> list[WorkerTargets]:
    found = {
        s.kind.name: WorkerTargets.exactly(s.kind, s.wish)
        for s in kind_states
        if isinstance(s.wish, int)
    }
    caps = dict.fromkeys(found, max_nodes or MOST_NODES)
    for_data = _for_data(kind_states, holdings, demand)
    for wish in dict.fromkeys(s.wish for s in kind_states if isinstance(s.wish, Adapt)):
        followers = {s.kind.name: s for s in kind_states if s.wish is wish}
        for want in adapt(
            wish,
            [kind_state.kind for kind_state in followers.values()],
            demand,
            for_data,
            _settled(holdings, now - wish.interval),
            {name: kind_state.high_water for name, kind_state in followers.items()},
            now,
        ):
            name = want.kind.name
            found[name], caps[name] = replace(want, linger=idle_timeout), max_nodes or MOST_NODES
            if max_nodes is None and wish.maximum == UNLIMITED:
                if holdings.live(name) < want.min_workers:
                    found[name] = replace(found[name], provision_up_to=want.min_workers)
                else:
                    caps[name] = UNBOUNDED_NODES + _nodes_by_order(kind_states, holdings)
    return [_temper(found[s.kind.name], s, holdings, caps[s.kind.name], now) for s in kind_states]


def _temper(
    want: WorkerTargets, kind_state: KindState, holdings: Holdings, cap: float, now: float
) -> WorkerTargets:
    failures = kind_state.failures
    want = replace(
        want,
        offer=kind_state.offer,
        max_nodes=cap,
        avoid=failures.avoided(now),
        in_backoff=failures.resting(now),
    )
    if kind_state.lapsed:
        return replace(
            want, min_workers=0, provision_up_to=0, fill_up_to=0, upcoming=0, renew=False
        )
    if failures.failure:
        # Workers that do run are left to, and are replaced where they are.
        works = holdings.census[want.kind.name, "running"] > 0
        most, keep = (want.fill_up_to, want.keep_idle) if works else (0, 0)
        return replace(
            want,
            min_workers=0,
            provision_up_to=0,
            fill_up_to=most,
            keep_idle=keep,
            upcoming=0,
            linger=0,
        )
    return want


def _for_data(
    kind_states: Sequence[KindState], holdings: Holdings, demand: Mapping[str, Demand]
) -> dict[str, int]:
    def staying(kind_state: KindState) -> int:
        """Its workers that will be there to inherit data."""
        kind, running = kind_state.kind, holdings.census[kind_state.kind.name, "running"]
        if isinstance(kind_state.wish, int):
            return min(running, kind_state.wish)
        for_tasks = math.ceil(demand[kind.name].tasks / kind.threads)
        return min(running, max(for_tasks, kept.get(kind.name, 0)))

    kept: dict[str, int] = {}
    for kind_state in kind_states:
        recipients = [
            (other.kind, staying(other)) for other in kind_states if other is not kind_state
        ]
        kept[kind_state.kind.name] = workers_for_data(kind_state.kind, demand, recipients)
    return kept


def _settled(holdings: Holdings, since: float) -> Counter[str]:
    settled: Counter[str] = Counter()
    for node in holdings.nodes:
        for (kind, state), at in node.changed_at.items():
            if state == "running" and at <= since:
                settled[kind] += node.census[kind, state]
    return settled


def _nodes_by_order(kind_states: Sequence[KindState], holdings: Holdings) -> int:
    """Nodes that are there because of `scale`, and do not count against an adaptive cap."""
    ordered = {s.kind.name for s in kind_states if isinstance(s.wish, int) and s.wish}
    requests = (allocation.request for allocation in holdings.allocations)
    return sum(request.nodes for request in requests if request and request.kind.name in ordered)


def shares(
    wanted: Sequence[WorkerTargets], before: Mapping[str, int], files: float
) -> dict[str, int]:
    """How many workers each kind may have. It keeps what it had `before`, and can always have one.

    Of the files that are left, the modest are served first and the rest split what they leave.
    """
    asked = {want.kind.name: _asked(want) for want in wanted}
    found = {name: min(number, max(1, before.get(name, 0))) for name, number in asked.items()}
    left = files - files_for(wanted, found)
    # Until its offer is known, a kind gets no nodes, and its share could not be told.
    growing = [w for w in wanted if w.offer and found[w.kind.name] < asked[w.kind.name]]
    growing.sort(key=lambda w: (asked[w.kind.name] - found[w.kind.name]) * _files_each(w))
    turns = [(want, len(growing) - served) for served, want in enumerate(growing)]
    for want, rivals in (*turns, *((want, 1) for want in growing)):  # then what rounding has left
        name, affordable = want.kind.name, left / rivals / _files_each(want)
        more = int(min(asked[name] - found[name], max(0, affordable)))
        found[name] += more
        left -= more * _files_each(want)
    return found


def files_for(wanted: Sequence[WorkerTargets], workers: Mapping[str, int]) -> int:
    return OWN_FILES + math.ceil(sum(workers[w.kind.name] * _files_each(w) for w in wanted))


def ration(want: WorkerTargets, share: int) -> WorkerTargets:
    if want.offer is None or share == _asked(want):
        return want
    return replace(
        want,
        min_workers=min(want.min_workers, share),
        provision_up_to=min(want.provision_up_to, share),
        fill_up_to=min(want.fill_up_to, share),
        keep_idle=min(want.keep_idle, share),
        rationed=want.fill_up_to > share,
    )


def _asked(want: WorkerTargets) -> int:
    return int(min(max(want.fill_up_to, want.keep_idle), want.max_nodes * _per_node(want)))


def _files_each(want: WorkerTargets) -> float:
    return FILES_PER_WORKER + FILES_PER_NODE / _per_node(want)


def _per_node(want: WorkerTargets) -> float:
    if want.offer is None or want.offer.guessed:
        return math.inf
    return max(1, want.offer.expected.holds(want.kind.size))
