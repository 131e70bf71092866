"""From what the user has asked for, and the work there is, to a `Want` for each kind."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from .actions import Want
from .adapting import UNLIMITED, Adapt, Demand, HighWater, adapt, workers_for_data
from .kinds import Kind
from .ledger import Holdings
from .offers import Offer
from .setbacks import Setbacks
from .tunables import MOST_NODES, UNBOUNDED_NODES


@dataclass
class Standing:
    """All that is remembered about one kind."""

    kind: Kind
    wish: int | Adapt = 0
    offer: Offer | None = None
    setbacks: Setbacks = field(default_factory=Setbacks)
    high_water: HighWater = field(default_factory=HighWater)
    # Its nodes are running out and are not to be renewed.
    lapsed: bool = False

    def lapses(self, lapsing: bool, busy: bool, renew: bool) -> bool:
        """Tasks bring a lapsed kind back, unless it was scaled by hand under `renew=False`."""
        revived = busy and (renew or isinstance(self.wish, Adapt))
        return lapsing or (self.lapsed and not revived)


def wants(
    standings: Sequence[Standing],
    holdings: Holdings,
    demand: Mapping[str, Demand],
    now: float,
    *,
    max_nodes: int | None,
    idle_timeout: float,
) -> list[Want]:
    found = {
        s.kind.name: Want.exactly(s.kind, s.wish) for s in standings if isinstance(s.wish, int)
    }
    caps = dict.fromkeys(found, max_nodes or MOST_NODES)
    for_data = _for_data(standings, holdings, demand)
    for wish in dict.fromkeys(s.wish for s in standings if isinstance(s.wish, Adapt)):
        followers = {s.kind.name: s for s in standings if s.wish is wish}
        for want in adapt(
            wish,
            [standing.kind for standing in followers.values()],
            demand,
            for_data,
            _settled(holdings, now - wish.interval),
            {name: standing.high_water for name, standing in followers.items()},
            now,
        ):
            name = want.kind.name
            found[name], caps[name] = replace(want, linger=idle_timeout), max_nodes or MOST_NODES
            if max_nodes is None and wish.maximum == UNLIMITED:
                if holdings.live(name) < want.least:
                    found[name] = replace(found[name], worth=want.least)
                else:
                    caps[name] = UNBOUNDED_NODES + _nodes_by_order(standings, holdings)
    return [_temper(found[s.kind.name], s, holdings, caps[s.kind.name], now) for s in standings]


def _temper(want: Want, standing: Standing, holdings: Holdings, cap: float, now: float) -> Want:
    setbacks = standing.setbacks
    want = replace(
        want,
        offer=standing.offer,
        max_nodes=cap,
        avoid=setbacks.avoided(now),
        resting=setbacks.resting(now),
    )
    if standing.lapsed:
        return replace(want, least=0, worth=0, most=0, upcoming=0, renew=False)
    if setbacks.failure:
        # Workers that do run are left to, and are replaced where they are.
        works = holdings.census[want.kind.name, "running"] > 0
        most, keep = (want.most, want.keep) if works else (0, 0)
        return replace(want, least=0, worth=0, most=most, keep=keep, upcoming=0, linger=0)
    return want


def _for_data(
    standings: Sequence[Standing], holdings: Holdings, demand: Mapping[str, Demand]
) -> dict[str, int]:
    def staying(standing: Standing) -> int:
        """Its workers that will be there to inherit data."""
        kind, running = standing.kind, holdings.census[standing.kind.name, "running"]
        if isinstance(standing.wish, int):
            return min(running, standing.wish)
        for_tasks = math.ceil(demand[kind.name].tasks / kind.threads)
        return min(running, max(for_tasks, kept.get(kind.name, 0)))

    kept: dict[str, int] = {}
    for standing in standings:
        heirs = [(other.kind, staying(other)) for other in standings if other is not standing]
        kept[standing.kind.name] = workers_for_data(standing.kind, demand, heirs)
    return kept


def _settled(holdings: Holdings, since: float) -> Counter[str]:
    settled: Counter[str] = Counter()
    for node in holdings.nodes:
        for (kind, state), at in node.changed_at.items():
            if state == "running" and at <= since:
                settled[kind] += node.census[kind, state]
    return settled


def _nodes_by_order(standings: Sequence[Standing], holdings: Holdings) -> int:
    """Nodes that are there because of `scale`, and do not count against an adaptive cap."""
    ordered = {s.kind.name for s in standings if isinstance(s.wish, int) and s.wish}
    requests = (allocation.request for allocation in holdings.allocations)
    return sum(request.nodes for request in requests if request and request.kind.name in ordered)
