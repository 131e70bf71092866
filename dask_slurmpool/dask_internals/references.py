"""Whether anything but Dask's own machinery refers to a cluster or to its clients.

Python never collects either, since their background tasks hold them. So the references that those
hold are counted, and compared with all that there are. One that is not recognised counts as the
user's, which only ever keeps a pool open.
"""

import asyncio
import contextlib
import gc
import sys
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from distributed import Client, default_client


def abandoned_clients(cluster: "weakref.ref[Any]") -> list[Client] | None:
    """The cluster's clients, if the user can reach neither it nor them. Call it on their loop."""
    clients = [weakref.ref(one) for one in list(Client._instances) if one.cluster is cluster()]
    with contextlib.suppress(ValueError):
        if default_client().cluster is cluster():  # `compute` finds it with no variable
            return None
    of_cluster = [*_parts_of_cluster(cluster()), *(vars(client()) for client in clients)]
    if _has_others(cluster, of_cluster):
        return None
    if any(_has_others(client, list(_parts_of_client(client()))) for client in clients):
        return None
    return [one for client in clients if (one := client())]


def _has_others(target: "weakref.ref[Any]", holders: Iterable[object]) -> bool:
    distinct = {id(holder): holder for holder in holders}
    for holder in list(distinct.values()):  # an object's attributes; a wrapper's arguments
        if not isinstance(holder, dict):
            inner = (one for one in gc.get_referents(holder) if type(one) in (dict, tuple))
            distinct |= {id(one): one for one in inner}
    own = sum(one is target() for one in gc.get_referents(*distinct.values()))
    return sys.getrefcount(target()) - 1 > own  # the call's argument is one


def _parts_of_cluster(cluster: Any) -> Iterator[object]:
    yield from _coroutines(cluster._watch_worker_status_task)
    yield from _coroutines(cluster._sync_cluster_info_task)


def _parts_of_client(client: Any) -> Iterator[object]:
    yield from _coroutines(client._handle_report_task)
    yield from (periodic.callback for periodic in client._periodic_callbacks.values())
    yield from client._stream_handlers.values()
    yield from client._state_handlers.values()
    yield from client.extensions.values()
    yield client.datasets
    yield getattr(client, "_started", None)  # of an asynchronous one: a task whose result it is


def _coroutines(task: asyncio.Task[None] | None) -> Iterator[object]:
    coroutine = task.get_coro() if task else None
    while hasattr(coroutine, "cr_await"):
        yield coroutine
        coroutine = coroutine.cr_await  # type: ignore[union-attr]
