"""Slurm options, from lines written for `#SBATCH`."""

import re
import shlex
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from . import values

_LONG = {
    "-A": "account",
    "-C": "constraint",
    "-D": "chdir",
    "-G": "gpus",
    "-J": "job-name",
    "-L": "licenses",
    "-M": "clusters",
    "-N": "nodes",
    "-Q": "quiet",
    "-W": "wait",
    "-a": "array",
    "-c": "cpus-per-task",
    "-d": "dependency",
    "-e": "error",
    "-n": "ntasks",
    "-o": "output",
    "-p": "partition",
    "-q": "qos",
    "-t": "time",
    "-w": "nodelist",
    "-x": "exclude",
    "--cluster": "clusters",
}
# With any of these, the pool would lose control of the job's command, id or lifetime.
_UNSUPPORTED = ("array", "no-shell", "quiet", "requeue", "test-only", "wait", "wrap")
_GPU_OPTIONS = ("gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket")


class Gpus(NamedTuple):
    """The GPUs that a job's directives ask for."""

    number: int
    type: str | None


def parse(value: Any) -> dict[str, str | None]:
    """Options by their long names. An unknown short one keeps its letter."""
    options: dict[str, str | None] = {}
    name = None
    for line in "\n".join(lines(value)).split("\n"):
        for word in shlex.split(line.strip().removeprefix("#SBATCH"), comments=True):
            if word.startswith("--"):
                spelt, equals, argument = word.partition("=")
                name = _LONG.get(spelt, spelt[2:])
                options[name] = argument if equals else None
            elif re.match("-[a-zA-Z]", word):
                name = _LONG.get(word[:2], word[1])
                options[name] = word[2:] or None
            elif name and options[name] is None:
                options[name] = word
            else:
                raise ValueError(f"{word!r} is not an option. Write them as in '--qos=low'.")
    for name in options.keys() & _UNSUPPORTED:
        raise ValueError(f"--{name} cannot apply to the pool's jobs. Remove it.")
    return options


def lines(value: Any) -> tuple[str, ...]:
    if isinstance(value, Mapping) and all(content is None for content in value.values()):
        value = list(value)  # `{-C fast}` in YAML, as dask-jobqueue's manual has it
    return values.texts(value)


def spell(name: str, value: str | None) -> list[str]:
    if len(name) == 1:
        return [f"-{name}", *([] if value is None else [value])]
    return [f"--{name}" if value is None else f"--{name}={value}"]


def is_skipped(name: str, value: str | None, skip: Iterable[str]) -> bool:
    """Whether `job_directives_skip` matches an option, in its long or its short spelling."""
    lines = [*spell(name, value), *(f"{s} {value}" for s, long in _LONG.items() if long == name)]
    return any(part in f"#SBATCH {line}" for line in lines for part in skip)


def take_gpus(options: dict[str, str | None]) -> Gpus | None:
    """Remove what asks for GPUs from `options`, and return it."""
    asked = [options.pop(name) or "" for name in _GPU_OPTIONS if name in options]
    others = []
    for resource in (options.pop("gres", None) or "").split(","):
        name, _, rest = resource.removeprefix("gres/").partition(":")
        if name == "gpu":
            asked.append(rest or "1")
        elif resource:
            others.append(resource)
    if others:
        options["gres"] = ",".join(others)
    if not asked:
        return None
    if len(set(asked)) > 1 or "," in asked[0]:
        raise ValueError("ask for GPUs once, and of one type.")
    gpu_type, _, number = asked[0].rpartition(":")
    return Gpus(int(number), gpu_type or None) if number.isdigit() else Gpus(1, asked[0])
