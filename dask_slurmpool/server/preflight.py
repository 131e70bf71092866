"""What is found out about a kind before any node is asked for on its behalf."""

import asyncio
from collections.abc import Awaitable, Callable

from ..errors import SlurmPoolError
from ..model.events import Post, PreflightDone
from ..model.kinds import Kind
from ..model.offers import NodeClass
from ..slurm.site import Site, Unavailable
from ..tasks import Tasks


class Preflight:
    def __init__(self, site: Site, prepare: Callable[[Kind], Awaitable[None]], post: Post) -> None:
        self._site, self._prepare, self._post = site, prepare, post
        self._turn = asyncio.Lock()
        self._tasks = Tasks()

    def start(self, kind: Kind) -> None:
        self._tasks.start(self._survey(kind))

    async def stop(self) -> None:
        await self._tasks.cancel()

    async def _survey(self, kind: Kind) -> None:
        result: tuple[NodeClass, ...] | SlurmPoolError
        try:
            await self._prepare(kind)
            async with self._turn:
                result = await self._site.survey(kind)
        except Unavailable:
            result = ()  # the first grant will tell
        except SlurmPoolError as error:
            result = error
        self._post(PreflightDone(kind.name, result))
