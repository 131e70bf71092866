"""Keep the scheduler from taking its own pauses for its workers' deaths."""

import asyncio
import time

from distributed import Scheduler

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
