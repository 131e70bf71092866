"""`WorkerKind`, and how it becomes a kind of one cluster."""

import dataclasses
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from types import MappingProxyType
from typing import Any

from dask.utils import format_bytes

from ..errors import SettingsError, nearest
from ..model.kinds import Bind
from ..model.sizes import Amount
from . import directives, values
from .arguments import MOST_CORES
from .group_size import MOST_GPUS, share

PathLike = str | os.PathLike[str]

_MOST_SHARING = 100  # workers on one GPU


@dataclass(frozen=True, kw_only=True)
class WorkerKind:
    """One worker. A field that is left out takes the cluster's argument of the same name.

    Parameters
    ----------
    cores, memory, gpus
        What the ledger books for it. With `gpus=0.5`, two workers share a device.
    threads
        Tasks that it runs at once; by default `cores`. OpenMP and BLAS get `cores // threads`.
    image
        An Apptainer image: a SIF file, a folder, or a URL such as `docker://...`.
    binds
        Mounts for the image: "source", "source:target" or "source:target:ro", or tuples of those.
    python
        The interpreter. By default the image's, or without an image the client's own.
    env
        Variables, added to the cluster's.
    imports
        Modules to import once per node, before workers start.
    queue, job_extra_directives
        Where its nodes come from, and the job that its tasks see.
    max_memory
        How far the worker of a task that runs out of memory may grow; by default to the largest
        node. Equal to `memory`, it turns growing off.
    reserved
        Whether it takes only tasks that name it. By default it does if its GPUs, image, Python or
        variables differ from the first kind's.
    """

    cores: int
    memory: int | str
    gpus: float | Fraction | None = None
    threads: int | None = None
    image: PathLike | None = None
    binds: Sequence[PathLike | tuple[PathLike, ...]] | None = None
    python: PathLike | Sequence[str] | None = None
    env: Mapping[str, str] | None = dataclasses.field(default=None, repr=False, hash=False)
    imports: Sequence[str] | None = None
    queue: str | None = None
    job_extra_directives: Sequence[str] | None = None
    max_memory: int | str | None = None
    reserved: bool | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "_given", self._fields())
        for name, reader in _READERS.items():
            if (value := getattr(self, name)) is not None or name in ("cores", "memory"):
                object.__setattr__(self, name, values.read(name, value, reader))
        if self.max_memory is not None and int(self.max_memory) < int(self.memory):
            raise SettingsError(
                f"max_memory, {format_bytes(int(self.max_memory))}, is less than one worker's "
                f"memory, {format_bytes(int(self.memory))}. Give at least that."
            )

    def most_memory(self, of_cluster: Any) -> int | None:
        """The cluster's `max_memory` does not make a kind smaller than it is."""
        if self.max_memory is None and of_cluster is not None:
            return max(int(self.memory), values.read("max_memory", of_cluster, values.memory))
        return None if self.max_memory is None else int(self.max_memory)

    def __reduce__(self) -> tuple[Any, ...]:
        return as_worker_kind, ("", self._fields())

    def _fields(self) -> dict[str, Any]:
        fields = {name: getattr(self, name) for name in _READERS}
        return fields | {"env": dict(self.env) if isinstance(self.env, Mapping) else self.env}


def as_written(description: Any) -> Any:
    """A kind's fields before its paths were resolved, for another host to resolve."""
    return vars(description)["_given"] if isinstance(description, WorkerKind) else description


def as_worker_kind(name: str, description: Any) -> WorkerKind:
    if isinstance(description, WorkerKind):
        return description
    if not isinstance(description, Mapping):
        raise SettingsError(f"Kind {name!r}: give a WorkerKind, or a dict of its fields.")
    fields = {str(key).replace("-", "_"): value for key, value in description.items()}
    for field in fields.keys() - _READERS.keys():
        raise SettingsError(f"Kind {name!r} has no field {field!r}.{nearest(field, _READERS)}")
    try:
        return WorkerKind(**{"cores": None, "memory": None, **fields})  # type: ignore[arg-type]
    except SettingsError as error:
        raise SettingsError(f"Kind {name!r}: {error}") from None


def is_remote(image: str) -> bool:
    """Whether Apptainer must build a SIF from `image` before it can be run."""
    return bool(re.match(r"[a-z]+://|(docker|oci)-archive:|oci:|docker-daemon:", image))


def _gpus(value: Any) -> Amount:
    try:
        # So that three times 1 / 3, which no float is, make one device.
        exact = Fraction(
            value if isinstance(value, Fraction) or "/" in str(value) else float(value)
        )
        if Fraction(1, _MOST_SHARING) <= exact < 1:
            return share(exact.limit_denominator(_MOST_SHARING * 10))
        return values.whole(0, MOST_GPUS)(value)
    except (TypeError, ValueError, ArithmeticError):
        raise ValueError(
            f"give a whole number from 0 to {MOST_GPUS:,}, or a part of one device from 0.01 up."
        ) from None


def _image(value: Any) -> str:
    image = values.text(value)
    if "://" in image:
        return values.word(image)
    if is_remote(image) and not image.startswith("docker-daemon:"):
        transport, _, file = image.partition(":")
        return f"{transport}:{values.path(file)}"
    return image if is_remote(image) else values.path(image)


def _bind(value: Any) -> Bind:
    if isinstance(value, Bind):
        return value
    parts = value.split(":") if isinstance(value, str) else values.texts(value)
    if not 1 <= len(parts) <= 3 or not parts[0] or (parts[2:] and parts[2] not in ("ro", "rw")):
        raise ValueError("write a bind as 'source', 'source:target' or 'source:target:ro'.")
    source = values.path(parts[0])
    target = os.path.expanduser(parts[1]) if parts[1:] and parts[1] else source  # noqa: PTH111
    if not Path(target).is_absolute():
        raise ValueError(f"the target {target!r} must be an absolute path.")
    return Bind(source, target, "ro" in parts[2:])


def _python(value: Any) -> tuple[str, ...]:
    if isinstance(value, str) and os.access(values.path(value), os.X_OK) and "/" in value:
        value = [value]  # a path with spaces in it
    program, *arguments = values.command(value)
    return (values.path(program) if "/" in program else program, *arguments)


def _imports(value: Any) -> tuple[str, ...]:
    for name in (names := tuple(map(values.word, values.items(value)))):
        if not all(part.isidentifier() for part in name.split(".")):
            raise ValueError(f"{name!r} is not a module's name.")
    return names


def _directives(value: Any) -> tuple[str, ...]:
    directives.parse(value)
    return directives.lines(value)


_READERS: dict[str, Any] = {
    "cores": values.whole(1, MOST_CORES),
    "memory": values.memory,
    "gpus": _gpus,
    "threads": values.whole(1, MOST_CORES),
    "image": _image,
    "binds": lambda value: tuple(map(_bind, values.items(value))),
    "python": _python,
    "env": lambda value: MappingProxyType(values.variables(value)),
    "imports": _imports,
    "queue": lambda value: ",".join(map(values.word, values.items(value))),
    "job_extra_directives": _directives,
    "max_memory": values.memory,
    "reserved": values.flag,
}
