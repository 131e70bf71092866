"""A site reached through Slurm's commands, on this host or over ssh."""

import asyncio
import os
import re
import shlex
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import NamedTuple

from ..errors import SettingsError
from ..model.jobs import Grant, JobStatus, Progress, TimeLimits
from ..model.kinds import Kind
from ..model.ledger import Request
from ..model.offers import NodeClass
from ..model.sizes import Size
from ..model.tunables import CLOSE_TIMEOUT
from ..node.lease import NO_ROUTE, UNREACHED
from ..settings import directives
from ..settings.cluster import Settings
from ..shell.base import ShellError
from ..shell.leases import Leases
from ..tasks import in_thread
from . import inventory, options, parsers
from .client import SlurmClient
from .options import MEMORY_OPTIONS, MemoryOption
from .refusals import failed_submission
from .salloc import Salloc, lease_step, most_sallocs
from .site import NotSubmitted, Site, Unavailable, Unconfirmed, check_existing_job
from .vacancies import from_scontrol


class Way(NamedTuple):
    """One way to submit a job."""

    command: str
    memory_option: MemoryOption


class CommandSite(Site):
    """Submits with salloc or sbatch, and remembers for each partition which way worked."""

    def __init__(self, slurm: SlurmClient, settings: Settings, leases: Leases) -> None:
        self._slurm, self._settings, self._leases = slurm, settings, leases
        self._user = str(os.getuid())
        self._on_change: Callable[[], None] = lambda: None
        self._sallocs: dict[str, Salloc] = {}
        self._submitting: set[Salloc] = set()  # those that have no job id yet
        self._watchdog = asyncio.Lock()
        self._watched = self._submitted = False
        batch_only = settings.slurm_cluster or not settings.on_this_host
        commands = ["sbatch"] if batch_only else ["salloc", "sbatch"]
        if settings.server == "job" or not settings.shutdown_on_close:
            commands.reverse()  # a signal that ends such a server would end a salloc's job too
        ways = [
            Way(command, memory_option)
            for memory_option in MEMORY_OPTIONS
            for command in (commands if settings.submit == "auto" else [settings.submit])
        ]
        # The last to work is first.
        self._ways: defaultdict[Hashable, list[Way]] = defaultdict(ways.copy)

    async def open(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        if not self._settings.on_this_host:
            await self._log_in()
        await check_existing_job(self, self._settings.job_id)

    async def _log_in(self) -> None:
        squeue = self._settings.command("squeue")[0]
        try:
            reply = await self._slurm.run(["sh", "-c", 'command -v "$0" && id -u', squeue])
        except ShellError as error:
            raise SettingsError(f"site={self._settings.site!r}: {error}") from None
        if reply.status:
            raise SettingsError(f"site={self._settings.site!r} has no {squeue}. Set `commands`.")
        self._user = reply.stdout.split()[-1]

    async def survey(self, kind: Kind) -> tuple[NodeClass, ...]:
        return await inventory.survey(self._slurm, kind)

    async def vacancies(self, kind: Kind, names: Collection[str]) -> Sequence[Size]:
        text = await self._slurm.ask("scontrol", "--oneliner", "--details", "show", "node")
        return await in_thread(from_scontrol, text, kind, names)

    async def submit(self, request: Request, lease: str) -> str:
        refusals: list[NotSubmitted] = []
        ways = self._ways[request.kind.partition]
        crowded = sum(salloc.running for salloc in self._sallocs.values()) >= most_sallocs()
        for way in sorted(ways, key=lambda way: crowded and way.command == "salloc"):
            command, memory_option = way
            if (
                refusals
                and memory_option != ways[0].memory_option
                and not options.objects_to_memory(refusals[-1])
            ):
                continue
            try:
                await self._start_watchdog()
                submit = self._salloc if command == "salloc" else self._sbatch
                job_id = await submit(request, lease, memory_option)
            except NotSubmitted as error:
                refusals.append(error)
            except ShellError as error:
                raise Unavailable(f"{command}: {error}") from error
            else:
                ways.sort(key=lambda other: other != way)
                return job_id
        raise refusals[-1]

    async def query(self, job_ids: Collection[str]) -> Mapping[str, JobStatus]:
        # All the user's jobs, since one can be renamed. With --name, Slurm would send as many.
        text = await self._slurm.ask(
            "squeue",
            *("--noheader", "--all", "--local", "--states=all", f"--user={self._user}"),
            f"--format={parsers.SQUEUE_FORMAT}",
        )
        ids, name = set(job_ids), self._settings.pool_name
        rows = parsers.squeue(text, lambda job_id, its_name: job_id in ids or its_name == name)
        return await in_thread(lambda: {job_id: status for job_id, _, status in rows})

    async def time_limits(self, job_id: str) -> TimeLimits:
        job = parsers.record(await self._slurm.ask("scontrol", "show", "job", job_id), job_id)
        partitions = await self._slurm.ask("scontrol", "--all", "--oneliner", "show", "partition")
        return parsers.time_limits(job, partitions)

    def progress(self, job_id: str) -> Progress:
        return self._sallocs[job_id].progress if job_id in self._sallocs else "unknown"

    async def protect_lease(self, job_id: str) -> None:
        if salloc := self._sallocs.get(job_id):
            await asyncio.to_thread(salloc.shield_lease)

    async def describe(self, job_id: str) -> Grant:
        return await inventory.describe(self._slurm, job_id)

    def failed_before_start(self, job_id: str) -> str:
        if (salloc := self._sallocs.get(job_id)) is None:
            return ""
        if NO_ROUTE not in salloc.output:
            # Slurm must call salloc and srun back, which firewalls stop. A batch job needs neither.
            for ways in self._ways.values():
                ways.sort(key=lambda way: way.command == "salloc")
        return salloc.output

    async def cancel(self, job_ids: Collection[str]) -> None:
        await self._slurm.ask("scancel", *job_ids)

    def script(self, request: Request, lease: str) -> str:
        command, memory_option = self._ways[request.kind.partition][0]
        if command == "salloc":
            return " \\\n    ".join(
                map(shlex.quote, self._salloc_argv(request, lease, memory_option))
            )
        sbatch = " \\\n    ".join(map(shlex.quote, self._sbatch_argv(request, memory_option)))
        return f"{sbatch} <<'END_OF_JOB'\n{options.batch_script(lease)}END_OF_JOB"

    async def cancel_all(self, job_ids: Collection[str]) -> None:
        # Otherwise their jobs would come after scancel.
        await asyncio.gather(*(salloc.answered(CLOSE_TIMEOUT / 4) for salloc in self._submitting))
        if self._submitted:
            by_id = [self.cancel(job_ids)] if job_ids else []  # one may have been renamed
            await asyncio.gather(self._slurm.ask("scancel", *self._all_ours()), *by_id)

    async def close(self) -> None:
        await asyncio.gather(*(one.kill() for one in (*self._submitting, *self._sallocs.values())))

    def _all_ours(self) -> list[str]:
        return [f"--user={self._user}", f"--name={self._settings.pool_name}"]

    async def _start_watchdog(self) -> None:
        async with self._watchdog:
            if not self._watched:
                await self._run_watchdog()

    async def _run_watchdog(self) -> None:
        """Leave a process beside Slurm's commands that cancels queued jobs once the driver ends."""

        def replace(node: str, silent: bool) -> None:
            self._watched = False

        lease = self._leases.grant(replace).script()
        scancel = shlex.join(self._slurm.argv("scancel", *self._all_ours()))
        # A login host that has no route to the driver must not take that for its death.
        unless = "" if self._settings.on_this_host else f"; [ $? = {UNREACHED} ] && exit"
        retry = f"for _ in $(seq 720); do {scancel} && break; sleep 5; done"
        script = f"(cd /\n{lease}{unless}\n{retry}) </dev/null >/dev/null 2>&1 &"
        await self._slurm.run(["bash", "-c", script])
        self._watched = self._submitted = True

    def _options(
        self, request: Request, memory_option: MemoryOption, **more: str | None
    ) -> list[str]:
        chosen = more | options.job_options(request, self._settings, memory_option)
        return [word for option in chosen.items() for word in directives.spell(*option)]

    def _salloc_argv(self, request: Request, lease: str, memory_option: MemoryOption) -> list[str]:
        step = lease_step(lease, request.nodes, self._settings)
        return self._slurm.argv("salloc", *self._options(request, memory_option), *step)

    def _sbatch_argv(self, request: Request, memory_option: MemoryOption) -> list[str]:
        batch = options.batch_options(self._settings)
        return self._slurm.argv(
            "sbatch", "--parsable", *self._options(request, memory_option, **batch)
        )

    async def _salloc(self, request: Request, lease: str, memory_option: MemoryOption) -> str:
        process = await self._slurm.start(self._salloc_argv(request, lease, memory_option))
        self._sallocs = {job: one for job, one in self._sallocs.items() if not one.forgettable}
        self._submitting = {one for one in self._submitting if one.running}
        self._submitting.add(salloc := Salloc(process, self._on_change))  # where `close` finds it
        job_id = await salloc.job_id()
        self._submitting.discard(salloc)
        self._sallocs[job_id] = salloc
        return job_id

    async def _sbatch(self, request: Request, lease: str, memory_option: MemoryOption) -> str:
        argv = self._sbatch_argv(request, memory_option)
        try:
            reply = await self._slurm.run(argv, options.batch_script(lease))
        except ShellError as error:
            raise Unconfirmed(f"sbatch: {error}") from error
        if found := re.findall(r"^(?:Submitted batch job )?(\d+)(?:;\S+)?$", reply.stdout, re.M):
            return str(found[-1])
        raise failed_submission(reply.stderr or reply.stdout)
