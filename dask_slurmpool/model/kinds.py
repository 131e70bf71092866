"""A kind as the pool uses it: checked, with the cluster's defaults filled in."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from .group_job import GroupJob, JobStart
from .sizes import Amount, Size

# Slurm's options by their long names. A flag has no value.
Options = tuple[tuple[str, str | None], ...]


class Bind(NamedTuple):
    """A folder of the node that is mounted in an image."""

    source: str
    target: str
    read_only: bool


@dataclass(frozen=True)
class Software:
    """All that is fixed once an interpreter has started. Kinds that agree on it share an agent."""

    image: str | None = None
    binds: tuple[Bind, ...] = ()
    python: tuple[str, ...] = ()
    env: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    imports: tuple[str, ...] = ()
    library_threads: int = 1
    uses_gpus: bool = False
    start: JobStart = field(default_factory=JobStart)


@dataclass(frozen=True, eq=False, repr=False)
class Kind:
    """One worker's size and software, and where its nodes come from."""

    name: str
    size: Size  # what the ledger books for one worker
    cores: int  # these two are the worker's own; `job_cpu` and `job_mem` can book otherwise
    memory_limit: int
    threads: int
    group: int = 1  # workers in one of dask-jobqueue's "jobs"
    gpu_type: str | None = None
    source: Options = ()  # where its nodes come from; kinds that agree on it share nodes
    exclusive: bool | None = None  # where its own directives say so; else the cluster's setting
    job: GroupJob = field(default_factory=GroupJob)
    software: Software = Software()
    extra_resources: Mapping[str, float] = field(default_factory=dict)
    max_memory: int | None = None  # that a worker may grow to; none is the largest node's
    reserved: bool | None = None  # none leaves it to how it differs from the first kind
    base: str | None = None  # the kind that the pool made it from, for tasks of another size

    @property
    def resources(self) -> dict[str, float]:
        return {**self.extra_resources, self.name: self.threads}

    @property
    def memory_allowed(self) -> int:
        """To a worker and its tasks' processes. Some jobs ask for more, to leave room for those."""
        return max(self.memory_limit, self.size.memory)

    @property
    def partition(self) -> Hashable:
        """Tells apart kinds whose jobs a site may send to different partitions, or limit apart."""
        return self.source, self.size.gpus > 0

    @property
    def bulk(self) -> tuple[bool, Amount, Amount, int]:
        """Orders kinds by how hard they are to find room for. A base gives way to its sizes."""
        return self.base is not None, self.size.gpus, self.size.cores, self.size.memory

    def is_reserved(self, first: "Kind") -> bool:
        """Whether it is meant to take only tasks that name it."""
        ours, theirs = (self.size.gpus, self.software.env), (first.size.gpus, first.software.env)
        differs = ours != theirs or not self.reads_data_of(first)
        return differs if self.reserved is None else self.reserved

    def reads_data_of(self, other: "Kind") -> bool:
        """Whether what `other` has computed is sure to unpickle here."""
        ours, theirs = self.software, other.software
        return (ours.image, ours.python) == (theirs.image, theirs.python)

    def worker_name(self, number: int) -> str:
        return f"{self.name}-{number}"

    def __repr__(self) -> str:
        return f"<Kind {self.name!r}: {self.size}>"


def kind_name(worker: object) -> str:
    return str(worker).rpartition("-")[0]
