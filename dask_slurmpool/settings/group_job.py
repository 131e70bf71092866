"""What a kind's directives mean for its allocations, and for the surroundings of its workers."""

import math
import os
import re

from ..errors import SettingsError
from ..model.group_job import GroupJob, JobStart, Variables
from . import group_size, values
from .group_size import Directives, Sized
from .sbatch_options import use_of

_LIMITS = {"NOFILE": "-n", "STACK": "-s"}
# Ranks get neighbouring CPUs in order, and all are on one node.
_BLOCK_DISTRIBUTION = re.compile(r"(block|cyclic|\*)(:(block|\*)){0,2}(,(no)?pack)?", re.IGNORECASE)
# Options that sbatch hands to the job as they were given.
_VARIABLES = {
    "account": "SLURM_JOB_ACCOUNT",
    "cpu-freq": "SLURM_CPU_FREQ_REQ",
    "cpus-per-gpu": "SLURM_CPUS_PER_GPU",
    "distribution": "SLURM_DISTRIBUTION",
    "gpus": "SLURM_GPUS",
    "gpus-per-node": "SLURM_GPUS_PER_NODE",
    "gpus-per-task": "SLURM_GPUS_PER_TASK",
    "hint": "SLURM_HINT",
    "network": "SLURM_NETWORK",
    "ntasks-per-node": "SLURM_NTASKS_PER_NODE",
    "profile": "SLURM_PROFILE",
    "qos": "SLURM_JOB_QOS",
    "reservation": "SLURM_JOB_RESERVATION",
    "threads-per-core": "SLURM_THREADS_PER_CORE",
}


def for_allocations(options: Directives) -> dict[str, str | None]:
    """Those that go to Slurm. The pool sizes its jobs itself, since each may hold many groups."""
    passed = {name: value for name, value in options.items() if use_of(name) == "allocation"}
    if not _BLOCK_DISTRIBUTION.fullmatch(passed.get("distribution") or "*"):
        raise SettingsError(
            f"--distribution={passed['distribution']} cannot apply: a group's ranks get its CPUs "
            "in blocks, on one node. Remove it."
        )
    if gres := group_size.other_gres(options):
        passed["gres"] = gres
    if options.get("exclusive"):  # with whom the node may be shared
        passed["exclusive"] = options["exclusive"]
    if group_size.memory(options, 1, 1) == 0:  # all of the node's, however many groups share it
        passed["mem"] = "0"
    return passed


def describe(options: Directives, sized: Sized, name: str, log_directory: str | None) -> GroupJob:
    output, error = _files(options, name, log_directory)
    return GroupJob(
        name=name,
        ntasks=sized.tasks,
        stated=group_size.stated(options),
        variables=_variables(options, sized, name),
        output=output,
        error=error,
        append=_appends(options),
    )


def _variables(options: Directives, sized: Sized, name: str) -> Variables:
    """What sbatch would set, apart from the node's name and the job's id."""
    job, tasks = sized.job, sized.tasks
    found: dict[str, object] = {
        "SLURM_JOB_NAME": name,
        **dict.fromkeys(("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_TASKS_PER_NODE"), tasks),
        **dict.fromkeys(("SLURM_CPUS_ON_NODE", "SLURM_JOB_CPUS_PER_NODE"), job.cores),
        **{variable: options[name] for name, variable in _VARIABLES.items() if options.get(name)},
    }
    if "cpus-per-gpu" not in options:  # srun refuses to have both
        found["SLURM_CPUS_PER_TASK"] = sized.cpus_per_task
    if "mem-per-cpu" in options:
        found["SLURM_MEM_PER_CPU"] = math.ceil(job.memory / job.cores / 2**20)
    elif "mem-per-gpu" in options:
        found["SLURM_MEM_PER_GPU"] = math.ceil(job.memory / job.gpus / 2**20)
    else:
        found["SLURM_MEM_PER_NODE"] = math.ceil(job.memory / 2**20)
    if job.gpus:
        found["SLURM_GPUS_ON_NODE"] = math.ceil(job.gpus)
    if (partition := options.get("partition")) and "," not in partition:
        found["SLURM_JOB_PARTITION"] = partition
    return tuple(sorted((name, str(value)) for name, value in found.items()))


def _files(
    options: Directives, job_name: str, log_directory: str | None
) -> tuple[str | None, str | None]:
    """The patterns for standard output and error. None leaves a stream to the pool's logs."""
    output, error = options.get("output"), options.get("error")
    output, error = (os.devnull if name == "none" else name for name in (output, error))
    if not log_directory:
        return output or (error and "slurm-%j.out"), error or output
    if error and not output:
        output = f"{log_directory}/{job_name}".replace("%", "%%") + "-%J.out"
    return output, error


def _appends(options: Directives) -> bool:
    if "open-mode" not in options:
        return False
    mode = (options["open-mode"] or "").lower()[:1]  # all that sbatch looks at
    if mode not in ("a", "t"):
        raise SettingsError(f"--open-mode={options['open-mode']!r}: give append or truncate.")
    return mode == "a"


def start(options: Directives, for_prologue: Variables) -> JobStart:
    words = _export_words(options.get("export") or "ALL")
    modes = {word.upper() for word in words} & {"ALL", "NONE", "NIL"}
    exported = {}
    for word in (word for word in words if word.upper() not in modes):
        name, equals, value = word.partition("=")
        if not (name.isidentifier() and name.isascii()):
            raise SettingsError(f"--export: {name!r} cannot be a variable's name.")
        if equals or name in os.environ:
            exported[name] = value if equals else os.environ[name]
    return JobStart(
        chdir=options.get("chdir"),
        export_all="ALL" in modes,
        exported=tuple(exported.items()),
        # Without the driver's variables, sbatch loads those of a login.
        login="get-user-env" in options or not modes & {"ALL", "NIL"},
        limits=(
            values.read("--propagate", options["propagate"] or "ALL", _limits)
            if "propagate" in options
            else None
        ),
        variables=for_prologue,
    )


def _export_words(text: str) -> list[str]:
    """Split at commas, except in a value that has quotes of its own."""
    words = re.findall(r"""(?:"[^"]*"|'[^']*'|[^,])+""", text)
    return [re.sub(r"""^(\w+=)(["'])(.*)\2$""", r"\1\3", word) for word in words]


def _limits(text: str) -> tuple[str, ...]:
    names = set(text.upper().split(",")) - {"NONE"}
    if names - _LIMITS.keys():
        raise ValueError(
            "it can be NONE, or name STACK and NOFILE. Set others with `ulimit` in "
            "`job_script_prologue`."
        )
    return tuple(sorted(_LIMITS[name] for name in names))
