"""Run Slurm's commands, wherever they are, whatever the caller's own job and defaults are."""

import asyncio
import itertools

from ..debug import command_line, debug
from ..settings.cluster import Settings
from ..shell.base import Process, Reply, Shell, ShellError, run
from .site import Unavailable

# Variables of an enclosing job change what srun does, and users' defaults filter what squeue
# shows and scancel ends. Settings that people keep for sbatch are meant for salloc too.
_CLEAN = """\
for name in ${!SLURM_@} ${!SRUN_@} ${!SQUEUE_@} ${!SCANCEL_@} ${!SINFO_@} ${!SCONTROL_@}; do
  case $name in SLURM_CONF|SLURM_CONF_SERVER|SLURM_JWT|SLURM_CLUSTERS) ;; *) unset $name ;; esac
done
for name in ACCOUNT PARTITION QOS RESERVATION CONSTRAINT; do
  from=SBATCH_$name to=SALLOC_$name
  [ -z "${!from}" ] || export "$to=${!to:-${!from}}"
done
unset SBATCH_WAIT SBATCH_ARRAY_INX
exec "$@"
"""


class SlurmClient:
    """Runs Slurm's commands in a clean environment, and logs each with its reply."""

    def __init__(self, shell: Shell, settings: Settings) -> None:
        self.shell, self._settings = shell, settings
        self._numbers = itertools.count(1)
        self._config, self._reading_config = "", asyncio.Lock()
        # Over ssh, only a login shell is sure to have Slurm on its PATH.
        self._wrapper = ["bash", "-c" if settings.on_this_host else "-lc", _CLEAN, "bash"]

    def argv(self, command: str, *arguments: str) -> list[str]:
        cluster = self._settings.slurm_cluster
        return [
            *self._settings.command(command),
            *([f"--clusters={cluster}"] if cluster else []),
            *arguments,
        ]

    async def start(self, argv: list[str]) -> Process:
        """For salloc and srun. With a JWT set they cannot launch steps, which need MUNGE."""
        debug("Starting: %s", command_line(argv))
        return await self.shell.start([*self._wrapper, "env", "-u", "SLURM_JWT", *argv])

    async def run(self, argv: list[str], stdin: str = "") -> Reply:
        debug("Call %d: %s", number := next(self._numbers), command_line(argv))
        try:
            reply = await run(self.shell, [*self._wrapper, *argv], stdin)
        except ShellError as error:
            debug("Call %d failed: %s", number, error)
            raise
        debug("Call %d exited with %d:\n%s%s", number, *reply)
        return reply

    async def config(self) -> str:
        """`scontrol show config`, which is asked for only once."""
        async with self._reading_config:
            self._config = self._config or await self.ask("scontrol", "show", "config")
        return self._config

    async def ask(self, command: str, *arguments: str, enough: str | None = None) -> str:
        """The command's output, or `Unavailable`. One that has printed `enough` has not failed."""
        try:
            reply = await self.run(self.argv(command, *arguments))
        except ShellError as error:
            raise Unavailable(f"{command}: {error}") from error
        if reply.status and not (enough and enough in reply.stdout):
            raise Unavailable((reply.stderr or reply.stdout).strip() or f"{command} failed")
        return reply.stdout
