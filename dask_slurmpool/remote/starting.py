"""Start a server outside the driver, and wait until its record says that it runs."""

import asyncio
import contextlib
import dataclasses
import os
import pickle
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import cloudpickle
import psutil

from .. import errors
from ..errors import JobRefusedError, LaunchError
from ..model.driver import Driver
from ..model.kinds import Kind
from ..model.tunables import DOUBT_CONFIRMED, QUERY_SOONEST, QUERY_WHILE_BUSY
from ..planning.jobs import may_never_start, refusal
from ..settings.cluster import Settings, unique_name
from ..slurm.server_job import ServerJob, refused_from_nodes
from ..slurm.site import NotSubmitted, Unavailable
from . import messages, records, versions
from .records import Record

Say = Callable[[str], None]

LOG, START = "server.log", "start.pickle"
_POLL_SECONDS = 0.05
_LOG_LINES = 20


@dataclass(frozen=True)
class Start:
    """All that a server is started with."""

    packed_settings: Mapping[str, bytes]  # unpacked once the driver's modules can be imported
    driver: Driver
    log_level: int
    kinds: tuple[Kind, ...]
    # For a pool that is taken up again: each kind adapts, up to this many workers.
    workers: Mapping[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, settings: Settings, driver: Driver, log_level: int) -> "Start":
        return cls(messages.pack(vars(settings)), driver, log_level, tuple(settings.first_kinds()))

    @classmethod
    def read(cls, record: Record) -> "Start":
        return pickle.loads((record.folder / START).read_bytes())  # type: ignore[no-any-return]

    @classmethod
    def again(cls, ended: Record) -> "Start | None":
        """For the next server of a pool. None if this release cannot read what the last had."""
        if versions.differences(ended.versions) or not (ended.folder / START).exists():
            return None
        start = cls.read(ended)
        settings = start.settings()
        renamed = dataclasses.replace(settings, pool_name=unique_name(settings.job_name))
        # A server that was killed has not said how many workers it had.
        workers = start.workers or {kind.name: max(1, settings.n_workers) for kind in start.kinds}
        return dataclasses.replace(
            start, packed_settings=messages.pack(vars(renamed)), workers=workers
        )

    def write(self, record: Record) -> None:
        records.write_private(record.folder / START, cloudpickle.dumps(self))

    def settings(self) -> Settings:
        return Settings(**messages.unpack(self.packed_settings))


class CannotSubmit(Exception):
    """Slurm refused a job for workers from the server's node."""


class _NeverStarts(Exception):
    """The server's job is queued for a reason that does not pass."""


async def start_server(record: Record, start: Start, settings: Settings, say: Say) -> None:
    """For the caller that has claimed `record`. Raises whatever kept the server from starting."""
    try:
        start.write(record)
        records.write_private(record.folder / LOG, b"")
        records.write_private(record.folder / "python", _python_script().encode())
        if record.server == "job":
            await _start_job(record, settings, start.kinds[0], say)
        else:
            await _start_process(record)
    except BaseException as error:
        if records.is_current(record):
            reason = "it could not start"
            records.write(dataclasses.replace(record, phase="ended", reason=reason))
            if not record.saved:
                records.remove(record)
        if isinstance(error, OSError | Unavailable):
            raise LaunchError(f"The pool's server could not be started: {error}") from None
        raise


def log_of(record: Record) -> str:
    with contextlib.suppress(FileNotFoundError):
        return (record.folder / LOG).read_text(errors="replace")
    return ""


def _command(record: Record) -> list[str]:
    # -P: a file in the working folder must not stand in for a module that the server needs.
    program = f"from {__package__}.standalone import main; main()"
    package = str(Path(__file__).parents[2])  # it may be on the driver's path alone
    find = f"import sys; sys.path.append({package!r}); "
    return [sys.executable, "-P", "-c", find + program, record.name, record.job_name]


def _python_script() -> str:
    names = [name for name in ("LD_LIBRARY_PATH", "PYTHONPATH") if name in os.environ]
    variables = [f"{name}={os.environ[name]}" for name in names]
    return f'exec {shlex.join(["env", *variables, sys.executable])} "$@"\n'


async def _start_process(record: Record) -> None:
    # The shell exits at once, so whatever kills the driver's children does not find the server.
    script = '"$@" </dev/null >>"$0" 2>&1 & echo $!'
    argv = ["sh", "-c", script, str(record.folder / LOG), *_command(record)]
    server = psutil.Process(int(subprocess.check_output(argv, start_new_session=True)))
    try:
        while True:
            try:
                has_exited = server.status() == psutil.STATUS_ZOMBIE
            except psutil.NoSuchProcess:
                has_exited = True
            if _has_started(record, has_exited):
                return
            await asyncio.sleep(_POLL_SECONDS)
    except BaseException:
        with contextlib.suppress(psutil.Error):
            server.kill()
        raise


async def _start_job(record: Record, settings: Settings, kind: Kind, say: Say) -> None:
    job = ServerJob(settings)
    # Slurm may signal only the script. Leases end a killed server's running jobs, and the last
    # line those that are queued.
    script = f"""\
#!/bin/bash
{shlex.join(_command(record))} &
trap 'kill -TERM $!' TERM
while kill -0 $! 2>/dev/null; do wait $!; done
{shlex.join(job.cancel_argv(settings.pool_name))}
"""
    refusals = []
    for options in await job.choices(kind):
        try:
            with _unless_completed(job.cancel_argv(job.name)):
                await job.submit(options, script, str(record.folder / LOG))
                await _wait_for_job(record, job, say)
            return
        except (NotSubmitted, _NeverStarts) as error:
            refusals.append(str(error))
        except CannotSubmit as error:
            if words := await job.refusal_of(kind):  # from this host too
                raise refusal(words) from None
            raise refused_from_nodes(str(error)) from None
    raise JobRefusedError(
        f"Slurm refused the server's job: {refusals[0]}\n"
        "Check `account` and `server_directives`, or use server='login'."
    )


async def _wait_for_job(record: Record, job: ServerJob, say: Say) -> None:
    began = ask_at = since = time.monotonic()
    reason, has_exited = "", False
    while not _has_started(record, has_exited):
        await asyncio.sleep(4 * _POLL_SECONDS)
        if (now := time.monotonic()) < ask_at:
            continue
        ask_at = now + min(max(QUERY_SOONEST, (now - began) / 2), QUERY_WHILE_BUSY)
        with contextlib.suppress(Unavailable):
            status = await job.status()
            has_exited = status is None
            if status and status.phase == "pending" and status.reason not in ("", reason):
                reason, since = status.reason, now
                say(f"The server's job is waiting for Slurm: {reason}.")
            elif status and status.phase == "pending" and _is_stuck(reason, now - since):
                raise _NeverStarts(f"it would wait for ever, for the reason {reason}.")


def _is_stuck(reason: str, seconds: float) -> bool:
    is_limit = "Max" in reason or "TimeLimit" in reason  # other reasons can pass
    return may_never_start(reason) and (is_limit or seconds > DOUBT_CONFIRMED)


def _has_started(claimed: Record, has_exited: bool) -> bool:
    record = records.read(claimed.name)
    if record is None or record.job_name != claimed.job_name:
        raise LaunchError(f"The pool {claimed.name!r} was stopped while it started.")
    if record.error:
        name, text = record.error
        raise (CannotSubmit if name == CannotSubmit.__name__ else getattr(errors, name))(text)
    if record.phase != "starting":
        return True
    if has_exited:
        printed = "\n".join(log_of(record).splitlines()[-_LOG_LINES:])
        raise LaunchError(f"The pool's server ended as it started. It printed:\n{printed}")
    records.touch(record)
    return False


@contextlib.contextmanager
def _unless_completed(argv: list[str]) -> Iterator[None]:
    """Run a command if the block fails, even by this process being killed."""
    guard = ["sh", "-c", 'read -r completed || exec "$@" >/dev/null 2>&1', "sh", *argv]
    with subprocess.Popen(guard, stdin=subprocess.PIPE, start_new_session=True) as process:
        yield
        process.communicate(b"\n")
