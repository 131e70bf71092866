"""Which workers a task may go to, and what size of worker it asks for."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from .kinds import Kind

# A task's resources.
Needs = tuple[tuple[str, float], ...]

# Resources that ask for a size of worker, unless the user's own workers declare them.
SIZES = ("cores", "memory", "gpus")
# Our own resource: the memory of a worker that the task is to have to itself.
ALONE = "slurmpool-alone"


@dataclass(frozen=True)
class Routes:
    """Where work may go, after one round."""

    kinds: Mapping[str, Kind] = field(default_factory=dict)
    reserved: frozenset[str] = frozenset()  # kinds that now take only tasks that name them
    default: str | None = None  # the kind that grows for tasks that name none
    threads: Mapping[str, int] = field(default_factory=dict)  # the most that each is to have


class Rerun(NamedTuple):
    """What becomes of the tasks of a worker that has run out of memory."""

    kind: Kind  # the worker's
    had: int  # bytes, with its loan
    most: float  # that one worker can have
    limit: str  # what sets that, in words

    def memory_for(self, inputs: int = 0) -> int | None:
        """Of the next worker, for a task with so many bytes of inputs; none at the limit."""
        kind = self.kind
        if self.most > kind.memory_allowed:
            return int(min(2 * max(self.had, inputs), self.most))
        # A worker as large as its node cannot grow, but a task can have it to itself.
        turned_off = kind.max_memory is not None and kind.max_memory <= kind.memory_allowed
        return kind.memory_allowed if kind.threads > 1 and not turned_off else None

    @property
    def grows(self) -> bool:
        """Otherwise its tasks get Dask's number of tries."""
        return self.memory_for() is not None or self.kind.base is not None
