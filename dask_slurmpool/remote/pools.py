"""Find, open, list and stop pools by their records. This runs at the site."""

import asyncio
import contextlib
import dataclasses
import hashlib
import json
import re
import shutil
import ssl
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ..client.connecting import forget
from ..errors import SettingsError, SlurmPoolError, nearest
from ..model.driver import Driver
from ..node.keys import unpack
from ..node.parking import PREFIX as PARKED_PREFIX
from ..settings.arguments import Arguments
from ..settings.cluster import Settings
from ..settings.kinds import as_worker_kind
from ..shell.base import ShellError, run
from ..shell.ssh import SshShell
from ..slurm.server_job import ServerJob
from ..slurm.site import Unavailable
from . import records, saving, versions
from .records import Record
from .starting import Say, Start, log_of, start_server

# Besides a record's own phases: its server is there and does not answer; it went without a word.
State = Literal["starting", "running", "ending", "ended", "unresponsive", "dead"]

_ANSWER_SECONDS = 5
_UNRESPONSIVE_SECONDS = 20
_STOP_SECONDS = 90
_POLL_SECONDS = 0.1
# These are about one driver, or are a target.
_NOT_COMPARED = ("site", "server", "silence_logs", "n_workers", "token")


class Pool(NamedTuple):
    """A record, and what has become of its server."""

    record: Record
    state: State
    address: str = ""  # the one of its addresses at which it answers
    is_new: bool = False  # whether this caller started it

    @property
    def is_over(self) -> bool:
        return self.state in ("ended", "dead")

    def __str__(self) -> str:
        record = self.record
        if self.state == "ended":
            return saving.ending(record)
        if self.state == "dead":
            log = record.folder / "server.log"
            return f"The server of the pool {record.name!r} was killed or has crashed. See {log}."
        if self.state == "unresponsive":
            return (
                f"The server of the pool {record.name!r}, on {record.host}, does not answer. "
                "`dask-slurmpool stop` ends it."
            )
        return f"The pool {record.name!r} is {self.state}."


async def open_pool(
    name: str | None, settings: Settings, driver: Driver, log_level: int, say: Say
) -> Pool:
    """Attach to the lasting pool of that name, or start one."""
    start, digests = Start.of(settings, driver, log_level), _digests(settings)
    name = name or settings.pool_name
    while True:
        found = await _settled(name, say)
        if not found or found.is_over:
            if started := await _start(name, found, start, digests, say):
                return started
        elif settings.shutdown_on_close and not found.record.lasting:
            name = settings.pool_name  # neither is to be found again
        else:
            _check_versions(found.record)
            _check_settings(found.record, digests)
            return found


async def resume(name: str, say: Say) -> Pool:
    """The running pool of that name. One that has ended with saved datasets is started again."""
    while (found := await _settled(name, say) or _missing(name)).is_over:
        if not (found.record.lasting and found.record.saved):
            raise SlurmPoolError(str(found))
        if (start := Start.again(found.record)) is None:
            raise SlurmPoolError(f"{found} Make the cluster again, with that name, to get them.")
        if started := await _start(name, found, start, found.record.settings, say):
            return started
    _check_versions(found.record)
    return found


async def find(name: str) -> Pool:
    return await _look(name) or _missing(name)


async def find_running(name: str) -> Pool:
    if (found := await find(name)).state != "running":
        raise SlurmPoolError(str(found))
    _check_versions(found.record)
    return found


async def find_all(say: Say) -> list[Pool]:
    async def look(name: str) -> Pool | None:
        try:
            return await _look(name)
        except SlurmPoolError as error:  # one that cannot be read hides no other
            say(str(error))
            return None

    found = [pool for pool in await asyncio.gather(*map(look, records.names())) if pool]
    for pool in filter(_is_litter, found):
        _clear(pool.record)
    return [pool for pool in found if not _is_litter(pool)]


async def log(name: str) -> str:
    return log_of(records.read(name) or _missing(name))


async def stop(name: str, keep: bool, say: Say) -> Pool:
    """With `keep`, its finished datasets are saved. Otherwise nothing is left of it."""
    found = await find(name)
    record = found.record
    if found.state in ("running", "ending"):
        with contextlib.suppress(OSError):  # in a full home folder, it can still be killed
            records.request_stop(record, keep)
        found = await _wait_for_end(record)
    if not found.is_over:
        await _kill(found.record, say)
    if found.state != "ended":  # its leases may have been killed with it
        await _cancel_jobs(record, say)
        _sweep(found.record)
        reason = "its server had gone" if found.state == "dead" else "its server had to be killed"
        ended = dataclasses.replace(found.record, phase="ended", since=time.time(), reason=reason)
        with contextlib.suppress(OSError):
            if records.is_current(ended):
                records.write(ended)
        found = Pool(ended, "ended")
    if not (keep and found.record.saved):
        _clear(found.record)
        return found._replace(record=dataclasses.replace(found.record, saved=()))
    return found


async def _start(
    name: str, before: Pool | None, start: Start, digests: Mapping[str, str], say: Say
) -> Pool | None:
    """None if another caller has come first."""
    settings = start.settings()
    record = Record(
        name,
        settings.pool_name,
        not settings.shutdown_on_close,
        settings.server,
        generation=before.record.generation + 1 if before else 1,
        versions=versions.ours(),
        settings=digests,
        commands=dict(settings.commands),
        slurm_cluster=settings.slurm_cluster,
        has_slurm=settings.site is None,
        saved=before.record.saved if before else (),
        saved_in=before.record.saved_in if before else "",
    ).of_this_process()
    if not records.claim(record):
        return None
    if before and before.state == "dead":
        _sweep(before.record)
        await _cancel_jobs(before.record, say)
        say(
            f"The last server of the pool {name!r} was killed or has crashed, "
            "so what it had not saved is lost."
        )
    elif before and before.record.unsaved:
        say(str(before))
    await start_server(record, start, settings, say)
    if (found := await find(name)).state != "running":
        raise SlurmPoolError(f"{found}\nIts addresses are {', '.join(found.record.addresses)}.")
    return found._replace(is_new=True)


async def _settled(name: str, say: Say) -> Pool | None:
    """Waits while another caller's server starts or ends."""
    since, told = time.monotonic(), False
    while (found := await _look(name)) and not (found.is_over or found.state == "running"):
        waited = time.monotonic() - since
        if found.state == "unresponsive" and waited > _UNRESPONSIVE_SECONDS:
            raise SlurmPoolError(str(found))
        if waited > _UNRESPONSIVE_SECONDS and not told:
            told = True
            say(f"{found} Waiting for it.")
        await asyncio.sleep(min(2, _POLL_SECONDS + waited / 20))
    return found


async def _look(name: str) -> Pool | None:
    while record := records.read(name):
        pool = await _examine(record)
        if pool.state != "dead" or records.read(name) == record:  # or it has just ended in order
            return pool
    return None


async def _examine(record: Record) -> Pool:
    if record.phase == "ended":
        return Pool(record, "ended")
    if record.is_here and not record.process():
        return Pool(record, "dead")
    if record.phase != "running":
        is_there = record.is_here or records.is_fresh(record)
        return Pool(record, record.phase if is_there else "dead")
    failures = []
    for address in record.addresses:
        try:
            await _greet(record, address)
        except OSError as error:
            failures.append(error)
        else:
            return Pool(record, "running", address)
    if record.is_here:
        return Pool(record, "unresponsive")
    if record.server == "job":
        with contextlib.suppress(Unavailable):
            return Pool(record, "unresponsive" if await _job(record).status() else "dead")
    # A firewall refuses as an empty port does, but behind it the record is kept fresh.
    refused = any(isinstance(one, ConnectionError | ssl.SSLError) for one in failures)
    return Pool(record, "dead" if refused and not records.is_fresh(record) else "unresponsive")


async def _greet(record: Record, address: str) -> None:
    """Raises OSError unless a scheduler with the pool's keys speaks there."""
    context = unpack(record.keys).get_connection_args("client")["ssl_context"]
    async with asyncio.timeout(_ANSWER_SECONDS):
        reader, writer = await asyncio.open_connection(address, record.port, ssl=context)
        try:
            if record.protocol == "tcp":  # the kernel accepts for a process that is stopped
                await reader.read(1)
        finally:
            writer.transport.abort()


async def _wait_for_end(record: Record) -> Pool:
    began = time.monotonic()
    while (found := await _look(record.name)) and found.record.job_name == record.job_name:
        is_saving = found.state == "ending" and records.is_fresh(found.record)
        may_notice = found.state == "running" and time.monotonic() - began < _STOP_SECONDS
        if not (is_saving or may_notice):
            return found
        await asyncio.sleep(_POLL_SECONDS)
    ended = dataclasses.replace(record, since=time.time(), reason=saving.STOPPED, saved=())
    return Pool(ended, "ended")


async def _kill(record: Record, say: Say) -> None:
    """A server that is still starting ends by itself, once its record has gone."""
    if record.server == "job" or record.phase == "starting":
        return
    if process := record.process():
        process.kill()
    elif not record.is_here:
        program = f"import sys, {__package__}.records as r; r.read(sys.argv[1]).process().kill()"
        shell = SshShell([record.host])
        try:
            await run(shell, ["sh", str(record.folder / "python"), "-c", program, record.name])
        except ShellError as error:
            say(f"Process {record.pid} on {record.host} ends if it ever wakes. {error}")
        finally:
            await shell.close()


async def _cancel_jobs(record: Record, say: Say) -> None:
    job = _job(record)
    for name in (job.name, record.job_name) if record.has_slurm else ():
        try:
            await job.cancel(name)
        except Unavailable as error:
            say(f"Slurm did not cancel the jobs named {name}: {error}")


def _job(record: Record) -> ServerJob:
    commands = {name: tuple(words) for name, words in record.commands.items()}
    return ServerJob(
        Settings(pool_name=record.job_name, commands=commands, slurm_cluster=record.slurm_cluster)
    )


def _is_litter(pool: Pool) -> bool:
    return pool.state == "dead" and not (pool.record.lasting or pool.record.saved)


def _sweep(record: Record) -> None:
    """Delete what a server deletes as it ends, unless it is killed."""
    forget(record.port, record.keys)
    if Path(record.parked_in).name.startswith(PARKED_PREFIX):
        shutil.rmtree(record.parked_in, ignore_errors=True)


def _clear(record: Record) -> None:
    if records.is_current(record):
        _sweep(record)
        saving.delete(record)
        records.remove(record)


def _missing(name: str) -> Any:
    raise SlurmPoolError(
        f"There is no pool named {name!r}.{nearest(name, records.names())} "
        "`dask-slurmpool list` shows those that there are."
    )


def _check_versions(record: Record) -> None:
    if different := versions.differences(record.versions):
        raise SlurmPoolError(
            f"The pool {record.name!r} runs with {different}. Use its Python, "
            f"`sh {record.folder / 'python'}`, or end it with `dask-slurmpool stop`."
        )


def _check_settings(record: Record, digests: Mapping[str, str]) -> None:
    if different := [n for n, digest in digests.items() if record.settings.get(n) != digest]:
        raise SettingsError(
            f"The pool {record.name!r} is running with other settings of: {', '.join(different)}. "
            f"Attach to it as it is with SlurmCluster.from_name({record.name!r}), end it with "
            "`dask-slurmpool stop`, or choose another name."
        )


def _digests(settings: Settings) -> dict[str, str]:
    """Digests, since `env` may hold secrets."""
    names = {field.name for field in dataclasses.fields(Arguments)} - set(_NOT_COMPARED)
    found = {name: getattr(settings, name) for name in sorted(names | {"slurm_cluster"})}
    found["kinds"] = [as_worker_kind(*pair) for pair in settings.kinds.items()], [*settings.kinds]
    # As they were resolved: a path may be relative, and the Python may be named or implied.
    software = [kind.software for kind in settings.first_kinds()]
    found["image"] = sorted({str(one.image) for one in software})
    found["python"] = sorted({one.python for one in software} - {(), (sys.executable,)})
    return {
        name: hashlib.sha256(json.dumps(_plain(value)).encode()).hexdigest()[:16]
        for name, value in found.items()
    }


def _plain(value: Any) -> Any:
    """The same for equal values in any process."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return sorted((str(key), _plain(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return getattr(value, "__qualname__", None) or re.sub(r" at 0x\w+", "", str(value))
