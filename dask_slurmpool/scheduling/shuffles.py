"""Keep P2P shuffles and rechunks to workers that can run their outputs."""

from typing import Any

from distributed import Scheduler
from distributed.shuffle._core import barrier_key

from .demand import supplies


def confine(scheduler: Scheduler) -> None:
    """Dask pins outputs to any workers at all, and hangs on one of another kind, or draining."""
    plugin: Any = scheduler.plugins["shuffle"]
    assign = plugin._calculate_worker_for

    def assign_within_kind(spec: Any) -> Any:
        barrier = scheduler.tasks[barrier_key(spec.id)]
        if barrier.worker_restrictions:
            return assign(spec)
        output = next(iter(barrier.dependents), barrier)
        needs = tuple((output.resource_restrictions or {}).items())
        able = {
            worker for worker in scheduler.workers.values() if supplies(worker.resources, needs)
        }
        barrier.worker_restrictions = {w.address for w in able & scheduler.running or able}
        try:
            return assign(spec)
        finally:
            barrier.worker_restrictions = None

    plugin._calculate_worker_for = assign_within_kind


def takes_part(scheduler: Scheduler, address: str) -> bool:
    """Whether a running shuffle would start again if this worker left."""
    plugin: Any = scheduler.plugins["shuffle"]
    return any(
        address in shuffle.participating_workers
        and (barrier := scheduler.tasks.get(barrier_key(shuffle_id))) is not None
        and barrier.state not in ("released", "erred")
        and bool(barrier.waiters)
        for shuffle_id, shuffle in plugin.active_shuffles.items()
    )
