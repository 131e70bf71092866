"""Every setting of a cluster: its reader, its default, and where its value is looked for."""

import contextlib
import dataclasses
import difflib
import logging
import os
import re
import shlex
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import PurePath
from typing import Any, Literal
from urllib.parse import urlsplit

import dask.config

from .. import jobqueue  # noqa: F401  It registers the defaults under jobqueue.slurm.
from ..errors import SettingsError, nearest
from ..model.tunables import MOST_NODES, MOST_WORKERS
from . import directives, job_class, scheduler, values, worker_args

COMMANDS = (
    *("salloc", "sbatch", "srun", "squeue", "scancel", "scontrol", "sinfo"),
    *("apptainer", "python"),
)
DASK_WORKER = "distributed.cli.dask_worker"
MOST_CORES = 100_000
_OWN_SECTION = "slurmpool"
_RENAMED = {
    "project": "account",
    "extra": "worker_extra_args",
    "env_extra": "job_script_prologue",
    "job_extra": "job_extra_directives",
    "header_skip": "job_directives_skip",
}
_UNSUPPORTED = {
    "dashboard_address": "pass it as scheduler_options={'dashboard_address': ...}",
    "host": "pass it as scheduler_options={'host': ...}",
}


def _site(value: Any) -> str:
    site = values.word(value)
    url = urlsplit(site)
    if site != "local" and not (url.scheme in ("ssh", "http", "https") and url.hostname):
        raise ValueError("give 'local', 'ssh://user@login' or the URL of slurmrestd.")
    if url.password:
        raise ValueError("leave the password out. Use an ssh key, or `token` for slurmrestd.")
    _ = url.port  # raises if it is no port
    return site


def _commands(value: Any) -> dict[str, tuple[str, ...]]:
    for name in (given := values.mapping(value)).keys() - COMMANDS:
        raise ValueError(f"{name!r} is not one of {', '.join(COMMANDS)}.{nearest(name, COMMANDS)}")
    return {name: values.command(command) for name, command in given.items()}


def _shell(value: Any) -> tuple[str, ...]:
    words = shlex.split(values.word(value).removeprefix("#!"))
    if words and PurePath(words[0]).name == "env":
        words = words[2:] if words[1:2] == ["-S"] else words[1:]
    program, *flags = words or [""]
    if PurePath(program).name not in ("sh", "bash", "zsh"):
        raise ValueError("the prologue can run in bash or zsh only.")
    flags = ["-l" if flag == "--login" else flag for flag in flags]  # long ones must come first
    return ("bash" if PurePath(program).name == "sh" else program, *flags)


def _exclusive(value: Any) -> bool | None:
    if str(value).strip().lower() == "auto":
        return None
    try:
        return values.flag(value)
    except ValueError:
        raise ValueError("give 'auto', True or False.") from None


def _park_directory(value: Any) -> str | Literal[False] | None:
    """True, like None, leaves the choice to the pool."""
    with contextlib.suppress(ValueError):
        return None if values.flag(value) else False
    folder = values.path(value)
    if not os.path.isdir(folder):  # noqa: PTH112
        try:
            folder = values.path(
                values.VARIABLE.sub(lambda m: os.environ[m[1] or m[2]], values.text(value))
            )
        except KeyError as error:
            raise ValueError(f"${error.args[0]} is not set.") from None
    if os.path.isfile(folder):  # noqa: PTH113
        raise ValueError("that is a file. Give a folder that nodes share, or False.")
    return folder


def _token(value: Any) -> Callable[[], str]:
    return value if callable(value) else partial(values.word, values.word(value))


def _security(value: Any) -> Any:
    return value if hasattr(value, "get_connection_args") else values.flag(value)


def _log_level(value: Any) -> int | str:
    if isinstance(value, int):  # False leaves the logs alone
        return value
    return values.choice(*map(str.lower, logging.getLevelNamesMapping()))(value)


def _setting(reader: Callable[[Any], Any], default: Any = None) -> Any:
    return dataclasses.field(default_factory=lambda: default, metadata={"reader": reader})


@dataclass(frozen=True, repr=False)
class Arguments:
    """Every setting of a cluster, each checked on its own."""

    # One group of workers, as in dask-jobqueue.
    cores: int | None = _setting(values.whole(1, MOST_CORES))
    memory: int | None = _setting(values.memory)
    processes: int | None = _setting(values.whole(1, MOST_CORES))
    job_cpu: int | None = _setting(values.whole(1, MOST_CORES))
    job_mem: int | None = _setting(values.slurm_memory)
    # Kinds, and defaults for them, which `kinds.py` reads.
    kinds: Mapping[Any, Any] = _setting(values.mapping, {})
    threads: Any = _setting(values.anything)
    gpus: Any = _setting(values.anything)
    max_memory: Any = _setting(values.anything)
    image: Any = _setting(values.anything)
    binds: Any = _setting(values.anything)
    python: Any = _setting(values.anything)
    env: Mapping[str, str] = _setting(values.variables, {})
    imports: Any = _setting(values.anything)
    queue: Any = _setting(values.anything)
    job_extra_directives: Mapping[str, str | None] = _setting(directives.parse, {})
    # Allocations.
    account: str | None = _setting(values.word)
    walltime: str = _setting(values.walltime, "00:30:00")
    job_name: str = _setting(values.word, "dask-worker")
    job_directives_skip: tuple[str, ...] = _setting(values.texts, ())
    nodes_per_allocation: int = _setting(values.whole(1, MOST_NODES), 1)
    exclusive: bool | None = _setting(_exclusive)  # none is "auto"
    submit: str = _setting(values.choice("auto", "salloc", "sbatch"), "auto")
    job_id: int | None = _setting(values.whole(1, 2**63))
    # The pool.
    n_workers: int = _setting(values.whole(0, MOST_WORKERS), 0)
    max_nodes: int | None = _setting(values.whole(1, MOST_NODES))
    idle_timeout: float | None = _setting(values.seconds(0, values.YEAR))
    park_directory: str | Literal[False] | None = _setting(_park_directory)
    renew: bool = _setting(values.flag, True)
    renew_margin: float | None = _setting(values.seconds(1, values.YEAR))
    drain_margin: float | None = _setting(values.seconds(1, values.YEAR))
    lease_timeout: float = _setting(values.seconds(10, 14 * values.DAY), 120.0)
    lease_port: int = _setting(values.whole(0, 65535), 0)
    start_timeout: float = _setting(values.seconds(1, values.YEAR), 600.0)
    # The server.
    server: str = _setting(values.choice("auto", "driver", "login", "job"), "auto")
    server_directives: Mapping[str, str | None] = _setting(directives.parse, {})
    shutdown_on_close: bool = _setting(values.flag, True)
    no_client_timeout: float = _setting(values.seconds(1, values.YEAR), 1800.0)
    # The site.
    site: str | None = _setting(_site)
    token: Callable[[], str] | None = _setting(_token)
    launcher: str = _setting(values.choice("auto", "ssh", "srun"), "auto")
    commands: Mapping[str, tuple[str, ...]] = _setting(_commands, {})
    # Workers.
    shebang: tuple[str, ...] = _setting(_shell, ("bash",))
    job_script_prologue: tuple[str, ...] = _setting(values.texts, ())
    worker_command: str = _setting(values.word, DASK_WORKER)
    worker_extra_args: tuple[str, ...] = _setting(worker_args.split, ())
    nanny: bool = _setting(values.flag, True)
    death_timeout: float = _setting(values.seconds(0, values.YEAR), 60.0)
    local_directory: str | None = _setting(values.text)
    log_directory: str | None = _setting(values.path)
    shared_temp_directory: str | None = _setting(values.text)
    # The scheduler and the network.
    interface: str | None = _setting(values.word)
    protocol: str | None = _setting(scheduler.protocol)
    security: Any = _setting(_security)
    scheduler_options: Mapping[str, Any] = _setting(values.mapping, {})
    scheduler_cls: Any = _setting(scheduler.scheduler_class, "distributed.Scheduler")
    silence_logs: Any = _setting(_log_level, "error")


_READERS = {field.name: field.metadata["reader"] for field in dataclasses.fields(Arguments)}


def collect_arguments(
    given: Mapping[str, Any], config_name: str | None = None, without_sites_paths: bool = False
) -> Arguments:
    """An argument wins over `jobqueue.<config_name>`, and that over `jobqueue.slurmpool`.

    Without a `config_name`, `jobqueue.slurm` is read last. `without_sites_paths` leaves out, for a
    site over ssh, the folders that only the site may be able to make sense of.
    """
    for name in given.keys() & _UNSUPPORTED:
        if given[name] is not None:
            raise SettingsError(f"{name} cannot apply: {_UNSUPPORTED[name]}.")
    _refuse_unknown(given.keys() - _UNSUPPORTED - {"job_cls"}, "argument")
    job = given.get("job_cls")
    job = job if isinstance(job, job_class.JobClass) else job_class.read(job)
    _refuse_misplaced(config_name)
    sections = (
        ["slurm", _OWN_SECTION]
        if config_name in (None, "slurm")
        else [_OWN_SECTION, str(config_name)]
    )
    found: dict[str, tuple[str, Any]] = {}
    for section in sections:
        found |= _named(_section(section, config_name), f"jobqueue.{section}.")
    found |= _named(given, "")
    if "kinds" in found and all(_is_empty(given.get(name)) for name in ("cores", "memory")):
        # Ignore the site's default worker size, which would add a kind that nobody asked for.
        found = {k: v for k, v in found.items() if k in given or k not in _GROUP}
    if without_sites_paths and is_over_ssh(found.get("site", ("", None))[1]):
        found = {k: v for k, v in found.items() if k not in ("log_directory", "park_directory")}
    checked = {}
    for name, (label, value) in found.items():
        reader = _READERS[name]
        if label.endswith(".walltime"):
            reader = partial(values.walltime, ambiguous_from=60)
        checked[name] = values.read(label, value, reader)
    return Arguments(**job.apply(checked))


def is_over_ssh(site: object) -> bool:
    return str(site).strip().lower().startswith("ssh:")


def changed_jobqueue_config() -> dict[str, Any]:
    """What this process's configuration has under `jobqueue`, besides dask-jobqueue's defaults."""
    defaults = dask.config.merge(*dask.config.defaults).get("jobqueue", {})
    return {
        name: {k: v for k, v in section.items() if v != defaults.get(name, {}).get(k)}
        for name, section in dask.config.get("jobqueue").items()
        if isinstance(section, Mapping)
    }


_GROUP = ("cores", "memory", "processes", "job_cpu", "job_mem")


def _section(name: str, config_name: str | None) -> dict[str, Any]:
    sections = values.read("jobqueue", dask.config.get("jobqueue"), values.mapping)
    if name == config_name and dask.config.canonical_name(name, sections) not in sections:
        raise SettingsError(
            f"config_name={name!r}: Dask's configuration has no jobqueue.{name}."
            + nearest(name, sections)
        )
    content = dask.config.get(f"jobqueue.{name}", None) or {}
    content = values.read(f"jobqueue.{name}", content, values.mapping)
    settings = {str(key).replace("-", "_"): value for key, value in content.items()}
    if "name" in settings:  # dask-jobqueue's spelling
        settings.setdefault("job_name", settings.pop("name"))
    if name == _OWN_SECTION:
        _refuse_unknown(set(settings), f"setting under jobqueue.{_OWN_SECTION}")
    return settings


def _refuse_misplaced(config_name: str | None) -> None:
    """Dask takes any name for a section, so a typo there would lose every setting in it."""
    sections = values.read("jobqueue", dask.config.get("jobqueue"), values.mapping)
    found = [str(name) for name in dask.config.config if _resembles_own_section(name)]
    found += [
        f"jobqueue.{name}"
        for name in sections
        if name not in (_OWN_SECTION, config_name) and _resembles_own_section(name)
    ]
    for name in found:
        raise SettingsError(
            f"Dask's configuration has a section {name!r}. Did you mean 'jobqueue.{_OWN_SECTION}'? "
            f"In YAML, indent `{_OWN_SECTION}:` under `jobqueue:`."
        )
    for name in sections if sections.get(_OWN_SECTION, ...) is None else ():
        if str(name).replace("-", "_") in _READERS:
            raise SettingsError(
                f"jobqueue.{name} is in no section. Indent it under `{_OWN_SECTION}:`."
            )


def _resembles_own_section(name: object) -> bool:
    letters = re.sub("[-_ ]|^dask", "", str(name).lower())
    is_variant = (
        letters.startswith(_OWN_SECTION) and letters != _OWN_SECTION
    )  # one for `config_name`
    return not is_variant and bool(difflib.get_close_matches(letters, [_OWN_SECTION], cutoff=0.85))


def _named(settings: Mapping[str, Any], prefix: str) -> dict[str, tuple[str, Any]]:
    """The settings that have a value, each with the name under which the user gave it."""
    found = {}
    for old, new in _RENAMED.items():
        if not _is_empty(settings.get(old)):
            warnings.warn(f"{old} has been renamed to {new}.", FutureWarning, stacklevel=5)
            found[new] = (prefix + old, settings[old])
    for name, value in settings.items():
        unset = value is None or (isinstance(value, str) and not value)
        if name in _READERS and not unset and not (name in found and _is_empty(value)):
            found[name] = (prefix + name, value)
    return found


def _is_empty(value: Any) -> bool:
    return len(value) == 0 if isinstance(value, list | tuple | dict | str) else value is None


def _refuse_unknown(names: set[str], what: str) -> None:
    for name in sorted(names - _READERS.keys() - _RENAMED.keys()):
        known = [*_READERS, "name", "asynchronous", "config_name", "job_cls"]
        suggestion = nearest({"partition": "queue", "time": "walltime"}.get(name, name), known)
        raise SettingsError(f"Unknown {what}: {name!r}.{suggestion}")
