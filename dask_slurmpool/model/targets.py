"""How many workers are asked for, and the work that they are for."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .kinds import Kind
from .offers import Offer


class Budget(NamedTuple):
    """Bounds on workers, their cores and their memory, all of which hold at once."""

    workers: float
    cores: float
    memory: float

    def buys(self, kind: Kind, among: int = 1) -> float:
        """How many workers of `kind` one of `among` equal shares covers."""
        most = min(have / among / cost for have, cost in zip(self, _cost(kind), strict=True))
        return most if math.isinf(most) else max(0, math.floor(most))

    def takes(self, kind: Kind) -> int:
        """How many workers of `kind` reach every one of the bounds."""
        return max(math.ceil(need / cost) for need, cost in zip(self, _cost(kind), strict=True))

    def less(self, kind: Kind, number: float) -> "Budget":
        return Budget(*(have - cost * number for have, cost in zip(self, _cost(kind), strict=True)))


def _cost(kind: Kind) -> tuple[int, int, int]:
    return 1, kind.cores, kind.memory_limit


NOTHING = Budget(0, 0, 0)


UNLIMITED = Budget(math.inf, math.inf, math.inf)


@dataclass(frozen=True, eq=False)
class Adapt:
    """One `adapt()` call. The kinds that follow it share its bounds."""

    minimum: Budget = NOTHING
    maximum: Budget = UNLIMITED
    interval: float = 1
    wait_count: int = 3
    target_duration: float = 5


class Batch(NamedTuple):
    """Runnable or running tasks of one function."""

    tasks: int
    duration: float | None  # none until one has finished


@dataclass(frozen=True)
class Demand:
    batches: Sequence[Batch] = ()
    bytes_held: int = 0
    holds_data: bool = False
    waiting: int = 0  # tasks that cannot run until others have

    @property
    def tasks(self) -> int:
        return sum(batch.tasks for batch in self.batches)


@dataclass(frozen=True)
class Observation:
    demand: Mapping[str, Demand]
    # What tasks need that no kind is known to offer.
    unserved: tuple[Mapping[str, float], ...] = ()
    busy: bool = False  # whether any task could run since the last look
    longest_task: float = 0


@dataclass(frozen=True)
class WorkerTargets:
    """How many workers of a kind there should be."""

    kind: Kind
    min_workers: int  # never evicted below this for another kind
    provision_up_to: int  # new nodes are asked for up to this
    fill_up_to: int  # held nodes are filled up to this
    keep_idle: int  # idle workers go above this
    hard_max: float  # busy workers go above this
    offer: Offer | None = None  # none while nodes cannot be asked for
    max_nodes: float = math.inf
    linger: float = 0  # how long a node that it could use is kept empty
    upcoming: int = 0  # workers for tasks that still wait for other tasks
    renew: bool = True
    rationed: bool = False  # more would be wanted, if the driver could open more files
    at_once: bool = False  # workers go without finishing their tasks
    avoid: frozenset[str] = frozenset()  # nodes where it cannot start
    in_backoff: frozenset[str] = frozenset()  # nodes where it is tried again in a moment

    @classmethod
    def exactly(cls, kind: Kind, number: int) -> "WorkerTargets":
        return cls(kind, number, number, number, number, number, at_once=number == 0)

    @property
    def needed(self) -> int:
        """Workers beyond this are only kept in case work comes back."""
        return max(self.min_workers, self.fill_up_to)


class Load(NamedTuple):
    """What a worker is doing. The lesser load is the better one to remove."""

    pinned: bool = False  # by an actor, a running shuffle or a task that names it
    tasks: int = 0
    bytes: int = 0
