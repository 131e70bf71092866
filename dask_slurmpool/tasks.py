"""Background tasks that have an owner, unexpected errors, and long work that yields."""

import asyncio
import concurrent.futures
import logging
import threading
import time
import traceback
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from .debug import debug
from .model.events import Notice
from .model.tunables import TIME_SLICE

logger = logging.getLogger(__name__)


class Tasks:
    """Owns background tasks, so that all can be waited for or cancelled."""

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


class Yielder:
    """Await it between the steps of long work: it yields to the event loop once a time slice.

    Coroutines that share one take turns, so that their slices do not add up.
    """

    def __init__(self) -> None:
        self._since, self._turn = time.perf_counter(), asyncio.Lock()

    async def __call__(self) -> None:
        if time.perf_counter() - self._since > TIME_SLICE:
            async with self._turn:
                await asyncio.sleep(0)
                self._since = time.perf_counter()


def unexpected(error: Exception, where: str) -> Notice:
    """The warning for an error that no code expects. Its traceback goes to the debug log."""
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    debug("Unexpected error in %s:\n%s", where, "".join(traceback.format_exception(error)))
    text = f"Unexpected error in {where}, which the pool will try to get past: {error!r}"
    return Notice(text, (where, type(error).__name__))


T = TypeVar("T")


async def in_thread(function: Callable[..., T], *arguments: Any) -> T:
    """As `asyncio.to_thread`, but it also works while Python exits, and starts no threads."""
    try:
        done = asyncio.get_running_loop().run_in_executor(None, function, *arguments)
    except RuntimeError:
        return function(*arguments)
    return await done


class LoopThread:
    """An event loop in a thread of its own, for callers that block, even inside another loop."""

    def __init__(self) -> None:
        self._loop, self._closed = asyncio.new_event_loop(), False
        self._lock = threading.Lock()
        threading.Thread(target=self._serve, name="slurmpool", daemon=True).start()

    def start(self, work: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        with self._lock:  # so that work is either refused, or there for `close` to cancel
            if self._closed:
                work.close()
                raise concurrent.futures.CancelledError
            return asyncio.run_coroutine_threadsafe(work, self._loop)

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Ctrl-C cancels the work."""
        future = self.start(work)
        try:
            return future.result()
        finally:
            future.cancel()

    def close(self) -> None:
        """Cancels what still runs."""
        with self._lock:
            if not self._closed:
                self._closed = True
                self._loop.call_soon_threadsafe(self._loop.stop)

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            asyncio.set_event_loop(runner.get_loop())
            self._loop.run_forever()
