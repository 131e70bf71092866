"""Commands on another host, over one connection that is opened again when it is lost."""

import asyncio
import contextlib
import shlex
import socket
from collections.abc import Sequence
from typing import Any

import asyncssh

from ..planning.tunables import SSH_CONNECT_TIMEOUT
from . import ssh_config
from .base import READ_SCRIPT, Process, ShellError, as_script, framed

_COMMAND = f"bash -c {shlex.quote(READ_SCRIPT)}"


class _QuietReader:
    """A lost connection reads as the end of the stream, as a dead process does."""

    def __init__(self, reader: asyncssh.SSHReader[bytes]) -> None:
        self._reader = reader

    async def read(self, n: int = -1) -> bytes:
        try:
            return await self._reader.read(n)
        except (OSError, asyncssh.Error):
            return b""


class SshProcess:
    def __init__(self, process: asyncssh.SSHClientProcess[bytes]) -> None:
        self._process = process
        self.stdout, self.stderr = _QuietReader(process.stdout), _QuietReader(process.stderr)

    def write(self, data: bytes) -> None:
        with contextlib.suppress(OSError):
            self._process.stdin.write(data)

    def end_input(self) -> None:
        with contextlib.suppress(OSError):
            self._process.stdin.write_eof()

    async def wait(self) -> int | None:
        await self._process.wait_closed()
        return self._process.returncode

    async def end(self, grace: float = 0) -> None:
        self.end_input()
        try:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._process.wait_closed(), grace)
        finally:
            if self._process.returncode is None:
                with contextlib.suppress(OSError):
                    self._process.terminate()
            self._process.close()


class SshShell:
    def __init__(self, names: Sequence[str], via: "SshShell | None" = None, **options: Any) -> None:
        """`names` are tried in turn until one resolves."""
        self._names, self._via, self._options = list(dict.fromkeys(names)), via, options
        self._connections: list[asyncssh.SSHClientConnection] = []
        self._connecting = asyncio.Lock()

    @property
    def user(self) -> dict[str, str]:
        """The option that logs in elsewhere as the user that this shell is."""
        names = [connection.get_extra_info("username") for connection in self._connections]
        return {"username": names[0]} if names else {}

    async def start(self, argv: Sequence[str]) -> Process:
        for fresh in (False, True):
            for connection in await self._open(fresh):
                try:
                    started = connection.create_process(
                        _COMMAND, encoding=None, request_pty=False, x11_forwarding=False
                    )
                    process = SshProcess(await asyncio.wait_for(started, SSH_CONNECT_TIMEOUT))
                except (OSError, asyncssh.Error) as error:
                    # sshd allows ten sessions on a connection; the eleventh needs another.
                    failure = error
                else:
                    process.write(framed(as_script(argv)))
                    return process
        raise ShellError(f"ssh to {self._names[0]} opened no session: {failure!r}")

    async def close(self) -> None:
        for connection in self._connections:
            connection.abort()
        self._connections.clear()

    async def _open(self, fresh: bool = False) -> list[asyncssh.SSHClientConnection]:
        async with self._connecting:
            self._connections = [c for c in self._connections if not c.is_closed()]
            if fresh or not self._connections:
                self._connections.insert(0, await self._connect())
            return list(self._connections)

    async def _connect(self) -> asyncssh.SSHClientConnection:
        tunnel: dict[str, Any] = {"tunnel": (await self._via._open())[0]} if self._via else {}
        for name in self._names:
            try:
                options, policy = await asyncio.to_thread(ssh_config.read, name, **self._options)
                return await asyncssh.connect(
                    name,
                    connect_timeout=SSH_CONNECT_TIMEOUT,
                    keepalive_interval=SSH_CONNECT_TIMEOUT,
                    keepalive_count_max=4,
                    **options,
                    **tunnel,
                )
            except asyncssh.HostKeyNotVerifiable:
                raise ShellError(f"ssh to {name} was refused: {policy.objection}.") from None
            except socket.gaierror as error:
                failure: Exception = error
            except (OSError, ValueError, asyncssh.Error) as error:
                failure = error
                break
        raise ShellError(f"ssh to {name} failed: {str(failure) or 'no answer'}.")
