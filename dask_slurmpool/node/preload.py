"""Run a worker's first steps once before forking, so that all workers share the filled caches.

A worker that filled them itself would spend time on it, and copy every page that it touched.
"""

import asyncio
import contextlib
import inspect
import itertools
import os
import sys
from collections import abc
from types import ModuleType
from typing import Any

import dask.config
from distributed.comm import Comm, connect, listen
from distributed.http.routing import RoutingApplication
from distributed.http.utils import get_handlers
from distributed.security import Security

_ECHO_SECONDS = 1
_PLAIN: tuple[object, ...] = ("", b"", 0, 0.0, False, None, [], (), {}, set())
_ABSTRACT = (abc.Mapping, abc.MutableMapping, abc.Sequence, abc.Set, abc.Awaitable)


def fill_caches(security: Security) -> None:
    """Call it after the last import: a new abstract class empties the caches of all the others."""
    with contextlib.suppress(Exception):  # a worker that hits the same error will report it
        routes()
        index_modules()
        asyncio.run(talk(security))
        find_plugins()
    # An abstract class's first negative `isinstance` for a type visits all of its subclasses.
    for example, abstract in itertools.product(_PLAIN, _ABSTRACT):
        isinstance(example, abstract)


def routes() -> RoutingApplication:
    """Building them compiles their patterns."""
    return RoutingApplication(get_handlers(None, dask.config.get("distributed.worker.http.routes")))


def index_modules() -> None:
    """Dask calls `inspect.getmodule` when a task first fails, or is rescheduled as in a shuffle.

    That would resolve every module's path: some 10,000 calls to a shared file system per worker.
    """
    for name, file in module_files():
        inspect._filesbymodname[name] = file  # type: ignore[attr-defined]
        inspect.modulesbyfile[os.path.normpath(file)] = _names(name).get("__name__", name)


def module_files() -> list[tuple[str, str]]:
    return [(name, file) for name in list(sys.modules) if (file := _names(name).get("__file__"))]


def _names(module: str) -> dict[str, Any]:
    """Read so that a lazy module stays lazy."""
    found = sys.modules.get(module)
    return object.__getattribute__(found, "__dict__") if issubclass(type(found), ModuleType) else {}


def find_plugins() -> None:
    """narwhals, and so scikit-learn, looks for plugins in every installed package at first use."""
    if plugins := sys.modules.get("narwhals.plugins"):
        plugins._discover_entrypoints()


async def talk(security: Security) -> None:
    """The first TLS connection loads the system's certificates and OpenSSL's algorithms."""

    async def echo(comm: Comm) -> None:
        await comm.write(await comm.read())
        await comm.close()

    arguments = security.get_connection_args("worker")
    address = f"{'tls' if arguments['ssl_context'] else 'tcp'}://127.0.0.1:0"
    async with (
        asyncio.timeout(_ECHO_SECONDS),
        listen(address, echo, deserialize=False, **security.get_listen_args("worker")) as listener,
    ):
        comm = await connect(listener.contact_address, deserialize=False, **arguments)
        await comm.write({"op": "echo", "words": ["text", 1, 0.5, None, (), b""]})
        await comm.read()
        await comm.close()
