"""Slurm's options as slurmrestd takes them: fields of a job's description."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..errors import nearest
from . import values

# Versions of the API before this one read fields as sbatch reads options. Later ones are typed.
TYPED = 39


class _Field(NamedTuple):
    """The slurmrestd field for one Slurm option, and how to convert its value."""

    name: str
    convert: Callable[[Any], Any] = values.text
    old_name: str | None = None  # where it differs
    old_convert: Callable[[Any], Any] | None = None


def _number(number: float) -> dict[str, Any]:
    return {"infinite": True} if math.isinf(number) else {"set": True, "number": int(number)}


def _minutes(value: Any) -> dict[str, Any]:
    return _number(values.minutes(values.word(value)))


def _mebibytes(value: Any) -> dict[str, Any]:
    return _number(math.ceil(values.slurm_memory(value) / 2**20))


def _names(value: Any) -> list[str]:
    return sorted(values.hosts(values.word(value)))


def _tres(value: Any) -> str:
    return ",".join(f"gres/{resource}" for resource in values.word(value).split(","))


def _sharing(value: Any) -> list[str]:
    return [values.choice("none", "user", "mcs")(value or "none")]


def _mail(value: Any) -> list[str]:
    return values.word(value).upper().replace("ALL", "BEGIN,END,FAIL,REQUEUE").split(",")


_count = values.whole(1, 2**31)
_SAME = "account comment dependency licenses partition prefer qos reservation wckey"
_FIELDS = {
    **{name: _Field(name) for name in _SAME.split()},
    "chdir": _Field("current_working_directory"),
    "constraint": _Field("constraints"),
    "cpus-per-task": _Field("cpus_per_task", _count),
    "exclude": _Field("excluded_nodes", _names, "exclude_nodes", values.text),
    "exclusive": _Field("shared", _sharing, "exclusive", lambda value: value or "exclusive"),
    "gres": _Field("tres_per_node", _tres, "gres", values.text),
    "job-name": _Field("name"),
    "mail-type": _Field("mail_type", _mail, None, values.text),
    "mail-user": _Field("mail_user"),
    "mem": _Field("memory_per_node", _mebibytes, None, values.text),
    "mem-per-cpu": _Field("memory_per_cpu", _mebibytes, None, values.text),
    "no-kill": _Field("kill_on_node_fail", lambda _: False, "no_kill", lambda _: "set"),
    "no-requeue": _Field("requeue", lambda _: False),
    "nodelist": _Field("required_nodes", _names, "nodelist", values.text),
    "nodes": _Field("nodes", values.text, None, _count),
    "output": _Field("standard_output"),
    "threads-per-core": _Field("threads_per_core", _count),
    "time": _Field("time_limit", _minutes, None, values.text),
    "time-min": _Field("time_minimum", _minutes, None, values.text),
}


def job_fields(options: Mapping[str, str | None], version: int = TYPED) -> dict[str, Any]:
    """Raises ValueError for an option that has no field."""
    fields = {}
    for option, value in options.items():
        if option not in _FIELDS:
            raise ValueError(
                f"--{option} cannot be sent to slurmrestd. Remove it, or use "
                f"site='ssh://user@login'.{nearest(option, _FIELDS)}"
            )
        name, convert, old_name, old_convert = _FIELDS[option]
        if version < TYPED:
            name, convert = old_name or name, old_convert or convert
        fields[name] = values.read(f"--{option}", value, convert)
    return fields
