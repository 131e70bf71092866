"""Clients' and drivers' connections: finding their keys, counting them, and keeping them."""

import asyncio
import contextlib
import functools
import inspect
import itertools
import json
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, NamedTuple

from distributed import Client, Scheduler
from distributed.comm import Comm
from distributed.comm.tcp import TCP
from distributed.deploy import Cluster
from distributed.security import Security

from ..model.tunables import PROBE_EVERY
from ..node.lease import keep_alive
from ..shell.forks import keep_from_children

_MAY_FIND_KEYS = "_slurmpool_may_find_keys"


class Target(NamedTuple):
    """The scheduler that a client is about to connect to."""

    address: str
    from_file: bool
    has_keys: bool  # from Dask's configuration, or from a security loader
    timeout: float


def find_keys_with(find: Callable[[Target], Awaitable[tuple[str, Security] | None]]) -> None:
    """`find` is asked about each client that has no `security`. With None, nothing changes.

    Dask's security loader cannot change the address, and is not asked about a scheduler file.
    """
    cls: Any = Client
    init, start = cls.__init__, getattr(cls, "_start", None)
    if start is None:  # `check.py` says so when a cluster is made
        return
    position = list(inspect.signature(init).parameters).index("security") - 1

    @functools.wraps(init)
    def note_security(client: Any, *args: Any, **kwargs: Any) -> None:
        security = args[position] if len(args) > position else kwargs.get("security")
        setattr(client, _MAY_FIND_KEYS, security is None)
        init(client, *args, **kwargs)

    @functools.wraps(start)
    async def start_with_keys(client: Any, *args: Any, **kwargs: Any) -> Any:
        # It is unset if this client's own call to the security loader imported the package.
        target = await _target(client) if getattr(client, _MAY_FIND_KEYS, True) else None
        if target and (found := await find(target)):
            client._start_arg, client.security = found
            client.connection_args = client.security.get_connection_args("client")
            client.rpc.connection_args = client.connection_args
        return await start(client, *args, **kwargs)

    cls.__init__, cls._start = note_security, start_with_keys


def shut_down_with(cluster_class: type, shut_down: Callable[[Any], Awaitable[None]]) -> None:
    """`Client.shutdown` only closes its cluster, which would leave a lasting pool running."""
    cls: Any = Client
    if (dasks := getattr(cls, "_shutdown", None)) is None:  # `check.py` says so
        return

    @functools.wraps(dasks)
    async def shutdown(client: Any) -> None:
        cluster = client.cluster
        if issubclass(type(cluster), cluster_class) and not cluster.shutdown_on_close:
            await client.close()
            await shut_down(cluster)
        else:
            await dasks(client)

    cls._shutdown = shutdown


def of_users(scheduler: Scheduler) -> set[str]:
    """The ids of connected clients. One that a task has made stays as long as its worker."""
    return {name for name in scheduler.client_comms if not name.startswith("Client-worker-")}


def has_work(scheduler: Scheduler) -> bool:
    return bool(scheduler.tasks)


def unfinished_tasks(scheduler: Scheduler) -> int:
    unfinished = "waiting", "no-worker", "queued", "processing"
    return sum(task.state in unfinished for task in scheduler.tasks.values())


def keep_alive_for(comm: Comm, seconds: float) -> None:
    """Let the connection end with this process, and after that long a silence of the other host."""
    if isinstance(comm, TCP) and comm.stream:
        keep_alive(comm.stream.socket, PROBE_EVERY, seconds)
        keep_from_children(comm.stream.socket, owner=comm)


def allow_many_clusters(scheduler: Scheduler) -> None:
    """Dask tells only the latest cluster object of the workers that come and go."""
    subscribe, numbers = scheduler.handlers["subscribe_worker_status"], itertools.count()

    def subscribe_beside_others(comm: Comm) -> Any:
        identity = subscribe(comm)
        plugin: Any = scheduler.plugins.pop("worker-status")
        plugin.name = f"worker-status-{next(numbers)}"
        scheduler.plugins[plugin.name] = plugin
        return identity

    scheduler.handlers["subscribe_worker_status"] = subscribe_beside_others


async def subscribe_again(cluster: Any) -> None:
    """Dask's cluster stops following workers for good when its connection drops."""
    cluster._sync_cluster_info_task.cancel()
    cluster._watch_worker_status_task.cancel()
    with contextlib.suppress(OSError):
        await Cluster._start(cluster)


async def _target(client: Any) -> Target | None:
    if client.cluster is not None:
        return None
    from_file = client.scheduler_file is not None
    address = getattr(client, "_start_arg", None)
    if from_file:
        client.status = "connecting"
        address = await _address_in(client.scheduler_file)
    if not isinstance(address, str):
        return None
    has_keys = bool(client.security.get_tls_config_for_role("client")["cert"])
    return Target(address, from_file, has_keys, client._timeout)


async def _address_in(name: Any) -> Any:
    """Waits as Dask does: for the file to appear, and then briefly for its text."""
    while not (file := Path(name)).exists():
        await asyncio.sleep(0.01)
    for _ in range(10):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            return json.loads(file.read_text())["address"]
        await asyncio.sleep(0.01)
    return None
