"""The size of the job that directives describe, worked out as Slurm would."""

import math
import re
from collections.abc import Mapping
from fractions import Fraction
from typing import NamedTuple

from ..errors import SettingsError
from ..model.sizes import Amount, Size
from . import values
from .arguments import MOST_CORES

Directives = Mapping[str, str | None]

MOST_GPUS = 1000
_MEMORY = ("mem", "mem-per-cpu", "mem-per-gpu")
_CPUS = ("cpus-per-task", "cpus-per-gpu", "mincpus", "ntasks", "ntasks-per-node")


class Group(NamedTuple):
    """A group's job as the arguments describe it, before any directive."""

    workers: int
    cpus: int
    memory: int
    from_jobqueue: bool = False  # directives then replace its size; a kind's they can only raise
    one_task: bool = False  # it has dask-jobqueue's `-n 1`
    per_task: bool = False  # it has dask-jobqueue's --cpus-per-task, so `cpus` are each task's
    unused: int = 0  # CPUs for which no worker has a thread


class Sized(NamedTuple):
    """A group's job with its directives, and what the ledger books for each of its workers."""

    job: Size
    worker: Size
    tasks: int
    cpus_per_task: int


class Gpus(NamedTuple):
    """The GPUs that a job's directives ask for."""

    number: int
    type: str | None


def share(total: Amount, workers: int = 1) -> Amount:
    """Exact, so that the shares add up again; and an int where it is whole."""
    each = Fraction(total, workers)
    return int(each) if each.denominator == 1 else each


def count(options: Directives, name: str) -> int | None:
    if name not in options:
        return None
    return values.read(f"--{name}", options[name], values.whole(1, MOST_CORES))


def without_tres(options: Directives) -> Directives:
    """--tres-per-task is another way to write --cpus-per-task and --gpus-per-task."""
    plain = dict(options)
    for tres in filter(None, (plain.pop("tres-per-task", None) or "").split(",")):
        if not (match := re.fullmatch(r"(cpu|gres[/:]gpu)[:=](.+)", tres)):
            raise SettingsError(f"--tres-per-task={tres} cannot apply. Use --gres or --licenses.")
        plain["cpus-per-task" if match[1] == "cpu" else "gpus-per-task"] = match[2].replace(
            "=", ":"
        )
    return plain


def ntasks(options: Directives, group: Group) -> int:
    """Beside dask-jobqueue's `-n 1`, Slurm takes --ntasks-per-node for a maximum."""
    per_node = count(options, "ntasks-per-node")
    tasks = count(options, "ntasks") or (1 if group.one_task else per_node or 1)
    for name in ("ntasks-per-node", "ntasks-per-socket"):
        if tasks > (count(options, name) or tasks):
            raise SettingsError(
                f"--{name}={options[name]} cannot apply to {tasks} tasks: a group's ranks run side "
                "by side on one node. Raise it, or lower --ntasks."
            )
    return tasks


def other_gres(options: Directives) -> str:
    """What --gres asks for, apart from GPUs."""
    resources = (options.get("gres") or "").split(",")
    return ",".join(resource for resource in resources if resource and not _gpu_spec(resource))


def gpus(options: Directives, tasks: int) -> Gpus | None:
    specs = filter(None, map(_gpu_spec, (options.get("gres") or "").split(",")))
    asked = {_gpus("gres", spec) for spec in specs}
    times = {"gpus": 1, "gpus-per-node": 1, "gpus-per-task": tasks}
    if "gpus-per-socket" in options:
        times["gpus-per-socket"] = count(options, "sockets-per-node") or 1
    for name in times.keys() & options.keys():
        each = _gpus(name, options[name] or "")
        asked.add(each._replace(number=each.number * times[name]))
    types = {one.type for one in asked if one.type}
    if len({one.number for one in asked}) > 1 or len(types) > 1:
        raise SettingsError("job_extra_directives: ask for GPUs once, and of one type.")
    return Gpus(asked.pop().number, min(types, default=None)) if asked else None


def for_own_gpus(options: Directives, own: Amount) -> Directives:
    """The cluster's directives, for a kind that says how many GPUs it has."""
    return {
        name: value
        for name, value in options.items()
        if not name.startswith("gpus") and (own or not name.endswith("-per-gpu"))
    }


def work_out(options: Directives, group: Group, tasks: int, worker_gpus: Amount) -> Sized:
    job_gpus = share(worker_gpus * group.workers)
    _only_one(options, "cpus-per-task", "cpus-per-gpu")
    per_task = count(options, "cpus-per-task")
    if per_gpu := count(options, "cpus-per-gpu"):
        per_task = math.ceil(Fraction(per_gpu * _needed(job_gpus, "cpus-per-gpu"), tasks))
    at_least = 0 if per_task and group.from_jobqueue else group.cpus
    per_task = per_task or (group.cpus if group.per_task else max(1, group.cpus // tasks))
    for_tasks = per_task if "overcommit" in options else per_task * tasks
    cpus = max(for_tasks, at_least, count(options, "mincpus") or 0)
    total = memory(options, cpus, job_gpus) or group.memory
    total = total if group.from_jobqueue else max(total, group.memory)
    booked = cpus if options.keys() & _CPUS else cpus - group.unused
    return Sized(
        job=Size(cpus, total, job_gpus),
        worker=Size(share(booked, group.workers), max(1, total // group.workers), worker_gpus),
        tasks=tasks,
        cpus_per_task=per_task,
    )


def stated(options: Directives) -> frozenset[str]:
    """The options with which the pool asks for what these directives ask for."""
    ours = {**dict.fromkeys(_CPUS, "cpus-per-task"), **dict.fromkeys(_MEMORY, "mem-per-cpu")}
    ours |= {"mem": "mem", "exclusive": "exclusive"}
    return frozenset(ours[name] for name in options.keys() & ours)


def memory(options: Directives, job_cpus: int, job_gpus: Amount) -> int | None:
    """Bytes. Zero means all that the node has."""
    _only_one(options, *_MEMORY)
    for name in options.keys() & _MEMORY:
        amount = values.read(f"--{name}", options[name], values.slurm_memory)
        if name == "mem-per-gpu":
            return int(amount * _needed(job_gpus, name))
        return amount * job_cpus if name == "mem-per-cpu" else amount
    return None


def _gpu_spec(resource: str) -> str | None:
    name, _, rest = re.sub("^gres[/:]", "", resource).partition(":")
    return (rest or "1") if name == "gpu" else None


def _gpus(name: str, spec: str) -> Gpus:
    if "," in spec:
        raise SettingsError("job_extra_directives: ask for GPUs once, and of one type.")
    gpu_type, _, number = spec.rpartition(":")
    if name == "gres" and not number.isdigit():
        return Gpus(1, spec)
    return Gpus(values.read(f"--{name}", number, values.whole(0, MOST_GPUS)), gpu_type or None)


def _needed(job_gpus: Amount, name: str) -> Amount:
    if not job_gpus:
        raise SettingsError(
            f"--{name} cannot apply to workers without GPUs. Add --gpus, or `gpus`."
        )
    return job_gpus


def _only_one(options: Directives, *names: str) -> None:
    if len(given := [f"--{name}" for name in names if name in options]) > 1:
        raise SettingsError(f"job_extra_directives: give only one of {' and '.join(given)}.")
