"""The one interface through which every command is run."""

import asyncio
import shlex
from collections.abc import AsyncIterator, Callable, Sequence
from typing import NamedTuple, Protocol

from ..model.tunables import COMMAND_TIMEOUT

# Runs the script that comes first on standard input, up to a NUL, and leaves the rest unread.
# So a script is on no command line, and never meets a login shell that is not bash.
READ_SCRIPT = 'IFS= read -r -d "" script; eval "$script"'
_LONGEST_LINE = 8 * 2**20


class ShellError(Exception):
    """The command could not be started, or did not answer."""


class LoginRefused(ShellError):
    """Trying again would not help, and sshd blocks those who do."""


class Reader(Protocol):
    """One of a process's output streams."""

    async def read(self, n: int = -1) -> bytes: ...


class Process(Protocol):
    """A command that has been started."""

    @property
    def stdout(self) -> Reader: ...

    @property
    def stderr(self) -> Reader: ...

    def write(self, data: bytes) -> None:
        """Never waits, and does nothing once the process has gone."""

    def end_input(self) -> None: ...

    async def wait(self) -> int | None:
        """The exit status; None if the connection was lost first."""

    async def end(self, grace: float = 0) -> None:
        """Close its input, give it `grace` seconds to exit, and then make it."""


class Shell(Protocol):
    """A host on which commands can be started."""

    async def start(self, argv: Sequence[str]) -> Process: ...

    async def close(self) -> None: ...


class Reply(NamedTuple):
    """How a command ended, and what it printed."""

    status: int
    stdout: str
    stderr: str


async def run(
    shell: Shell, argv: Sequence[str], stdin: str = "", timeout: float | None = COMMAND_TIMEOUT
) -> Reply:
    return await finish(await shell.start(argv), stdin, timeout)


async def finish(process: Process, stdin: str, timeout: float | None = COMMAND_TIMEOUT) -> Reply:
    """Give a process all its input, and wait for its end."""
    try:
        async with asyncio.timeout(timeout):
            process.write(stdin.encode(errors="surrogateescape"))
            process.end_input()
            out, err = await asyncio.gather(process.stdout.read(), process.stderr.read())
            status = await process.wait()
    except TimeoutError:
        raise ShellError(f"no answer within {timeout:g} s") from None
    finally:
        await process.end()
    if status is None:
        raise ShellError("the connection was lost")
    return Reply(status, out.decode(errors="replace"), err.decode(errors="replace"))


async def lines(reader: Reader) -> AsyncIterator[bytes]:
    unfinished = bytearray()
    while chunk := await reader.read(1 << 16):
        *whole, rest = chunk.split(b"\n")
        for line in whole:
            yield bytes(unfinished) + line
            unfinished.clear()
        if len(unfinished) < _LONGEST_LINE:
            unfinished += rest
        await asyncio.sleep(0)  # a reader with data at hand never yields by itself
    if unfinished:
        yield bytes(unfinished)


async def copy_lines(reader: Reader, sink: Callable[[str], object]) -> None:
    async for line in lines(reader):
        sink(line.decode(errors="replace") + "\n")


def framed(script: str) -> bytes:
    """`script` as `READ_SCRIPT` reads it."""
    return script.encode(errors="surrogateescape") + b"\0"


def as_script(argv: Sequence[str]) -> str:
    return f"exec {shlex.join(argv)}"
