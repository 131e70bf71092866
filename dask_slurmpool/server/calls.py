"""Run calls to the site beside each other, so that one that fails or hangs blocks no other."""

import asyncio
import contextlib
import math
import random
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass
from typing import TypeVar

from ..model.events import Post
from ..model.tunables import CALL_TIMEOUT, QUERY_SLOWEST, QUERY_SOONEST, RETRY_SOONEST
from ..planning.failures import backoff
from ..slurm.site import NotSubmitted, Unavailable, Unexpected
from ..tasks import Tasks, unexpected

T = TypeVar("T")


@dataclass
class Backoff:
    """When a call is next due: later after each attempt, until it is reset."""

    due: float = 0
    attempts: int = 0

    def put_off(self, now: float) -> None:
        soonest, slowest = QUERY_SOONEST, QUERY_SLOWEST
        self.due = now + backoff(self.attempts, soonest, slowest, random.random())
        self.attempts += 1

    def reset(self, due: float = 0) -> None:
        self.due, self.attempts = min(self.due, due), 0


class Calls:
    """Starts each call when it is due, in a task of its own, and one at a time for each key."""

    def __init__(self, post: Post) -> None:
        self.woken = asyncio.Event()
        self._post, self._wake_at = post, math.inf
        self._under_way: set[Hashable] = set()
        self._tasks = Tasks()

    def start(
        self, key: Hashable, due: float, call: Callable[[], Awaitable[None]]
    ) -> asyncio.Task[None] | None:
        """If it is not due yet, `wait` returns when it is."""

        async def run() -> None:
            try:
                await call()
            except Exception as error:
                self._post(unexpected(error, "a call to Slurm"))
                await asyncio.sleep(RETRY_SOONEST)
            finally:
                self._under_way.discard(key)
                self.woken.set()

        if key in self._under_way:
            return None
        if due > asyncio.get_running_loop().time():
            self.wake_by(due)
            return None
        self._under_way.add(key)
        return self._tasks.start(run())

    def wake_by(self, moment: float) -> None:
        self._wake_at = min(self._wake_at, moment)

    async def wait(self) -> None:
        """Until a call has ended or is due, or `woken` is set."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout_at(self._wake_at if self._wake_at < math.inf else None):
                await self.woken.wait()
        self.woken.clear()
        self._wake_at = math.inf

    async def stop(self) -> None:
        await self._tasks.cancel()

    async def ask(self, call: Awaitable[T]) -> T:
        """Raises only what `Site` says that it does."""
        try:
            async with asyncio.timeout(CALL_TIMEOUT):
                return await call
        except (Unavailable, NotSubmitted):
            raise
        except TimeoutError:
            raise Unavailable(f"no answer within {CALL_TIMEOUT:g} s") from None
        except Exception as error:
            self._post(unexpected(error, "a call to Slurm"))
            raise Unexpected(repr(error)) from error
