"""`dask-slurmpool doctor`: try each thing that a pool needs, and find settings that work."""

import asyncio
import contextlib
import dataclasses
import logging
import sys
import warnings
from typing import Any

import click
import yaml
from distributed.versions import VersionMismatchWarning

from ..errors import JobRefusedError, LaunchError, NoRoomError, SettingsError, SlurmPoolError
from ..launch import script
from ..model.kinds import Kind
from ..model.sizes import count
from ..server.trial import Trial, trial
from ..settings import values
from ..settings.cluster import Settings
from ..settings.kinds import as_worker_kind
from .options import cluster_options
from .worker_check import say, try_worker

_SMALL: dict[str, Any] = {"cores": 1, "memory": "1GiB"}
_DEFAULTS = {"walltime": "00:10:00"}
# With `kinds`, a size that is not given here is not taken from Dask's configuration either.
_GROUP = ("cores", "memory", "processes", "job_cpu", "job_mem")
_MODULES = ("module load apptainer", "module load singularity")
_ADVICE = {
    "ssh": "ssh needs your key in ~/.ssh/authorized_keys, and the site's permission. Or use srun.",
    "srun": "srun needs Slurm's commands on this host or at `site`. Or use ssh.",
    "local": "Check that bash and your login scripts run.",
}


@click.command()
@cluster_options
@click.option("--wait", default="10m", show_default=True, help="How long to wait in the queue.")
def doctor(arguments: dict[str, Any], wait: str) -> None:
    """Try this site and each kind with short jobs, and print settings that work."""
    # The checks say all that the pool would log.
    logging.getLogger("dask_slurmpool").addHandler(logging.NullHandler())
    warnings.simplefilter("ignore", VersionMismatchWarning)
    examination = _Examination(arguments)
    if not asyncio.run(examination.run(values.read("--wait", wait, values.seconds(1)))):
        click.echo("\nFound no settings that work. Fix the last fault, and run this again.")
        sys.exit(1)
    if settings := examination.to_keep():
        click.echo("\nThese settings work. Keep them in ~/.config/dask/jobqueue.yaml:\n")
        click.echo(yaml.safe_dump({"jobqueue": {"slurmpool": settings}}).rstrip())
    else:
        click.echo("\nThe settings that you have work here.")


class _Examination:
    """One run of the checks, and the settings that it has found to work so far."""

    def __init__(self, given: dict[str, Any]) -> None:
        self._arguments = dict(given)  # each fix is added to them

    def to_keep(self) -> dict[str, Any]:
        image = self._settings().first_kinds()[0].software.image  # as an absolute path
        kept = self._arguments | ({"image": image} if "image" in self._arguments else {})
        return {name.replace("_", "-"): value for name, value in kept.items() if name != "token"}

    async def run(self, timeout: float) -> bool:
        """Whether a worker of every kind ran a task in the end."""
        async with contextlib.AsyncExitStack() as stack:
            job = await self._try_job(stack, timeout)
            launcher = job and await self._try_launchers(job)
            if not (job and launcher and await self._try_apptainer(job, launcher)):
                return False
            if not await self._try_worker(_SMALL, job):
                return False
            passed, elsewhere = await self._try_kinds(job)
        # The first job has ended by now, since some sites allow only one.
        for name, description in elsewhere.items():
            passed &= await self._try_worker(description, None, name, timeout)
        return passed

    def _for_one(self, description: Any, **more: Any) -> dict[str, Any]:
        """The arguments of a cluster that has only this kind."""
        arguments = {name: value for name, value in self._arguments.items() if name not in _GROUP}
        return _DEFAULTS | arguments | {"kinds": {"trial": description}} | more

    def _settings(self, **more: Any) -> Settings:
        return Settings.read(self._for_one(_SMALL, **more))

    async def _try_job(self, stack: contextlib.AsyncExitStack, timeout: float) -> Trial | None:
        try:
            Settings.read(_DEFAULTS | self._arguments)
            job = await self._submit(stack, timeout)
        except LaunchError as error:
            say("ok", "submission", "Slurm ran the job.")
            say("FAULT", "route", str(error))
            return None
        except (SlurmPoolError, TimeoutError) as error:
            check = "settings" if isinstance(error, SettingsError) else "submission"
            say("FAULT", check, str(error))
            return None
        size = job.node.capacity if job.node.memory_known else count(job.node.capacity[0], "core")
        say("ok", "submission", f"Job {job.job_id} has {job.node.name}: {size}.")
        say("ok", "route", f"{job.node.name} reaches this host at {job.route}.")
        return job

    async def _submit(self, stack: contextlib.AsyncExitStack, timeout: float) -> Trial:
        async def submit(**more: Any) -> Trial:
            settings = self._settings(launcher="auto", **more)
            job = trial(settings, timeout, lambda why: say("wait", "submission", why))
            return await stack.enter_async_context(job)

        try:
            return await submit()
        except JobRefusedError as refusal:
            if not self._settings().exclusive or self._settings().site == "local":
                raise
            try:
                job = await submit(exclusive=False)
            except JobRefusedError:
                raise refusal from None
            say("FAULT", "submission", f"{refusal}\nPart of a node is granted: exclusive=False.")
            self._arguments["exclusive"] = False
            return job

    async def _try_launchers(self, job: Trial) -> str | None:
        """The one to go on with."""
        settings, working = self._settings(), []
        for launcher in job.launchers:
            reply = await job.run(launcher, settings, "true")
            if reply.status:
                words = reply.stderr.strip() or f"status {reply.status}"
                say("FAULT", launcher, f"{words}\n{_ADVICE[launcher]}")
            else:
                say("ok", launcher, f"Runs commands on {job.node.name}.")
                working.append(launcher)
        if not working:
            return None
        if settings.launcher in working:
            return settings.launcher
        if settings.site != "local" and (
            settings.launcher != "auto" or working[0] != job.launchers[0]
        ):
            self._arguments["launcher"] = working[0]
        return working[0]

    async def _try_apptainer(self, job: Trial, launcher: str) -> bool:
        """Whether it is there, or is not needed."""
        settings = self._settings()
        works, words = await _apptainer_version(job, launcher, settings)
        if works:
            say("ok", "apptainer", words)
            return True
        for line in _MODULES:
            prologue = (*settings.job_script_prologue, line)
            loaded = dataclasses.replace(settings, job_script_prologue=prologue)
            works, version = await _apptainer_version(job, launcher, loaded)
            if works:
                say("FAULT", "apptainer", f"{words}\n`{line}` gives {version}.")
                self._arguments["job_script_prologue"] = list(prologue)
                return True
        if settings.first_kinds()[0].software.image:
            say("FAULT", "apptainer", words)
            return False
        say("note", "apptainer", f"{words}\nOnly workers with an image need it.")
        return True

    async def _try_kinds(self, job: Trial) -> tuple[bool, dict[str, Any]]:
        """Whether none failed, and a small worker of each that needs a job of its own."""
        settings, passed, elsewhere = Settings.read(_DEFAULTS | self._arguments), True, {}
        first = self._settings().first_kinds()[0]
        tried = {(first.partition, first.software)}
        described = {"default": _SMALL} if settings.cores and settings.memory else {}
        for name, description in {**described, **settings.kinds}.items():
            try:
                kind = _real_kind(settings, name)
                await job.check_size(kind)
                own = as_worker_kind(name, description)
                small = dataclasses.replace(own, **_SMALL, threads=1)
                stand_in = Settings.read(self._for_one(small)).first_kinds()[0]
            except (SettingsError, NoRoomError) as error:
                say("FAULT", "kind", f"{name}: {error}")
                passed = False
                continue
            if (key := (stand_in.partition, stand_in.software)) in tried:
                say("ok", "kind", f"{name}: {kind.size}, with a queue and software tried above.")
            elif stand_in.partition == first.partition and job.holds(stand_in):
                if works := await self._try_worker(small, job, name):
                    tried.add(key)
                passed &= works
            else:
                elsewhere[name] = small
        return passed, elsewhere

    async def _try_worker(
        self, description: Any, job: Trial | None, kind: str | None = None, queueing: float = 0
    ) -> bool:
        """A real cluster, inside the job if one is given, with the fixes that were found."""
        settings = Settings.read(self._for_one(description))
        options = {**settings.scheduler_options, "dashboard_address": None}
        arguments = self._for_one(description, scheduler_options=options, nodes_per_allocation=1)
        if job and settings.site != "local":
            arguments |= {"job_id": job.job_id, "max_nodes": 1}
        software = "image" if settings.first_kinds()[0].software.image else "python"
        return await try_worker(arguments, software, kind, queueing)


def _real_kind(settings: Settings, name: str) -> Kind:
    """That one alone, so that a fault in another does not hide it."""
    if name in settings.kinds:
        return settings.kind(name, settings.kinds[name])
    return dataclasses.replace(settings, kinds={}).first_kinds()[0]


async def _apptainer_version(job: Trial, launcher: str, settings: Settings) -> tuple[bool, str]:
    """Whether it runs, with its version or else the error."""
    # Any folder will do for an image that is not run.
    text = script.pull_script(settings, "/") + '\n"${apptainer[@]}" --version'
    reply = await job.run(launcher, settings, text)
    if reply.status:
        return False, f"On {job.node.name}: {reply.stderr.strip()}"
    return True, reply.stdout.strip().rpartition("\n")[2]
