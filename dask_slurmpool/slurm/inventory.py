"""Ask Slurm's commands which nodes a kind could get, and what a job has got."""

import asyncio
import contextlib

from ..model.jobs import Grant
from ..model.kinds import Kind
from ..model.offers import NodeClass
from ..planning.offers import for_kind
from . import capacity, parsers
from .client import SlurmClient
from .site import Unavailable


async def survey(slurm: SlurmClient, kind: Kind) -> tuple[NodeClass, ...]:
    columns = f"--format={parsers.SINFO_FORMAT}"
    nodes, partitions, config = await asyncio.gather(
        slurm.ask("sinfo", "--noheader", "--all", "--exact", columns),
        slurm.ask("scontrol", "--all", "--oneliner", "show", "partition"),
        slurm.config(),
        return_exceptions=True,
    )
    if isinstance(nodes, BaseException):
        raise nodes
    threads = capacity.threads_per_core(kind)
    classes = parsers.sinfo(nodes, _optional(partitions), _optional(config), threads)
    return for_kind(kind, await asyncio.to_thread(list, classes))


async def describe(slurm: SlurmClient, job_id: str) -> Grant:
    # Where nodes are private, Slurm 24.11 and later print the job and then fail.
    shown = await slurm.ask("scontrol", "--details", "show", "job", job_id, enough=" CPU_IDs=")
    job, nodes = parsers.record(shown, job_id), ""
    if names := parsers.granted_nodes(job):
        with contextlib.suppress(Unavailable):  # private, perhaps
            nodes = await slurm.ask("scontrol", "--oneliner", "show", "node", names)
    return parsers.grant(job, nodes)


def _optional(reply: str | BaseException) -> str:
    if isinstance(reply, Unavailable):
        return ""
    if isinstance(reply, BaseException):
        raise reply
    return reply
