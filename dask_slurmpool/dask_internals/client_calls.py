"""Make `scatter`, `restart` and joblib's Dask backend work with a pool, from any process.

Each only adds to what it sends to the scheduler, whose side is in `handlers.py`.
"""

import contextlib
import functools
import importlib.util
import pickle
from collections.abc import Callable
from typing import Any

from dask.utils import parse_timedelta
from distributed import Client

from ..model.driver import Driver
from .handlers import IS_POOL, OF_KIND


class ClientCalls:
    """Replaces those methods in their classes, and puts them back."""

    def __init__(self, kind: Callable[[], str | None], driver: Callable[[], Driver]) -> None:
        """`kind` is the one that the caller's work is sent to, and `driver` its process now."""
        self._kind, self._driver = kind, driver
        self._undo: list[tuple[type, str, Any]] = []

    @property
    def installed(self) -> bool:
        return bool(self._undo)

    def install(self) -> None:
        if self.installed:
            return
        self._wrap(Client, "_scatter", self._scatter)
        self._wrap(Client, "_restart", self._restart)
        if importlib.util.find_spec("joblib"):
            with contextlib.suppress(ImportError, AttributeError):
                from joblib._dask import DaskDistributedBackend

                self._wrap(DaskDistributedBackend, "effective_n_jobs", self._effective_n_jobs)

    def remove(self) -> None:
        while self._undo:
            setattr(*self._undo.pop())

    def _wrap(self, owner: type, name: str, wrapper: Callable[..., Any]) -> None:
        original = getattr(owner, name)
        self._undo.append((owner, name, original))
        setattr(owner, name, functools.partialmethod(lambda *a, **k: wrapper(*a, **k), original))

    async def _scatter(
        self, client: Client, dasks: Any, data: Any, workers: Any = None, **options: Any
    ) -> Any:
        if workers is None and (kind := self._kind()) and await _is_pool(client):
            workers = [OF_KIND + kind]
        return await dasks(client, data, workers=workers, **options)

    async def _restart(self, client: Any, dasks: Any, timeout: Any, wait_for_workers: bool) -> None:
        await dasks(client, timeout=timeout, wait_for_workers=wait_for_workers)
        if await _is_pool(client):
            given = isinstance(timeout, str | int | float)
            await client.scheduler.slurmpool_refresh(
                driver=pickle.dumps(None if await _is_tunnelled(client) else self._driver()),
                timeout=parse_timedelta(timeout) if given else 4 * client._timeout,
                wait=wait_for_workers,
            )

    def _effective_n_jobs(self, backend: Any, joblibs: Any, n_jobs: Any) -> Any:
        """joblib counts the threads that there are now. With one, it runs everything in place."""
        client, kind = backend.client, self._kind()

        async def most_threads() -> Any:
            return await _is_pool(client) and await client.scheduler.slurmpool_threads(kind=kind)

        threads = 0 if client.asynchronous else client.sync(most_threads)
        return max(2, threads) if threads else joblibs(backend, n_jobs)


async def _is_tunnelled(client: Any) -> bool:
    """Then this is another computer, whose paths and variables mean nothing to workers."""
    dialled, own = client.scheduler.address, (await client.scheduler.identity())["address"]
    return bool("://127.0.0.1:" in dialled and dialled != own)


async def _is_pool(client: Any) -> bool:
    return bool(await client.scheduler.get_metadata(keys=[IS_POOL], default=False))
