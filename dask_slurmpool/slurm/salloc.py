"""One salloc process. It lives as long as its job, whose lease it runs through srun."""

import asyncio
import contextlib
import math
import re
import resource
import shlex
import time
from collections import deque
from collections.abc import Callable

import psutil

from ..debug import debug
from ..limits import limit_on
from ..model.jobs import Progress
from ..model.tunables import COMMAND_TIMEOUT, SALLOC_THREADS, SALLOCS_SHARE, TIDY_END
from ..settings.cluster import Settings
from ..shell.base import Process, copy_lines
from ..shell.leases import outlasting_notice
from ..shell.local import LocalProcess
from .refusals import failed_submission
from .site import Unavailable

_JOB_ID = re.compile(r"(?:Pending|Granted) job allocation (\d+)")
# salloc says the second only if it had to wait for the nodes.
_STEPS: dict[str, Progress] = {"Granted job allocation": "granted", "are ready for job": "ready"}


def lease_step(lease: str, nodes: int, settings: Settings) -> list[str]:
    """salloc's command. A killed salloc releases nothing, so the nodes must cancel the job."""
    scancel = shlex.join(settings.command("scancel"))
    quiet = ">/dev/null 2>&1"  # with srun gone, a wrapper that printed would die of it
    # A lease that was killed fails the job, which tells the pool that a task may have done it.
    exit_unless_lost = "status=$?; ((status == 0 || status > 128)) && exit $status"
    cancel = f'until {scancel} "$SLURM_JOB_ID" {quiet}; do sleep 5; done'
    return [
        *settings.command("srun"),
        *(f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1", "--job-name=lease"),
        *("--overlap", "--mem=0", "--gres=none", "--mpi=none", "--input=none", "--export=ALL"),
        *("--no-kill", "--kill-on-bad-exit=0", "--wait=0"),
        *("bash", "-c", f"{outlasting_notice(lease)}\n{exit_unless_lost}\n{cancel}"),
    ]


def most_sallocs() -> float:
    """At its limit on processes, the driver could no longer even run scancel."""
    return limit_on(resource.RLIMIT_NPROC).soft * SALLOCS_SHARE / SALLOC_THREADS


class Salloc:
    """Reads what one salloc prints, to learn its job's id and progress."""

    def __init__(self, process: Process, on_change: Callable[[], None]) -> None:
        self.progress: Progress = "unknown"
        self._process, self._on_change = process, on_change
        self._lines: deque[str] = deque(maxlen=30)
        self._job_id: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()
        self._exited_at = math.inf
        self._listening = asyncio.create_task(self._listen())

    @property
    def output(self) -> str:
        return "".join(self._lines)

    @property
    def running(self) -> bool:
        return not self._listening.done()

    @property
    def forgettable(self) -> bool:
        """Whether it exited so long ago that nobody will ask for its output."""
        return time.monotonic() - self._exited_at > COMMAND_TIMEOUT

    async def answered(self, seconds: float) -> None:
        """Wait, that long at most, until Slurm has taken or refused the job."""
        await asyncio.wait([self._job_id], timeout=seconds)

    async def job_id(self) -> str:
        await self.answered(COMMAND_TIMEOUT)
        if self._job_id.done() and (job_id := self._job_id.result()):
            return job_id
        answered = self._job_id.done()
        await self._process.end()
        error = failed_submission(self.output)
        if answered and not isinstance(error, Unavailable):
            raise error
        # Never `Unconfirmed`: a job whose salloc has gone is of no use, and is cancelled.
        raise Unavailable(self.output.strip() or "salloc did not answer")

    def shield_lease(self) -> None:
        """Kill the child that srun keeps to end its step if srun is killed.

        Otherwise a SIGKILL of everything on this host could take the lease with it, and leave
        the job running with nothing to end it.
        """
        with contextlib.suppress(psutil.Error):
            for process in self._family():
                parent = process.parent()
                if parent and process.name() == parent.name() == "srun" and not process.children():
                    process.kill()

    async def kill(self) -> None:
        """End salloc and its srun without a word to Slurm. The job is cancelled, or ends itself."""
        await asyncio.wait([self._listening], timeout=TIDY_END)
        for process in reversed(self._family()):  # srun's child would end the lease's step
            with contextlib.suppress(psutil.Error):
                process.kill()
        await self._listening

    def _family(self) -> list[psutil.Process]:
        assert isinstance(self._process, LocalProcess)
        with contextlib.suppress(psutil.Error):
            if self.running:
                salloc = psutil.Process(self._process.pid)
                return [salloc, *salloc.children(recursive=True)]
        return []

    async def _listen(self) -> None:
        streams = self._process.stdout, self._process.stderr
        await asyncio.gather(*(copy_lines(stream, self._hear) for stream in streams))
        await self._process.end(grace=1)
        if not self._job_id.done():
            self._job_id.set_result(None)
        self._exited_at, self.progress = time.monotonic(), "abandoned"
        self._on_change()

    def _hear(self, line: str) -> None:
        debug("salloc said: %s", line.strip())
        self._lines.append(line)
        if not self._job_id.done() and (match := _JOB_ID.search(line)):
            self._job_id.set_result(match[1])
        for words, progress in _STEPS.items():
            if words in line:
                self.progress = progress
                self._on_change()
