"""The server's end of leases.

A lease is a TCP connection from a small program (`node/lease.py`) to this server. Whatever runs
that program cleans up when it returns: a job ends itself, an agent is killed. In the other
direction, a connection that drops is how the server hears at once of a lost node.
"""

import asyncio
import contextlib
import inspect
import os
import secrets
import shlex
import socket
import struct
import sys
from collections.abc import Callable, Iterator, Sequence

from ..errors import SettingsError
from ..model.ledger import NodeKey
from ..model.tunables import NODE_SILENCE, PROBE_EVERY, TIDY_END
from ..node import lease as program
from ..node.lease import NO_PYTHON
from ..shell.forks import keep_from_children
from ..shell.leases import OnDrop, Place
from ..tasks import Yielder

_FIRST_LINE_SECONDS = 30
# Of Linux's `struct tcp_info`: the milliseconds since the other kernel last acknowledged anything.
_LAST_ACK = struct.Struct("56xI")
_PROGRAM = shlex.quote(inspect.getsource(program))
_OTHER_PYTHONS = ("python3", "/usr/bin/python3", "/usr/libexec/platform-python")
# The statuses of a Python that is too old or needs a newer libc, is for another architecture,
# lacks a library, or is for a newer CPU.
_CANNOT_RUN = "1|126|127|132"


class Lease:
    """One program's worth of connections: one from each node that runs it."""

    def __init__(
        self, server: "LeaseServer", on_drop: OnDrop, on_take: Callable[[], None], place: Place
    ) -> None:
        self.token = f"lease-{secrets.token_hex(8)}"  # the debug log knows it by this form
        self.taken = asyncio.Event()
        self.route = ""  # the driver's address, as the first node to connect knows it
        self.has_notice = False  # whether Slurm has begun to end the job that it is in
        self.dropped = asyncio.Event()
        self._server, self._on_drop, self._on_take = server, on_drop, on_take
        self._place = place
        self._holders: dict[str, asyncio.StreamWriter] = {}

    def script(self) -> str:
        """Shell that holds this lease. Its status is one of those in `node/lease.py`."""
        return self._server.script(self.token)

    def end_in(self, seconds: float) -> None:
        for writer in self._holders.values():
            writer.write(f"{seconds:.1f}\n".encode())

    async def give_back(self) -> None:
        """Let the program end by itself: Slurm then frees the node seconds sooner."""
        self.end_in(0)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(TIDY_END):
                while self._holders:
                    await asyncio.sleep(0.005)

    def silences(self) -> Iterator[tuple[NodeKey, float]]:
        """For how many seconds each holder's kernel has not answered ours."""
        for name, writer in list(self._holders.items()) if self._place is not None else ():
            key = (
                self._place if isinstance(self._place, NodeKey) else NodeKey(self._place or 0, name)
            )
            with contextlib.suppress(OSError):
                connection = writer.get_extra_info("socket")
                info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _LAST_ACK.size)
                yield key, _LAST_ACK.unpack(info)[0] / 1000

    def close(self) -> None:
        self._server.leases.pop(self.token, None)
        for writer in self._holders.values():
            writer.transport.abort()
        self._holders.clear()

    async def serve(
        self, node: str, route: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        if node in self._holders:
            return
        self._holders[node] = writer
        writer.write(b"+")
        self.route = self.route or route
        self.taken.set()
        self._on_take()
        silent = False
        try:
            while await reader.read(1) == program.NOTICE:
                if not self.has_notice and isinstance(self._place, int):
                    self.has_notice = True
                    self._server.on_notice(self._place)
        except OSError as error:
            silent = not isinstance(error, ConnectionError)
        self.dropped.set()
        if self._holders.pop(node, None):
            self._on_drop(node, silent)


class LeaseServer:
    """Listens for the holders of all the pool's leases."""

    def __init__(self, seconds: float, on_notice: Callable[[int], None] = lambda _: None) -> None:
        """`on_notice` is given each allocation that Slurm has begun to end."""
        self.on_notice = on_notice
        self.routes: list[str] = []  # the driver's addresses, the last to work first
        self.port = 0
        self.leases: dict[str, Lease] = {}
        self._seconds = seconds
        self._server: asyncio.Server | None = None
        self._connections: dict[asyncio.StreamWriter, asyncio.Task[None]] = {}

    async def open(self, host: str, port: int, routes: Sequence[str]) -> None:
        self.routes = list(routes)
        try:
            self._server = await asyncio.start_server(self._accept, host, port, backlog=4096)
        except OSError as error:
            raise SettingsError(f"lease_port={port}: {error}") from None
        self.port = self._server.sockets[0].getsockname()[1]
        keep_from_children(self._server.sockets[0], owner=self._server)

    def stop_listening(self) -> None:
        """Free the port, and keep the leases that are taken."""
        if self._server:
            self._server.close()

    async def silences(self) -> dict[NodeKey, float]:
        """For each node that holds a lease. Other systems than Linux only tell when one drops."""
        found: dict[NodeKey, float] = {}
        pause = Yielder()
        for lease in list(self.leases.values()) if sys.platform == "linux" else ():
            for node, seconds in lease.silences():
                found[node] = min(seconds, found.get(node, seconds))
            await pause()
        return found

    async def close(self) -> None:
        for lease in list(self.leases.values()):
            lease.close()
        self.stop_listening()
        for writer in self._connections:
            writer.transport.abort()
        await asyncio.gather(*self._connections.values())

    def grant(
        self, on_drop: OnDrop, on_take: Callable[[], None] = lambda: None, place: Place = None
    ) -> Lease:
        lease = Lease(self, on_drop, on_take, place)
        self.leases[lease.token] = lease
        return lease

    @property
    def advice(self) -> str:
        """What to tell someone whose job could not take its lease."""
        tried = ", ".join(f"{host}:{self.port}" for host in self.routes)
        return (
            f"Its nodes need Python 3 and a route to one of {tried}. If a firewall is in the way, "
            "open two ports and name them in `lease_port` and `scheduler_options`, or pass "
            "server='job'."
        )

    def script(self, token: str) -> str:
        """The driver's Python comes first, with the libraries that it may need to start."""
        pythons = shlex.join([sys.executable, *_OTHER_PYTHONS])
        arguments = shlex.join([token, f"{self._seconds:g}", str(self.port), *self.routes])
        message = shlex.quote(f"{NO_PYTHON}. Tried {pythons}.")
        return f"""\
hold_lease() {{
local python code libraries={shlex.quote(os.environ.get("LD_LIBRARY_PATH", ""))}
for python in {pythons}; do
    command -v "$python" >/dev/null &&
        LD_LIBRARY_PATH=$libraries${{libraries:+${{LD_LIBRARY_PATH:+:}}}}${{LD_LIBRARY_PATH-}} \\
        "$python" -I -S -c {_PROGRAM} {arguments}
    code=$? libraries=
    case $code in {_CANNOT_RUN}) ;; *) return $code ;; esac
done
echo {message} >&2
return 127
}}
hold_lease"""

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        keep_from_children(writer.get_extra_info("socket"), owner=writer)
        self._connections[writer] = asyncio.create_task(self._serve(reader, writer))

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            with contextlib.suppress(OSError, ValueError):
                # The planner gives up on a silent node first. This is for where it cannot tell.
                longest = max(self._seconds, NODE_SILENCE) + PROBE_EVERY
                program.keep_alive(writer.get_extra_info("socket"), PROBE_EVERY, longest)
                first_line = await asyncio.wait_for(reader.readline(), _FIRST_LINE_SECONDS)
                token, node, route = first_line.decode().split()
                if token in self.leases and route in self.routes:
                    self.routes.sort(key=lambda known: known != route)
                    await self.leases[token].serve(node, route, reader, writer)
        finally:
            writer.transport.abort()
            del self._connections[writer]
