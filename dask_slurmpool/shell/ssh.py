"""Commands on another host, over one connection that is opened again when it is lost."""

import asyncio
import contextlib
import math
import shlex
import socket
from collections.abc import Sequence
from typing import Any

import asyncssh

from ..model.tunables import SSH_CONNECT_TIMEOUT
from . import ssh_config
from .base import READ_SCRIPT, LoginRefused, Process, ShellError, as_script, framed
from .forks import keep_from_children

_COMMAND = f"bash -c {shlex.quote(READ_SCRIPT)}"
_MOST_JUMPS = 8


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
    """A command in an ssh session."""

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


def keepalive_for(seconds: float) -> dict[str, Any]:
    """The option that keeps a connection through that many seconds of silence."""
    return {"keepalive_count_max": math.ceil(seconds / SSH_CONNECT_TIMEOUT)}


class SshShell:
    """A host that is reached over ssh, perhaps through another."""

    def __init__(self, names: Sequence[str], via: "SshShell | None" = None, **options: Any) -> None:
        """`names` are tried in turn until one resolves."""
        self._names, self._via, self._options = list(dict.fromkeys(names)), via, options
        self._connections: list[asyncssh.SSHClientConnection] = []
        self._connecting = asyncio.Lock()
        self._jump: SshShell | None = None  # unlike `via`, this shell's own
        self._depth = 0

    @property
    def user(self) -> dict[str, str]:
        """The option that logs in elsewhere as the user that this shell is."""
        names = [connection.get_extra_info("username") for connection in self._connections]
        return {"username": names[0]} if names else {}

    async def start(self, argv: Sequence[str]) -> Process:
        # sshd allows ten sessions on a connection; the eleventh needs another.
        tried: list[asyncssh.SSHClientConnection] = []
        while True:
            connection, is_new = await self._open(tried)
            try:
                started = connection.create_process(
                    _COMMAND, encoding=None, request_pty=False, x11_forwarding=False
                )
                process = SshProcess(await asyncio.wait_for(started, SSH_CONNECT_TIMEOUT))
            except (OSError, asyncssh.Error) as error:
                if is_new:
                    raise ShellError(
                        f"ssh to {self._names[0]} opened no session: {error!r}"
                    ) from None
                tried.append(connection)
            else:
                process.write(framed(as_script(argv)))
                return process

    async def close(self) -> None:
        for connection in self._connections:
            connection.abort()
        self._connections.clear()
        if self._jump:
            await self._jump.close()

    async def _open(
        self, tried: Sequence[asyncssh.SSHClientConnection] = ()
    ) -> tuple[asyncssh.SSHClientConnection, bool]:
        """A connection other than those tried, and whether it had to be made."""
        async with self._connecting:
            self._connections = [c for c in self._connections if not c.is_closed()]
            for connection in self._connections:
                if connection not in tried:
                    return connection, False
            self._connections.insert(0, connection := await self._connect())
            if private := connection.get_extra_info("socket"):
                keep_from_children(private, owner=connection)
            return connection, True

    async def _connect(self) -> asyncssh.SSHClientConnection:
        for name in self._names:
            try:
                return await self._log_in(name)
            except (socket.gaierror, asyncssh.ChannelOpenError) as error:  # here, or in a tunnel
                failure: Exception = error
            except (OSError, ValueError, asyncssh.Error) as error:
                failure = error
                break
        raise ShellError(f"ssh to {name} failed: {str(failure) or 'no answer'}.")

    async def _log_in(
        self, name: str, host_key: asyncssh.SSHKey | None = None
    ) -> asyncssh.SSHClientConnection:
        login = await asyncio.to_thread(ssh_config.read, name, host_key, **self._options)
        via = self._via or self._through(login.jumps)
        try:
            return await asyncssh.connect(
                name,
                connect_timeout=SSH_CONNECT_TIMEOUT,
                keepalive_interval=SSH_CONNECT_TIMEOUT,
                tunnel=(await via._open())[0] if via else None,
                **login.options,
            )
        except asyncssh.HostKeyNotVerifiable:
            if key := login.policy.key_to_look_up:  # no command may run in the event loop
                return await self._log_in(name, key)
            raise LoginRefused(f"ssh to {name} was refused: {login.policy.problem}.") from None
        except asyncssh.PermissionDenied as error:
            raise LoginRefused(f"ssh to {name} failed: {error}. {login.advice}") from None

    def _through(self, jumps: Sequence[str]) -> "SshShell | None":
        """The last of ProxyJump's hosts. asyncssh would make the hops with its own defaults."""
        if jumps and self._depth > _MOST_JUMPS:
            raise ShellError("The ProxyJump settings of ssh form a loop.")
        if self._jump is None:
            for jump in jumps:
                host, options = ssh_config.address(jump if "://" in jump else f"ssh://{jump}")
                shared = {k: v for k, v in self._options.items() if k.startswith("keepalive")}
                hop = SshShell([host], **options, **shared)
                hop._jump, hop._depth, self._jump = self._jump, self._depth + 1, hop
        return self._jump
