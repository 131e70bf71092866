"""Keep P2P shuffles and rechunks to workers that can run their outputs."""

import asyncio
import time
from collections.abc import Container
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


def expect_only_those_that_stay(scheduler: Scheduler, dismissed: Container[Any]) -> None:
    """Dask waits for as many workers as there were, and the pool brings back no dismissed one."""
    restart = scheduler.restart_workers

    async def restart_workers(
        workers: Any = None, *, wait_for_workers: bool = True, timeout: float = 30, **more: Any
    ) -> Any:
        names = [worker.name for worker in scheduler.workers.values()]
        outcome = await restart(workers, wait_for_workers=False, timeout=timeout, **more)

        def missing() -> int:
            staying = sum(name not in dismissed for name in names)
            return staying - sum(w.name not in dismissed for w in scheduler.workers.values())

        deadline = asyncio.get_running_loop().time() + timeout
        while wait_for_workers and missing() > 0:
            if asyncio.get_running_loop().time() > deadline:
                if more.get("on_error") == "return":
                    return dict.fromkeys(outcome, "timed out")
                raise TimeoutError(f"{missing()} of the workers did not return in {timeout} s.")
            await asyncio.sleep(0.02)
        return outcome

    scheduler.restart_workers = scheduler.handlers["restart_workers"] = restart_workers  # type: ignore[method-assign]


_LISTEN_SECONDS = 10


def listen_before_judging(scheduler: Scheduler) -> None:
    """After the driver was stopped or held the GIL, every worker looks overdue to `worker-ttl`."""
    if (callback := scheduler.periodic_callbacks.get("worker-ttl")) is None:
        return

    async def check() -> None:
        while True:
            began = time.time()
            await asyncio.sleep(_LISTEN_SECONDS)
            if time.time() - began < 1.5 * _LISTEN_SECONDS:
                return await scheduler.check_worker_ttl()

    callback.callback = lambda: scheduler._ongoing_background_tasks.call_soon(check)
