"""This machine as a site with one node, and no Slurm. A job is a process that holds its lease."""

import asyncio
import itertools
import math
import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from dask.system import CPU_COUNT
from distributed.system import MEMORY_LIMIT

from ..model.jobs import Grant, JobStatus
from ..model.kinds import Kind
from ..model.ledger import Node, Request
from ..model.offers import NodeClass
from ..model.sizes import Size
from ..shell.base import Process, ShellError
from ..shell.local import LocalShell
from .site import NotSubmitted, Site, Unavailable

NODE = "localhost"


class LocalSite(Site):
    """Grants this machine at once, for as long as it is wanted."""

    def __init__(self) -> None:
        self._capacity = Size(CPU_COUNT, MEMORY_LIMIT, _count_gpus())
        self._jobs: dict[str, Process] = {}
        self._ids = itertools.count(1)

    async def open(self, on_change: Callable[[], None]) -> None:
        pass

    async def survey(self, kind: Kind) -> tuple[NodeClass, ...]:
        return (NodeClass(frozenset([NODE]), self._capacity, shareable=False),)

    async def submit(self, request: Request, lease: str) -> str:
        if NODE in request.exclude:
            raise NotSubmitted("This machine is the only node.", "terminal")
        try:
            process = await LocalShell().start(["bash", "-c", self.script(request, lease)])
        except ShellError as error:
            raise Unavailable(str(error)) from error
        self._jobs[job_id := str(next(self._ids))] = process
        return job_id

    async def query(self, job_ids: Collection[str]) -> Mapping[str, JobStatus]:
        return dict.fromkeys(self._jobs, JobStatus("RUNNING", math.inf, frozenset([NODE])))

    async def describe(self, job_id: str) -> Grant:
        node = Node(NODE, self._capacity, gpu_ids=tuple(range(int(self._capacity.gpus))))
        return Grant((node,), math.inf, math.inf)

    def failed_before_start(self, job_id: str) -> str:
        return ""

    async def cancel(self, job_ids: Collection[str]) -> None:
        ended = [self._jobs.pop(job_id) for job_id in job_ids if job_id in self._jobs]
        await asyncio.gather(*(process.end() for process in ended))

    def script(self, request: Request, lease: str) -> str:
        return f"export SLURMD_NODENAME={NODE}\n{lease}"

    async def cancel_all(self, job_ids: Collection[str]) -> None:
        await self.cancel(list(self._jobs))

    async def close(self) -> None:
        await self.cancel_all(())


def _count_gpus() -> int:
    for name in ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"):
        if name in os.environ:
            return len([device for device in os.environ[name].split(",") if device])
    return len(list(Path("/dev").glob("nvidia[0-9]*")))
