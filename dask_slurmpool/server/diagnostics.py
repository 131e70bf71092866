"""Notice waits that cannot end, and say why."""

from collections.abc import Hashable, Mapping, Sequence

from ..errors import NoRoomError, nearest
from ..model.actions import Stuck
from ..model.ledger import Holdings
from ..model.sizes import count
from ..model.targets import Demand, WorkerTargets
from ..planning.targets import KindState


class Lasting:
    """How long each condition has held, of those that are reported in every round."""

    def __init__(self) -> None:
        self._since: dict[Hashable, float] = {}
        self._seen: dict[Hashable, float] = {}

    def __call__(self, condition: Hashable, now: float) -> float:
        self._seen[condition] = self._since.get(condition, now)
        return now - self._seen[condition]

    def next_round(self) -> None:
        self._since, self._seen = self._seen, {}


def may_yet_make_room(
    holdings: Holdings, wanted: Sequence[WorkerTargets], demand: Mapping[str, Demand], kind: str
) -> bool:
    """Whether anything is under way that could leave room for `kind`."""
    if holdings.pending or any(state != "running" for _, state in holdings.census):
        return True
    return any(
        demand[name].tasks and holdings.live(name) > want.min_workers
        for want in wanted
        if (name := want.kind.name) != kind
    )


def no_room(stuck: Stuck, holdings: Holdings, local: bool, unbounded: bool) -> NoRoomError:
    kind = stuck.kind
    if local:
        limit, cure = "This machine is the only node, and it", "Ask for fewer or smaller workers."
    elif unbounded:
        limit = f"An adapt() with no bound stops at {stuck.max_nodes:g} nodes, and that"
        cure = "Give it a `maximum`, or give the cluster `max_nodes`."
    else:
        limit = f"max_nodes={stuck.max_nodes:g}"
        cure = "Raise it, scale another kind down, or release the results that keep its workers."
    return NoRoomError(
        f"{limit} leaves no room for {count(stuck.missing, 'more worker')} of kind {kind.name!r} "
        f"({kind.size}); it has {holdings.live(kind.name)}. {cure}"
    )


def too_few_files(want: WorkerTargets, limit: float) -> NoRoomError:
    return NoRoomError(
        f"Kind {want.kind.name!r} stops at {count(want.fill_up_to, 'worker')}: more could take the "
        f"driver past its limit of {limit:.0f} open files (`ulimit -Hn`). Use fewer and larger "
        "workers, scale another kind down, or run the driver where that limit is higher."
    )


def lapsed(kind_state: KindState) -> NoRoomError:
    return NoRoomError(
        f"The walltime of kind {kind_state.kind.name!r} has run out and its nodes were not "
        "renewed. "
        "Call scale() or adapt() to get new ones."
    )


def unserved(needs: Sequence[Mapping[str, float]], kind_states: Sequence[KindState]) -> NoRoomError:
    offers = "; ".join(f"{s.kind.name!r} offers {s.kind.resources}" for s in kind_states)
    hint = nearest(next(iter(needs[0])), [s.kind.name for s in kind_states])
    return NoRoomError(
        f"No kind of worker offers the resources {' or '.join(map(str, needs))}. "
        f"The kinds are: {offers}.{hint}"
    )


def too_few(number: int, wanted: int, adaptive: bool) -> NoRoomError:
    cure = "Submit tasks first, or give adapt() a minimum." if adaptive else "Call scale() first."
    return NoRoomError(
        f"Waiting for {count(number, 'worker')} would never end: only {wanted} are wanted. {cure}"
    )
