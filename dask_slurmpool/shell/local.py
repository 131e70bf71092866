"""Commands on the driver's host."""

import asyncio
import contextlib
from collections.abc import Sequence
from subprocess import PIPE

from .base import Process, ShellError

_SIGTERM_SECONDS = 1.0


class LocalProcess:
    """A running command on the driver's host."""

    def __init__(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdin
        assert process.stdout
        assert process.stderr
        self._process, self._stdin = process, process.stdin
        self.stdout, self.stderr, self.pid = process.stdout, process.stderr, process.pid

    def write(self, data: bytes) -> None:
        if not self._stdin.is_closing():
            self._stdin.write(data)

    def end_input(self) -> None:
        self._stdin.close()

    async def wait(self) -> int:
        return await self._process.wait()

    async def end(self, grace: float = 0) -> None:
        self.end_input()
        try:
            for seconds in (grace, _SIGTERM_SECONDS):
                with contextlib.suppress(TimeoutError):
                    if self._process.returncode is None:
                        await asyncio.wait_for(self._process.wait(), seconds)
                    return
                with contextlib.suppress(ProcessLookupError):
                    self._process.terminate()
        finally:
            # Kills it if it still runs, and closes pipes that its children may hold open.
            self._process._transport.close()  # type: ignore[attr-defined]
        await self._process.wait()


class LocalShell:
    """Starts commands on the driver's host."""

    async def start(self, argv: Sequence[str]) -> Process:
        try:
            # In its own session, so that Ctrl-C in the driver's terminal does not reach it.
            process = await asyncio.create_subprocess_exec(
                *argv, stdin=PIPE, stdout=PIPE, stderr=PIPE, start_new_session=True
            )
        except (OSError, RuntimeError) as error:  # RuntimeError: no thread can be started
            raise ShellError(f"{argv[0]} cannot be run: {error}") from error
        return LocalProcess(process)

    async def close(self) -> None:
        pass
