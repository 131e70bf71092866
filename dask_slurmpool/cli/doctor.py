"""`dask-slurmpool doctor`: try each thing that a pool needs, and find settings that work."""

import asyncio
import contextlib
import dataclasses
import logging
import socket
import sys
import warnings
from typing import Any

import click
import yaml
from distributed import Client
from distributed.versions import VersionMismatchWarning

from ..cluster import SlurmCluster
from ..errors import JobRefusedError, LaunchError, SettingsError, SlurmPoolError
from ..launch import script
from ..server.trial import Trial, trial
from ..settings import values
from ..settings.cluster import Settings
from ..ui.text import printable_lines
from .options import cluster_options

_TRIAL_ARGUMENTS: dict[str, Any] = {
    "kinds": {"trial": {"cores": 1, "memory": "1GiB"}},
    "walltime": "00:10:00",
}
_WORKER_SECONDS = 240
_MODULES = ("module load apptainer", "module load singularity")
_FIREWALL = "If a firewall is in the way, open a port and name it in `scheduler_options`."
_ADVICE = {
    "ssh": "ssh needs your key in ~/.ssh/authorized_keys, and the site's permission. Or use srun.",
    "srun": "srun needs Slurm's commands on this host or at `site`. Or use ssh.",
    "local": "Check that bash and your login scripts run.",
}
_BUILD_ONE = "`dask-slurmpool image` builds an image that matches this client."


@click.command()
@cluster_options
@click.option("--wait", default="10m", show_default=True, help="How long to wait in the queue.")
def doctor(arguments: dict[str, Any], wait: str) -> None:
    """Try this site with one short job, and print settings that work."""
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


def _say(result: str, check: str, text: str) -> None:
    colour = {"ok": "green", "FAULT": "red"}.get(result, "yellow")
    click.echo(f"{click.style(f'{result:5}', colour)}  {check:10}  {printable_lines(text, 19)}")


class _Examination:
    """One run of the checks, and the settings that it has found to work so far."""

    def __init__(self, given: dict[str, Any]) -> None:
        self._arguments = dict(given)  # each fix is added to them

    def to_keep(self) -> dict[str, Any]:
        image = self._settings().first_kinds()[0].software.image  # as an absolute path
        kept = self._arguments | ({"image": image} if "image" in self._arguments else {})
        return {name.replace("_", "-"): value for name, value in kept.items() if name != "token"}

    async def run(self, timeout: float) -> bool:
        """Whether a worker ran a task in the end."""
        async with contextlib.AsyncExitStack() as stack:
            try:
                job = await self._submit(stack, timeout)
            except LaunchError as error:
                _say("ok", "submission", "Slurm ran the job.")
                _say("FAULT", "route", str(error))
                return False
            except (SlurmPoolError, TimeoutError) as error:
                check = "settings" if isinstance(error, SettingsError) else "submission"
                _say("FAULT", check, str(error))
                return False
            _say("ok", "submission", f"Job {job.job_id} has {job.node.name}: {job.node.capacity}.")
            _say("ok", "route", f"{job.node.name} reaches this host at {job.route}.")
            launcher = await self._try_launchers(job)
            if not (launcher and await self._try_apptainer(job, launcher)):
                return False
            return await self._try_worker(job)

    def _settings(self, **more: Any) -> Settings:
        return Settings.read(_TRIAL_ARGUMENTS | self._arguments | more)

    async def _submit(self, stack: contextlib.AsyncExitStack, timeout: float) -> Trial:
        async def submit(**more: Any) -> Trial:
            settings = self._settings(launcher="auto", **more)
            job = trial(settings, timeout, lambda why: _say("wait", "submission", why))
            return await stack.enter_async_context(job)

        try:
            return await submit()
        except JobRefusedError as refusal:
            if self._settings().exclusive is False:
                raise
            try:
                job = await submit(exclusive=False)
            except JobRefusedError:
                raise refusal from None
            _say("FAULT", "submission", f"{refusal}\nPart of a node is granted: exclusive=False.")
            self._arguments["exclusive"] = False
            return job

    async def _try_launchers(self, job: Trial) -> str | None:
        """The one to go on with."""
        settings, working = self._settings(), []
        for launcher in job.launchers:
            reply = await job.run(launcher, settings, "true")
            if reply.status:
                words = reply.stderr.strip() or f"status {reply.status}"
                _say("FAULT", launcher, f"{words}\n{_ADVICE[launcher]}")
            else:
                _say("ok", launcher, f"Runs commands on {job.node.name}.")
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
            _say("ok", "apptainer", words)
            return True
        for line in _MODULES:
            prologue = (*settings.job_script_prologue, line)
            loaded = dataclasses.replace(settings, job_script_prologue=prologue)
            works, version = await _apptainer_version(job, launcher, loaded)
            if works:
                _say("FAULT", "apptainer", f"{words}\n`{line}` gives {version}.")
                self._arguments["job_script_prologue"] = list(prologue)
                return True
        if settings.first_kinds()[0].software.image:
            _say("FAULT", "apptainer", words)
            return False
        _say("note", "apptainer", f"{words}\nOnly workers with an image need it.")
        return True

    async def _try_worker(self, job: Trial) -> bool:
        """A real cluster, inside the job, with the fixes that were found."""
        settings = self._settings()
        image = settings.first_kinds()[0].software.image
        options = {**settings.scheduler_options, "dashboard_address": None}
        inside: dict[str, Any] = (
            {} if settings.site == "local" else {"job_id": job.job_id, "max_nodes": 1}
        )
        arguments = _TRIAL_ARGUMENTS | self._arguments | inside
        arguments["scheduler_options"] = options
        try:
            async with (
                asyncio.timeout(_WORKER_SECONDS),
                SlurmCluster(asynchronous=True, **arguments) as cluster,
                Client(cluster, asynchronous=True) as client,
            ):
                cluster.scale(1)
                await cluster.wait_for_workers(1)
                host = await client.submit(socket.gethostname)
                _compare("image" if image else "python", await client.get_versions())
                _say(
                    "ok", "worker", f"Joined {cluster.scheduler_address} and ran a task on {host}."
                )
        except TimeoutError:
            _say("FAULT", "worker", f"None ran a task within {_WORKER_SECONDS} s.\n{_FIREWALL}")
        except SlurmPoolError as error:
            if "but the client" in str(error):
                _say("FAULT", "image" if image else "python", f"{error}\n{_BUILD_ONE}")
            else:
                _say("FAULT", "worker", str(error))
        else:
            return True
        return False


async def _apptainer_version(job: Trial, launcher: str, settings: Settings) -> tuple[bool, str]:
    """Whether it runs, with its version or else the error."""
    # Any folder will do for an image that is not run.
    text = script.pull_script(settings, "/") + '\n"${apptainer[@]}" --version'
    reply = await job.run(launcher, settings, text)
    if reply.status:
        return False, f"On {job.node.name}: {reply.stderr.strip()}"
    return True, reply.stdout.strip().rpartition("\n")[2]


def _compare(check: str, versions: dict[str, Any]) -> None:
    ours = versions["client"]["packages"]
    theirs = next(iter(versions["workers"].values()))["packages"]
    python = ".".join(theirs.pop("python").split(".")[:3])
    _say("ok", check, f"Python {python} and distributed {theirs['distributed']} suit the client.")
    differences = [
        f"{name}: {version or 'missing'} there, {ours[name]} here"
        for name, version in theirs.items()
        if ours.get(name) not in (None, version)
    ]
    if differences:
        _say("note", check, "\n".join([*differences, _BUILD_ONE]))
