"""Go once through a worker's first steps, so that the caches that they fill are shared.

A worker that filled them itself would spend time on it, and copy every page that it touched.
"""

import asyncio
import contextlib
import itertools
from collections import abc

import dask.config
from distributed.comm import Comm, connect, listen
from distributed.http.routing import RoutingApplication
from distributed.http.utils import get_handlers
from distributed.security import Security

_TALK_SECONDS = 1
_PLAIN: tuple[object, ...] = ("", b"", 0, 0.0, False, None, [], (), {}, set())
_ABSTRACT = (abc.Mapping, abc.MutableMapping, abc.Sequence, abc.Set, abc.Awaitable)


def rehearse(security: Security) -> None:
    """Call it after the last import: a new abstract class empties the caches of all the others."""
    with contextlib.suppress(Exception):  # a worker that meets the same trouble will report it
        routes()
        asyncio.run(talk(security))
    # An abstract class's first "no" for a type comes from visiting all of its subclasses.
    for example, abstract in itertools.product(_PLAIN, _ABSTRACT):
        isinstance(example, abstract)


def routes() -> RoutingApplication:
    """Building them compiles their patterns."""
    return RoutingApplication(get_handlers(None, dask.config.get("distributed.worker.http.routes")))


async def talk(security: Security) -> None:
    """The first TLS connection loads the system's certificates and OpenSSL's algorithms."""

    async def echo(comm: Comm) -> None:
        await comm.write(await comm.read())
        await comm.close()

    arguments = security.get_connection_args("worker")
    address = f"{'tls' if arguments['ssl_context'] else 'tcp'}://127.0.0.1:0"
    async with (
        asyncio.timeout(_TALK_SECONDS),
        listen(address, echo, deserialize=False, **security.get_listen_args("worker")) as listener,
    ):
        comm = await connect(listener.contact_address, deserialize=False, **arguments)
        await comm.write({"op": "echo", "words": ["text", 1, 0.5, None, (), b""]})
        await comm.read()
        await comm.close()
