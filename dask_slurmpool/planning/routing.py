"""Which kinds take tasks that name no kind."""

from collections.abc import Container

from ..model.ledger import Holdings
from ..model.routes import Routes
from ..model.state import PoolState
from ..model.tunables import UNBOUNDED_THREADS


def routes(state: PoolState, holdings: Holdings, blocked: Container[str]) -> Routes:
    """Reserved kinds take them too while no other kind has workers or can get any."""
    kinds = state.targets.kinds
    if not kinds:
        return Routes()
    first = next(iter(kinds.values()))
    threads = {name: _most_threads(state, name) for name in kinds}
    sizes = {name for name, kind in kinds.items() if kind.base}
    reserved = {name for name, kind in kinds.items() if kind.is_reserved(first)} - sizes
    others = [name for name in kinds if name not in reserved and name not in sizes]
    wanted = [name for name in others if threads[name]]
    default = first.name
    if reserved:
        default = next(iter([*wanted, *(name for name in kinds if threads[name])]), default)
        default = first.name if default in sizes else default
    if not any(holdings.live(name) or (name in wanted and name not in blocked) for name in others):
        reserved = set()
    return Routes(kinds, frozenset(reserved | sizes), default, threads)


def _most_threads(state: PoolState, name: str) -> int:
    kind, workers = state.targets.kinds[name], state.targets.by_kind[name].workers
    if isinstance(workers, int):
        return workers * kind.threads
    most = workers.maximum.buys(kind) * kind.threads
    return int(most) if most < float("inf") else max(kind.threads, UNBOUNDED_THREADS)
