"""Capture the driver's variables, paths, limits and Dask settings, for its workers."""

import contextlib
import json
import os
import re
import resource
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import dask.config

from dask_slurmpool_hook import MARKER

from ..limits import limit_on
from ..model.driver import THREAD_VARIABLES, Driver

# Variables that describe the driver's own job, host or terminal.
_NOT_INHERITED = re.compile(
    r"(SLURM|SLURMD|SRUN|SBATCH|SALLOC|PMI|PMIX|SSH|JPY|TMUX|BASH|XDG_SESSION)(_.*)?"
    r"|HOST|HOSTNAME|TERM|COLORTERM|COLUMNS|LINES|STY|PS[1-4]|PROMPT_COMMAND|DISPLAY|XAUTHORITY"
    r"|XDG_RUNTIME_DIR|DBUS_SESSION_BUS_ADDRESS|MPLBACKEND|PWD|OLDPWD|SHLVL|_|SHELLOPTS|BASHOPTS"
    r"|TMOUT|(CUDA|ROCR|HIP)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|ZE_AFFINITY_MASK"
    r"|DASK_DISTRIBUTED__CLIENT__SECURITY_LOADER"
    rf"|{MARKER}|{'|'.join(THREAD_VARIABLES)}"
)
_NOT_SENT = ("scheduler", "shuffle", "jobqueue", "labextension", "distributed.comm.tls")
# Dask's own modules that take a worker longest to import. Preloaded if the driver uses them.
_IMPORTED_IF_USED = ("dask.array", "dask.bag", "dask.dataframe")
# The limits that people raise for their work, with the option and the unit of `ulimit`.
_LIMITS = {resource.RLIMIT_NOFILE: ("-n", 1), resource.RLIMIT_STACK: ("-s", 1024)}
_STATUS = Path("/proc/self/status")


def capture(earlier: Driver) -> Driver:
    """The driver's current state.

    Earlier Dask settings are kept, since people set them in a block around the cluster's creation.
    """
    # Not os.environ.items(), which raises if another thread removes a variable meanwhile.
    variables = {n: v for n in list(os.environ) if (v := os.environ.get(n)) is not None}
    environment = {
        name: value
        for name, value in variables.items()
        if name.isidentifier() and name.isascii() and not _NOT_INHERITED.fullmatch(name)
    }
    if "SLURM_JOB_ID" in variables:
        environment.pop("TMPDIR", None)
    if "SLURM_MPI_TYPE" in variables and "SLURM_STEP_ID" not in variables:
        environment["SLURM_MPI_TYPE"] = variables["SLURM_MPI_TYPE"]  # for the srun of tasks
    directory = earlier.directory
    with contextlib.suppress(FileNotFoundError):
        directory = str(Path.cwd())
    changed = _changed(dask.config.config, dask.config.merge(*dask.config.defaults), "")
    return Driver(
        directory,
        environment,
        tuple(os.path.abspath(entry) for entry in sys.path if entry),  # noqa: PTH100
        dask.config.merge(earlier.config, changed),
        ("numpy", "pandas", *(name for name in _IMPORTED_IF_USED if name in sys.modules)),
        {name: text for name, text in variables.items() if name.startswith("BASH_FUNC_")},
        _umask(),
        {option: limit_on(which).soft / unit for which, (option, unit) in _LIMITS.items()},
        tuple(sys.modules),
    )


def _umask() -> int:
    """`os.umask` can only read it by setting it, which other threads would see."""
    with contextlib.suppress(OSError):
        if match := re.search(rb"^Umask:\s*(\d+)", _STATUS.read_bytes(), re.MULTILINE):
            return int(match[1], 8)
    # macOS, and Linux before 4.7. With no variables, the shell reads no start-up file.
    return int(subprocess.check_output(["/bin/sh", "-c", "umask"], env={}), 8)


def _changed(config: Mapping[str, Any], defaults: Any, prefix: str) -> dict[str, Any]:
    """The settings that are not the defaults and can be sent as JSON."""
    found = {}
    for key, value in list(config.items()):  # another thread may be changing it
        default = defaults.get(key, ...) if isinstance(defaults, Mapping) else ...
        if f"{prefix}{key}" in _NOT_SENT:
            continue
        if isinstance(value, Mapping):
            if inner := _changed(value, default, f"{prefix}{key}."):
                found[key] = inner
        elif type(value) is not type(default) or value != default:
            with contextlib.suppress(TypeError, ValueError):
                found[key] = json.loads(json.dumps(value))
    return found
