"""Changes to how the scheduler runs shuffles, restarts workers and gives up on silent ones."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Container
from typing import Any

from distributed import Scheduler
from distributed.comm import Comm
from distributed.comm.tcp import TCP
from distributed.scheduler import TaskState, WorkerState

from ..node.lease import keep_alive
from .demand import supplies

_LISTEN_SECONDS = 10
_PROBE_SECONDS = 15


def _barrier(scheduler: Scheduler, shuffle_id: Any) -> TaskState | None:
    from distributed.shuffle._core import barrier_key  # here, so that `check.py` runs first

    return scheduler.tasks.get(barrier_key(shuffle_id))


def confine_shuffles(scheduler: Scheduler, unreserved: Callable[[], set[WorkerState]]) -> None:
    """Dask pins outputs to any workers at all, and hangs on one of another kind, or draining."""
    plugin: Any = scheduler.plugins["shuffle"]
    assign = plugin._calculate_worker_for

    def assign_within_kind(spec: Any) -> Any:
        barrier = _barrier(scheduler, spec.id)
        if barrier is None or barrier.worker_restrictions:
            return assign(spec)
        output = next(iter(barrier.dependents), barrier)
        needs = tuple((output.resource_restrictions or {}).items())
        able = {
            worker for worker in scheduler.workers.values() if supplies(worker.resources, needs)
        }
        able = able if needs else unreserved() or able
        barrier.worker_restrictions = {w.address for w in able & scheduler.running or able}
        try:
            return assign(spec)
        finally:
            barrier.worker_restrictions = None

    plugin._calculate_worker_for = assign_within_kind


def takes_part_in_shuffle(scheduler: Scheduler, address: str) -> bool:
    """Whether a running shuffle would start again if this worker left."""
    plugin: Any = scheduler.plugins["shuffle"]
    return any(
        address in shuffle.participating_workers
        and (barrier := _barrier(scheduler, shuffle_id)) is not None
        and barrier.state not in ("released", "erred")
        and bool(barrier.waiters)
        for shuffle_id, shuffle in plugin.active_shuffles.items()
    )


def feeds_shuffle(task: TaskState) -> bool:
    from distributed.shuffle._core import id_from_key

    return any(id_from_key(dependent.key) for dependent in task.dependents)


def restart_without(scheduler: Scheduler, draining: Container[Any]) -> None:
    """Dask waits for as many workers as there were, but a draining one does not come back."""
    restart = scheduler.restart_workers

    async def restart_workers(
        workers: Any = None, *, wait_for_workers: bool = True, timeout: float = 30, **more: Any
    ) -> Any:
        names = [worker.name for worker in scheduler.workers.values()]
        outcome = await restart(workers, wait_for_workers=False, timeout=timeout, **more)

        def missing() -> int:
            staying = sum(name not in draining for name in names)
            return staying - sum(w.name not in draining for w in scheduler.workers.values())

        deadline = asyncio.get_running_loop().time() + timeout
        while wait_for_workers and missing() > 0:
            if asyncio.get_running_loop().time() > deadline:
                if more.get("on_error") == "return":
                    return dict.fromkeys(outcome, "timed out")
                raise TimeoutError(f"{missing()} of the workers did not return in {timeout} s.")
            await asyncio.sleep(0.02)
        return outcome

    scheduler.restart_workers = scheduler.handlers["restart_workers"] = restart_workers  # type: ignore[method-assign]


def defer_worker_ttl(scheduler: Scheduler, suspended: Callable[[], bool]) -> None:
    """Every worker looks overdue after the server was stopped, held the GIL or was cut off."""
    if (callback := scheduler.periodic_callbacks.get("worker-ttl")) is None:
        return

    async def check() -> None:
        while True:
            began = time.time()
            await asyncio.sleep(_LISTEN_SECONDS)
            if suspended():
                return None
            if time.time() - began < 1.5 * _LISTEN_SECONDS:
                return await scheduler.check_worker_ttl()

    callback.callback = lambda: scheduler._ongoing_background_tasks.call_soon(check)


def extend_tcp_timeout(scheduler: Scheduler, address: str, seconds: float) -> None:
    """Dask drops a silent worker's stream after 30 s. The node's lease is to decide that."""
    _keep_alive(scheduler.stream_comms[address].comm, seconds)


def extend_tcp_timeouts(scheduler: Scheduler, seconds: float) -> None:
    """The same for all that are connected to the scheduler, such as tasks' own clients."""
    for comm in scheduler._comms:
        _keep_alive(comm, seconds)


def _keep_alive(comm: Comm | None, seconds: float) -> None:
    if isinstance(comm, TCP) and comm.stream and comm.stream.socket:
        with contextlib.suppress(OSError):
            keep_alive(comm.stream.socket, _PROBE_SECONDS, seconds)
