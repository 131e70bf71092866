"""What a driver and a server outside it send each other. Both are of the same release."""

import asyncio
import contextlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import cloudpickle
from distributed.comm import Comm

from ..errors import SettingsError
from ..model.kinds import Kind
from ..model.snapshot import Snapshot

# The scheduler's handlers.
CALL, ATTACH, DASHBOARD = "slurmpool_call", "slurmpool_attach", "slurmpool_dashboard"


class About(NamedTuple):
    """What stays the same for a server's whole life."""

    host: str
    dashboard: tuple[str, int, str, str]  # as `Dashboard.place`
    lease_timeout: float
    local_browser: bool  # as `links.access` takes it


class Seen(NamedTuple):
    """How many of the server's messages and kinds a driver has."""

    messages: int | None  # none for a driver that wants only new ones
    kinds: int


class Ending(NamedTuple):
    """A server's last words."""

    text: str
    snapshot: Snapshot
    logs: Mapping[str, str]


class News(NamedTuple):
    """What a driver has not seen. It comes with every answer."""

    messages: list[tuple[int, int, str]]  # each with its number and its level
    next_message: int
    kinds: Mapping[str, Kind] | None
    ending: Ending | None


def pack(arguments: Mapping[str, Any]) -> dict[str, bytes]:
    """Each on its own, so that one which cannot cross to another process is named."""
    return {name: _convert(name, cloudpickle.dumps, value) for name, value in arguments.items()}


def unpack(packed: Mapping[str, bytes]) -> dict[str, Any]:
    return {name: _convert(name, cloudpickle.loads, value) for name, value in packed.items()}


def _convert(name: str, convert: Any, value: Any) -> Any:
    try:
        return convert(value)
    except Exception as error:
        raise SettingsError(
            f"{name} cannot be sent to a server in another process: {error!r}. "
            "Give plain values and things that it can import, or use server='driver'."
        ) from None


async def carry(comm: Comm, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """Pass bytes both ways between a TCP connection and one of Dask's, until either ends."""

    async def send() -> None:
        with contextlib.suppress(OSError):
            while chunk := await reader.read(1 << 16):
                await comm.write(chunk)
        await comm.close()

    sending = asyncio.create_task(send())
    try:
        with contextlib.suppress(OSError):
            while True:
                writer.write(await comm.read())
                await writer.drain()
    finally:
        sending.cancel()
        writer.close()
        comm.abort()
