"""Background tasks that have an owner, and long work that lets the event loop breathe."""

import asyncio
import logging
import time
from collections.abc import Coroutine
from typing import Any

from .model.tunables import STRETCH

logger = logging.getLogger(__name__)


class Tasks:
    def __init__(self) -> None:
        self._running: set[asyncio.Task[None]] = set()

    def start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._finish)
        return task

    async def wait(self) -> None:
        while self._running:
            await asyncio.wait(self._running)

    async def cancel(self) -> None:
        for task in self._running:
            task.cancel()
        await self.wait()

    def _finish(self, task: asyncio.Task[None]) -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            logger.error("A background task of the pool failed", exc_info=error)


class Breath:
    """Await this between the steps of long work: it yields when others have waited enough."""

    def __init__(self) -> None:
        self._since = time.perf_counter()

    async def __call__(self) -> None:
        if time.perf_counter() - self._since > STRETCH:
            await asyncio.sleep(0)
            self._since = time.perf_counter()
