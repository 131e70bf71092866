"""What is found out about a kind's image and nodes before a node is asked for on its behalf."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from ..errors import LaunchError, SlurmPoolError
from ..model.events import Post, PreflightDone, VacanciesRead
from ..model.kinds import Kind
from ..model.offers import NodeClass, Vacancies
from ..model.tunables import CALL_TIMEOUT, MOST_DESCRIBED
from ..slurm.site import Site, Unavailable
from ..tasks import Tasks, unexpected

T = TypeVar("T")


class Preflight:
    """Fetches each kind's image and asks the site for its nodes. Every run posts its result."""

    def __init__(self, site: Site, prepare: Callable[[Kind], Awaitable[None]], post: Post) -> None:
        self._site, self._prepare, self._post = site, prepare, post
        self._surveying = asyncio.Semaphore(MOST_DESCRIBED)
        self._tasks = Tasks()

    def start(self, kind: Kind) -> None:
        self._tasks.start(self._run(kind))

    def read_vacancies(self, kind: Kind, names: frozenset[str], now: float) -> None:
        async def read() -> None:
            free = await self._or_nothing(lambda: self._site.vacancies(kind, names))
            self._post(VacanciesRead(kind.name, Vacancies(now, free)))

        self._tasks.start(read())

    async def stop(self) -> None:
        await self._tasks.cancel()

    async def _run(self, kind: Kind) -> None:
        result: tuple[NodeClass, ...] | SlurmPoolError
        try:
            await self._prepare(kind)
            # Where the site does not tell, the first grant does.
            result = await self._or_nothing(lambda: self._site.survey(kind))
        except SlurmPoolError as error:
            result = error
        except Exception as error:
            self._post(unexpected(error, "fetching an image"))
            result = LaunchError(f"The image of kind {kind.name!r} could not be fetched: {error!r}")
        self._post(PreflightDone(kind.name, result))

    async def _or_nothing(self, call: Callable[[], Awaitable[Sequence[T]]]) -> tuple[T, ...]:
        try:
            async with self._surveying, asyncio.timeout(CALL_TIMEOUT):
                return tuple(await call())
        except (Unavailable, TimeoutError):
            return ()
        except Exception as error:
            self._post(unexpected(error, "reading the site's nodes"))
            return ()
