"""Let `Client.restart` end while the pool is shrinking."""

import asyncio
from collections.abc import Container
from typing import Any

from distributed import Scheduler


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
