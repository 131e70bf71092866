"""Give a `Client` its address and keys as it starts.

Dask's security loader cannot change the address, and is not asked about a scheduler file.
"""

import asyncio
import contextlib
import functools
import inspect
import json
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, NamedTuple

from distributed import Client
from distributed.security import Security

_MAY_FIND_KEYS = "_slurmpool_may_find_keys"


class Target(NamedTuple):
    """The scheduler that a client is about to connect to."""

    address: str
    from_file: bool
    has_keys: bool  # from Dask's configuration, or from a security loader
    timeout: float


def find_keys_with(find: Callable[[Target], Awaitable[tuple[str, Security] | None]]) -> None:
    """`find` is asked about each client that has no `security`. With None, nothing changes."""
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
