"""Choose where a cluster's server runs, and start it there or attach to it."""

import contextlib
import dataclasses
import logging
import os
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ..errors import SettingsError, SlurmPoolError
from ..model.driver import Driver
from ..settings import job_class, values
from ..settings.arguments import Arguments, changed_jobqueue_config, collect_arguments, is_over_ssh
from ..settings.cluster import Settings
from ..settings.kinds import as_written
from ..shell.base import LoginRefused, ShellError
from . import messages, records
from .access import SILENCE, Access, DirectAccess, SshAccess, access_to
from .proxy import RemoteServer, portable

logger = logging.getLogger("dask_slurmpool")


@dataclass(frozen=True)
class Call:
    """One call of `SlurmCluster`: as it was written, and with Dask's configuration filled in."""

    name: str | None
    given: Mapping[str, Any]
    config_name: str | None
    arguments: Arguments

    @classmethod
    def of(cls, name: str | None, given: Mapping[str, Any], config_name: str | None) -> "Call":
        arguments = collect_arguments(given, config_name, without_sites_paths=True)
        return cls(name, given, config_name, arguments)

    def settings(self, **changes: Any) -> Settings:
        """For a server on this host."""
        arguments = self.arguments
        if is_over_ssh(arguments.site):
            arguments = collect_arguments(self.given, self.config_name)
        return Settings.of(dataclasses.replace(arguments, **changes), self.given)


def open_server(call: Call, driver: Driver) -> RemoteServer | None:
    """None if the server is to run in the driver."""
    arguments = call.arguments
    server, lasting = arguments.server, not arguments.shutdown_on_close
    over_ssh = is_over_ssh(arguments.site)
    if server == "driver" or (server == "auto" and not (lasting or over_ssh)):
        _warn_of_namesake(call.name)
        return None
    if lasting and call.name is None:
        raise SettingsError("With shutdown_on_close=False, give a `name` to find the pool by.")
    if over_ssh:
        return _open_over_ssh(call, driver)
    # A process that starts in a job ends with it.
    in_job = "SLURM_JOB_ID" in os.environ and arguments.site is None
    settings = call.settings(server=("job" if in_job else "login") if server == "auto" else server)
    access = DirectAccess()
    pool = access.call("open_pool", _name(call), settings, driver, logger.getEffectiveLevel())
    return RemoteServer(access, pool, "client" if lasting else "owner", speaks_for_driver=True)


def attach(name: str, arguments: Arguments) -> RemoteServer:
    """To the pool of that name, at the site and with the Python that `arguments` give."""
    name = values.read("name", name, records.pool_name)
    with _closed_on_error(access := access_to(arguments.site, name, python_of(arguments))):
        return RemoteServer(access, access.call("resume", name), "client")


def python_of(arguments: Arguments) -> tuple[str, ...]:
    """The server's Python at a site, as it was written. In an image, `python` is the image's."""
    if "python" in arguments.commands:  # whose ~ has been taken for this computer's
        home = os.path.expanduser("~/")  # noqa: PTH111
        words = arguments.commands["python"]
        return tuple(f"~/{w.removeprefix(home)}" if w.startswith(home) else w for w in words)
    if arguments.image or not (python := arguments.python):
        return ()
    split = shlex.split if isinstance(python, str) else values.texts
    return tuple(values.read("python", python, split))


def _open_over_ssh(call: Call, driver: Driver) -> RemoteServer | None:
    arguments = call.arguments
    lasting = not arguments.shutdown_on_close
    may_stay = arguments.server == "auto" and not lasting
    if may_stay and (arguments.lease_port or "contact_address" in arguments.scheduler_options):
        return None  # the user has made a way to the driver
    silence = SILENCE if lasting else 0.6 * arguments.lease_timeout
    try:
        access = SshAccess(str(arguments.site), call.name, python_of(arguments), silence)
    except ShellError as error:
        if may_stay and not isinstance(error, LoginRefused):
            return None  # a server in the driver needs no OpenSSH, and says what it lacks itself
        raise SettingsError(f"site={arguments.site!r}: {error}") from None
    with _closed_on_error(access):
        if may_stay and not access.needs_user and access.can_call_back():
            access.close()
            return None
        given = {**call.given, "server": "job" if arguments.server == "job" else "login"}
        given["job_cls"] = job_class.read(given.get("job_cls"))
        if given.get("kinds"):
            given["kinds"] = {name: as_written(kind) for name, kind in arguments.kinds.items()}
        pool = access.call(
            "open_from_afar",
            *(_name(call), messages.pack(given), call.config_name, changed_jobqueue_config()),
            *(portable(driver), logger.getEffectiveLevel()),
        )
        return RemoteServer(access, pool, "client" if lasting else "owner")


def _warn_of_namesake(name: str | None) -> None:
    with contextlib.suppress(OSError, ValueError, SlurmPoolError):
        record = records.read(records.pool_name(name)) if name else None
        if record and (record.saved or record.phase == "running"):
            logger.warning(
                "This is not the pool %r that is running or has saved datasets. For that one, pass "
                "shutdown_on_close=False or use SlurmCluster.from_name.",
                name,
            )


def _name(call: Call) -> str | None:
    return None if call.name is None else values.read("name", call.name, records.pool_name)


@contextlib.contextmanager
def _closed_on_error(access: Access) -> Iterator[None]:
    try:
        yield
    except BaseException:
        access.close()
        raise
