"""What is found out about a kind before any node is asked for on its behalf."""

import asyncio
from collections.abc import Awaitable, Callable

from ..errors import LaunchError, SlurmPoolError
from ..model.events import Post, PreflightDone
from ..model.kinds import Kind
from ..model.offers import NodeClass
from ..model.tunables import CALL_TIMEOUT, MOST_DESCRIBED
from ..slurm.site import Site, Unavailable
from ..tasks import Tasks, unexpected


class Preflight:
    """Fetches each kind's image and asks the site for its nodes. Every run posts its result."""

    def __init__(self, site: Site, prepare: Callable[[Kind], Awaitable[None]], post: Post) -> None:
        self._site, self._prepare, self._post = site, prepare, post
        self._surveying = asyncio.Semaphore(MOST_DESCRIBED)
        self._tasks = Tasks()

    def start(self, kind: Kind) -> None:
        self._tasks.start(self._run(kind))

    async def stop(self) -> None:
        await self._tasks.cancel()

    async def _run(self, kind: Kind) -> None:
        result: tuple[NodeClass, ...] | SlurmPoolError
        try:
            await self._prepare(kind)
            result = await self._survey(kind)
        except SlurmPoolError as error:
            result = error
        except Exception as error:
            self._post(unexpected(error, "fetching an image"))
            result = LaunchError(f"The image of kind {kind.name!r} could not be fetched: {error!r}")
        self._post(PreflightDone(kind.name, result))

    async def _survey(self, kind: Kind) -> tuple[NodeClass, ...]:
        """Where this fails, the first grant tells what the nodes are like."""
        try:
            async with self._surveying, asyncio.timeout(CALL_TIMEOUT):
                return await self._site.survey(kind)
        except (Unavailable, TimeoutError):
            return ()
        except Exception as error:
            self._post(unexpected(error, "reading the site's nodes"))
            return ()
