"""The small job that a server runs in, and Slurm's commands about a pool from outside it."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ..errors import JobRefusedError
from ..model.jobs import JobStatus
from ..model.kinds import Kind
from ..model.offers import NodeClass
from ..settings import directives, values
from ..settings.cluster import Settings
from ..shell.base import ShellError
from ..shell.local import LocalShell
from . import parsers
from .client import SlurmClient
from .refusals import failed_submission
from .site import NotSubmitted, Unavailable

Options = Mapping[str, str | None]

_MEMORY = "4G"
_MINUTES = 24 * 60
# A job in another partition than the workers' may be refused for having these.
_OF_A_PARTITION = ("qos", "reservation")


class Partition(NamedTuple):
    """What matters of a partition to a job that needs one CPU for a long time."""

    name: str
    is_default: bool
    shares_nodes: bool
    only_gpus: bool
    minutes: float


class ServerJob:
    """Submits, finds and cancels the job of one pool's server. Any call may raise `Unavailable`."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._slurm = settings, SlurmClient(LocalShell(), settings)
        # The pool takes any other job with its own name for an orphan.
        self.name = f"{settings.pool_name}-server"
        self._user = f"--user={os.getuid()}"

    def cancel_argv(self, name: str) -> list[str]:
        return self._slurm.argv("scancel", self._user, f"--name={name}")

    async def cancel(self, name: str) -> None:
        await self._slurm.ask("scancel", self._user, f"--name={name}")

    async def status(self) -> JobStatus | None:
        """None once it has ended."""
        columns = f"--format={parsers.SQUEUE_FORMAT}"
        text = await self._slurm.ask(
            "squeue", "--noheader", "--all", "--local", self._user, f"--name={self.name}", columns
        )
        return next((job for _, _, job in parsers.squeue(text) if job.phase != "ended"), None)

    async def choices(self, kind: Kind) -> list[Options]:
        """The options to try, the best first. `kind` is the pool's first."""
        try:
            partitions = _partitions(
                await self._slurm.ask(
                    "sinfo", "--noheader", "--exact", f"--format={parsers.SINFO_FORMAT}"
                ),
                await self._slurm.ask("scontrol", "--oneliner", "show", "partition"),
            )
        except Unavailable:  # private, perhaps
            partitions = []
        return list(choices(partitions, dict(kind.source), self._settings.server_directives))

    async def submit(self, options: Options, script: str, output: str) -> None:
        """Raises `NotSubmitted` if Slurm objects to it."""
        ours = {"job-name": self.name, "no-requeue": None, "open-mode": "append", "export": "ALL"}
        await self._sbatch({**options, **ours, "output": output.replace("%", "%%")}, script)

    async def refusal_of(self, kind: Kind) -> str:
        """What Slurm says against a job for that kind from this host, if anything."""
        try:
            await self._sbatch({**dict(kind.source), "test-only": None}, "#!/bin/bash\n")
        except NotSubmitted as error:
            return str(error)
        except Unavailable:
            pass
        return ""

    async def _sbatch(self, options: Options, script: str) -> None:
        words = [word for option in options.items() for word in directives.spell(*option)]
        try:
            reply = await self._slurm.run(self._slurm.argv("sbatch", *words), script)
        except ShellError as error:
            raise Unavailable(f"sbatch: {error}") from error
        if reply.status:
            raise failed_submission(reply.stderr or reply.stdout)


def choices(partitions: Sequence[Partition], workers: Options, own: Options) -> Iterator[Options]:
    """Options for the server's job, from the workers' and under the user's `own`.

    A day is asked for, since the pool ends with it. A limit that cannot be seen from here may
    refuse that, and will allow the workers' walltime.
    """
    named = (own.get("partition") or workers.get("partition") or "").split(",")
    walltime = workers.get("time")
    wanted = max(_MINUTES, values.minutes(walltime) if walltime else 0)

    def is_named(partition: Partition) -> bool:
        return partition.name in named if any(named) else partition.is_default

    def rank(one: Partition) -> tuple[object, ...]:
        short = -min(one.minutes, wanted)
        return not one.shares_nodes, one.only_gpus, short, not is_named(one), not one.is_default

    usable = [p for p in partitions if is_named(p) or (p.shares_nodes and "partition" not in own)]
    unseen = Partition(",".join(named), True, True, False, math.inf)
    seen: list[Options] = []
    for partition in sorted(usable, key=rank) or [unseen]:
        kept = ("account", *(_OF_A_PARTITION if is_named(partition) else ()))
        minutes = min(partition.minutes, wanted)
        memories: list[Options] = [{"mem": _MEMORY}, {"mem-per-cpu": _MEMORY}, {}]
        for time in ("UNLIMITED" if math.isinf(minutes) else str(int(minutes)), walltime):
            for memory in [{}] if any(name.startswith("mem") for name in own) else memories:
                chosen = {"partition": partition.name, "time": time, "nodes": "1", **memory}
                chosen |= {name: workers.get(name) for name in kept}
                options = {**{name: value for name, value in chosen.items() if value}, **own}
                if options not in seen:
                    seen.append(options)
                    yield options


def refused_from_nodes(words: str) -> JobRefusedError:
    return JobRefusedError(
        f"This site refuses submissions from compute nodes, so server='job' cannot work: {words}\n"
        "Use server='login'."
    )


def _partitions(sinfo: str, records: str) -> list[Partition]:
    classes: dict[tuple[str, bool], list[NodeClass]] = {}
    for name, is_default, nodes in parsers.sinfo(sinfo, records):
        classes.setdefault((name, is_default), []).append(nodes)
    return [
        Partition(
            name,
            is_default,
            shares_nodes=all(nodes.shareable for nodes in found),
            only_gpus=all(nodes.capacity.gpus for nodes in found),
            minutes=parsers.time_limits(f"Partition={name}", records).partitions[name] / 60,
        )
        for (name, is_default), found in classes.items()
    ]
