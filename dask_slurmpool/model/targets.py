"""What the user has asked for, the work that there is, and the numbers that follow from both."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from .kinds import Kind
from .offers import Offer
from .parking import Parked
from .sizes import Size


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


@dataclass(frozen=True)
class Adapt:
    """The arguments of one `adapt()` call."""

    minimum: Budget = NOTHING
    maximum: Budget = UNLIMITED
    interval: float = 1
    wait_count: int = 3
    target_duration: float = 5


@dataclass(frozen=True)
class Target:
    """One call of `scale` or `adapt`. Kinds that follow the same call share its bounds."""

    id: int
    workers: int | Adapt


@dataclass(frozen=True)
class Targets:
    """All that the user has asked for: the kinds in order, and the target of each."""

    kinds: Mapping[str, Kind] = field(default_factory=dict)
    by_kind: Mapping[str, Target] = field(default_factory=dict)
    for_new_kinds: Target = Target(0, 0)

    def adapt(self, kind: str) -> Adapt | None:
        workers = self.by_kind[kind].workers
        return workers if isinstance(workers, Adapt) else None

    def followers(self, target_id: int) -> list[str]:
        return [name for name, target in self.by_kind.items() if target.id == target_id]


# The most workers that were needed lately: (until when, how many), in falling order of number.
Peaks = tuple[tuple[float, int], ...]


class Batch(NamedTuple):
    """Runnable or running tasks of one function."""

    tasks: int
    duration: float | None  # none until one has finished
    function: str = ""
    unplaced: bool = False  # whether some have no worker


@dataclass(frozen=True)
class Demand:
    """One kind's tasks and data."""

    batches: Sequence[Batch] = ()
    bytes_held: int = 0
    holds_data: bool = False
    ran: bool = False  # whether one of its workers has had a task since the last look
    waiting: int = 0  # tasks that cannot run until others have
    seceded: int = 0  # running tasks that have left their thread, as in `worker_client`
    awaited: bool = False  # whether a running task's client wants one of its runnable tasks

    @property
    def tasks(self) -> int:
        return sum(batch.tasks for batch in self.batches)

    def can_finish_before(self, other: "Demand") -> bool:
        """Whether it has tasks that do not seem to be waiting for the other's."""
        return self.tasks > (self.seceded if other.awaited else 0)


class PinnedTask(NamedTuple):
    """A runnable task that names workers, none of which is there."""

    key: Hashable
    workers: tuple[str, ...]
    have_left: bool  # or else they have never been there


@dataclass(frozen=True)
class Observation:
    """The scheduler's work at one moment."""

    demand: Mapping[str, Demand]
    unserved: tuple[Mapping[str, float], ...] = ()  # what tasks need that no kind offers
    pinned: tuple[PinnedTask, ...] = ()
    ran: bool = False  # whether a task has been on a worker since the last look
    general: bool = False  # whether a runnable task names no kind
    longest_task: float = 0
    durations: Mapping[str, float] = field(default_factory=dict)  # the most to expect, by function
    can_park: bool = False
    parking_takes: float = 0  # seconds, on the node that holds the most
    parked: Parked = field(default_factory=Parked)
    workers: int = 0  # that take tasks, whoever started them


# A worker as the scheduler has it. "draining" means that a drain of it is under way.
SchedulerState = Literal["absent", "joining", "running", "draining"]


@dataclass(frozen=True)
class Shape:
    """What a kind's next requests may look like."""

    # Whole nodes; one job for each group of workers; or whichever pays.
    mode: Literal["whole", "groups", "auto"] = "whole"
    # The rest are for "auto".
    whole_allowed: bool = True
    parts_wait: bool = False  # the next call of `scale` may make a whole node pay
    small: bool = False  # no request is for more than a group
    vacancies: tuple[Size, ...] | None = None  # to fit requests to; none takes any room to be free
    shares_nodes: bool = True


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
    shape: Shape = Shape()
    paused: bool = False  # no node is asked for just now, after failed launches
    max_nodes: float = math.inf
    linger: float = 0  # how long a node that it could use is kept empty
    linger_share: float = math.inf  # and at most this part of the time that it was in use
    adaptive: bool = False
    upcoming: int = 0  # workers for tasks that still wait for other tasks
    for_data: int = 0  # workers that are kept for the results that they hold
    parks_at: float = math.inf  # when those results are parked, if nothing runs until then
    file_limited: bool = False  # more would be wanted, if the server could open more files
    over_maximum: bool = False  # one worker is more than its `adapt()` allows
    peaks: Peaks = ()  # for the next round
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
    """What a worker is doing. The worker with the least load is the one to remove."""

    pinned: bool = False  # by an actor, a shuffle, a task that names it or data that cannot move
    tasks: int = 0
    bytes: int = 0
