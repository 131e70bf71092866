"""Launchers: the ways to run a command on a node of an allocation."""

import shlex
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from ..model.ledger import Node, NodeKey
from ..shell.base import Process
from ..shell.local import LocalShell
from ..shell.ssh import SshShell
from ..slurm.client import SlurmClient
from ..slurm.options import gres
from .script import WRONG_JOB

# As little as an ssh login starts with, so that workers do not depend on the launcher.
_LOGIN_VARIABLES = ("HOME", "USER", "LOGNAME", "PATH", "LANG")


class Launcher(Protocol):
    """One way to run a command on a node."""

    name: str

    def argv(self, job_id: str, node: Node, argv: Sequence[str], gpus: bool) -> list[str]:
        """The command that `start` runs, or that does the same."""

    async def start(self, job_id: str, node: Node, argv: Sequence[str], gpus: bool) -> Process:
        """Raises `ShellError` if the node cannot be reached this way."""

    async def forget(self, node: NodeKey) -> None: ...


class SshLauncher:
    """Logs in to the node, with one connection for each node of each allocation."""

    name = "ssh"

    def __init__(self, via: SshShell | None, **options: Any) -> None:
        self._via, self._options = via, options
        # By allocation too: a connection belongs to the job that adopted it.
        self._shells: dict[NodeKey, SshShell] = {}

    def argv(self, job_id: str, node: Node, argv: Sequence[str], gpus: bool) -> list[str]:
        return ["ssh", node.name, shlex.join(argv)]

    async def start(self, job_id: str, node: Node, argv: Sequence[str], gpus: bool) -> Process:
        if node.key not in self._shells:
            options = self._options | (self._via.user if self._via else {})
            self._shells[node.key] = SshShell([node.name, *node.addresses], self._via, **options)
        return await self._shells[node.key].start(argv)

    async def forget(self, node: NodeKey) -> None:
        if shell := self._shells.pop(node, None):
            await shell.close()


class SrunLauncher:
    """Starts a step of the job."""

    name = "srun"

    def __init__(self, slurm: SlurmClient) -> None:
        self._slurm = slurm

    def argv(self, job_id: str, node: Node, argv: Sequence[str], gpus: bool) -> list[str]:
        # A step does not inherit the GPUs that came with --exclusive, so they are named. It does
        # get all the CPUs, whose number Slurm does not always tell.
        return self._slurm.argv(
            "srun",
            *(f"--jobid={job_id}", f"--nodelist={node.name}", "--nodes=1", "--ntasks=1"),
            *("--overlap", "--mem=0", "--cpu-bind=none"),
            f"--gres={gres(int(node.capacity.gpus), None) if gpus else 'none'}",
            *("--mpi=none", "--job-name=agent", "--chdir=/", "--quiet"),
            "--propagate=NONE",  # the agent's script raises the limits that workers are to have
            f"--export={','.join(_LOGIN_VARIABLES)},SLURM_CONF",
            *argv,
        )

    async def start(self, job_id: str, node: Node, argv: Sequence[str], gpus: bool) -> Process:
        return await self._slurm.start(self.argv(job_id, node, argv, gpus))

    async def forget(self, node: NodeKey) -> None:
        pass


class LocalLauncher:
    """Starts a process here, with as few variables as a login has."""

    name = "local"

    def argv(self, job_id: str, node: Node, argv: Sequence[str], gpus: bool) -> list[str]:
        names = (*_LOGIN_VARIABLES, "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
        kept = " ".join(f'${{{name}+"{name}=${name}"}}' for name in names)
        return ["bash", "-c", f'exec env -i {kept} "$@"', "bash", *argv]

    async def start(self, job_id: str, node: Node, argv: Sequence[str], gpus: bool) -> Process:
        return await LocalShell().start(self.argv(job_id, node, argv, gpus))

    async def forget(self, node: NodeKey) -> None:
        pass


class Launchers:
    """The order in which to try them. The last to work is first, for whole nodes and for parts."""

    def __init__(self, chosen: Sequence[Launcher], spare: Launcher | None = None) -> None:
        """`spare` was not chosen, and is for a login that lands in another of the user's jobs."""
        self.chosen, self._spare = list(chosen), spare
        # Where jobs share a node, an ssh login lands in the newest, or in none.
        self._order = {
            False: list(chosen),
            True: sorted(chosen, key=lambda one: one.name != "srun"),
        }

    def to_try(self, is_part: bool, problems: Sequence[str]) -> Iterator[Launcher]:
        """`problems` grows as each fails."""
        yield from list(self._order[is_part])
        if self._spare and is_part and WRONG_JOB in problems[-1]:
            yield self._spare

    def prefer(self, launcher: Launcher, is_part: bool) -> bool:
        """Whether that changes the order."""
        order = self._order[is_part]
        changes = launcher in order[1:]
        order.sort(key=lambda other: other is not launcher)
        return changes
