"""A site reached through Slurm's commands, on this host or over ssh."""

import asyncio
import contextlib
import os
import re
import shlex
from collections.abc import Callable, Collection, Mapping

from ..errors import JobRefusedError, SettingsError
from ..model.jobs import Grant, JobStatus, Progress
from ..model.kinds import Kind
from ..model.ledger import Request
from ..model.offers import NodeClass
from ..model.tunables import CLOSE_TIMEOUT
from ..node.lease import NO_ROUTE, UNREACHED
from ..planning.offers import for_kind
from ..server.leases import LeaseServer
from ..settings import directives
from ..settings.cluster import Settings
from ..shell.base import ShellError
from . import options, parsers
from .client import SlurmClient
from .refusals import failed_submission
from .salloc import Salloc, lease_step, most_sallocs
from .site import Site, Unavailable, Unconfirmed, check_existing_job


class CommandSite(Site):
    def __init__(self, slurm: SlurmClient, settings: Settings, leases: LeaseServer) -> None:
        self._slurm, self._settings, self._leases = slurm, settings, leases
        self._user = str(os.getuid())
        self._on_change: Callable[[], None] = lambda: None
        self._sallocs: dict[str, Salloc] = {}
        self._watched = self._submitted = False
        # Ways to submit, as (command, whether to ask for memory). The last to work is first.
        batch_only = settings.slurm_cluster or not settings.on_this_host
        commands = ["sbatch"] if batch_only else ["salloc", "sbatch"]
        self._ways = [
            (command, ask_memory)
            for ask_memory in (True, False)
            for command in (commands if settings.submit == "auto" else [settings.submit])
        ]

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
        text = await self._slurm.ask(
            "sinfo", "--noheader", "--all", "--exact", f"--format={parsers.SINFO_FORMAT}"
        )
        partitions = ""
        if self._settings.exclusive:  # only then does it matter which of them share nodes
            with contextlib.suppress(Unavailable):
                partitions = await self._slurm.ask("scontrol", "--oneliner", "show", "partition")
        return for_kind(kind, await asyncio.to_thread(list, parsers.sinfo(text, partitions)))

    async def submit(self, request: Request, lease: str) -> str:
        refusals: list[JobRefusedError] = []
        crowded = sum(salloc.running for salloc in self._sallocs.values()) >= most_sallocs()
        for way in sorted(self._ways, key=lambda way: crowded and way[0] == "salloc"):
            command, ask_memory = way
            if refusals and not ask_memory and not options.objects_to_memory(refusals[-1]):
                continue
            try:
                await self._keep_watch()
                submit = self._salloc if command == "salloc" else self._sbatch
                job_id = await submit(request, lease, ask_memory)
            except JobRefusedError as error:
                refusals.append(error)
            except ShellError as error:
                raise Unavailable(f"{command}: {error}") from error
            else:
                self._ways.sort(key=lambda other: other != way)
                return job_id
        raise refusals[-1]

    async def query(self) -> Mapping[str, JobStatus]:
        name, own = self._settings.pool_name, self._settings.job_id
        text = await self._slurm.ask(
            "squeue",
            *("--noheader", "--all", "--local", "--states=all", f"--user={self._user}"),
            *([] if own else [f"--name={name}"]),
            f"--format={parsers.SQUEUE_FORMAT}",
        )
        return {
            job_id: status
            for job_id, job_name, status in await asyncio.to_thread(list, parsers.squeue(text))
            if job_name == name or job_id == str(own)
        }

    def progress(self, job_id: str) -> Progress:
        return self._sallocs[job_id].progress if job_id in self._sallocs else "unknown"

    async def protect_lease(self, job_id: str) -> None:
        if salloc := self._sallocs.get(job_id):
            await asyncio.to_thread(salloc.shield_lease)

    async def describe(self, job_id: str) -> Grant:
        shown = await self._slurm.ask("scontrol", "--details", "show", "job", job_id)
        job = parsers.record(shown, job_id)
        nodes = ""
        if names := parsers.granted_nodes(job):
            with contextlib.suppress(Unavailable):  # some sites keep nodes' details private
                nodes = await self._slurm.ask("scontrol", "--oneliner", "show", "node", names)
        return parsers.grant(job, nodes)

    def failed_before_start(self, job_id: str) -> str:
        if (salloc := self._sallocs.get(job_id)) is None:
            return ""
        if NO_ROUTE not in salloc.words:
            # Slurm must call salloc and srun back, which firewalls stop. A batch job needs neither.
            self._ways.sort(key=lambda way: way[0] == "salloc")
        return salloc.words

    async def cancel(self, job_ids: Collection[str]) -> None:
        await self._slurm.ask("scancel", *job_ids)

    def script(self, request: Request, lease: str) -> str:
        command, ask_memory = self._ways[0]
        if command == "salloc":
            return " \\\n    ".join(map(shlex.quote, self._salloc_argv(request, lease, ask_memory)))
        sbatch = " \\\n    ".join(map(shlex.quote, self._sbatch_argv(request, ask_memory)))
        return f"{sbatch} <<'END_OF_JOB'\n{options.batch_script(lease)}END_OF_JOB"

    async def close(self) -> None:
        if submitting := self._sallocs.get(""):
            await submitting.answered(CLOSE_TIMEOUT / 4)  # or its job would come after scancel
        if self._submitted:
            # If this fails, salloc and its srun are left alone: they carry the lease.
            await self._slurm.ask("scancel", *self._all_ours())
        await asyncio.gather(*(salloc.kill() for salloc in self._sallocs.values()))

    def _all_ours(self) -> list[str]:
        return [f"--user={self._user}", f"--name={self._settings.pool_name}"]

    async def _keep_watch(self) -> None:
        """Leave a process beside Slurm's commands that cancels queued jobs once the driver ends."""
        if self._watched:
            return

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

    def _options(self, request: Request, ask_memory: bool, **more: str | None) -> list[str]:
        chosen = more | options.job_options(request, self._settings, ask_memory)
        return [word for option in chosen.items() for word in directives.spell(*option)]

    def _salloc_argv(self, request: Request, lease: str, ask_memory: bool) -> list[str]:
        step = lease_step(lease, request.nodes, self._settings)
        return self._slurm.argv("salloc", *self._options(request, ask_memory), *step)

    def _sbatch_argv(self, request: Request, ask_memory: bool) -> list[str]:
        batch = options.batch_options(self._settings)
        return self._slurm.argv(
            "sbatch", "--parsable", *self._options(request, ask_memory, **batch)
        )

    async def _salloc(self, request: Request, lease: str, ask_memory: bool) -> str:
        process = await self._slurm.start(self._salloc_argv(request, lease, ask_memory))
        self._sallocs = {job: s for job, s in self._sallocs.items() if job and not s.forgettable}
        salloc = self._sallocs[""] = Salloc(process, self._on_change)  # where `close` finds it
        job_id = await salloc.job_id()
        self._sallocs[job_id] = self._sallocs.pop("")
        return job_id

    async def _sbatch(self, request: Request, lease: str, ask_memory: bool) -> str:
        argv = self._sbatch_argv(request, ask_memory)
        try:
            reply = await self._slurm.run(argv, options.batch_script(lease))
        except ShellError as error:
            raise Unconfirmed(f"sbatch: {error}") from error
        if found := re.findall(r"^(?:Submitted batch job )?(\d+)(?:;\S+)?$", reply.stdout, re.M):
            return str(found[-1])
        raise failed_submission(reply.stderr or reply.stdout)
