"""What nodes a site has."""

import math
from dataclasses import dataclass
from typing import Literal

from .sizes import Size

# "capped": a job may not have all of a node's memory, so it must name an amount.
# "unscheduled": Slurm does not hand memory out, and does not know how much a node has.
MemoryPolicy = Literal["scheduled", "capped", "unscheduled"]


@dataclass(frozen=True)
class NodeClass:
    """Nodes of one partition that are alike. `capacity` is the most that one job can get."""

    names: frozenset[str]
    capacity: Size
    gpu_types: tuple[str | None, ...] = ()  # of each device
    shareable: bool = True
    memory: MemoryPolicy = "scheduled"
    memory_per_cpu: int = 0  # the cap, past which Slurm adds CPUs and bills them; zero is none


@dataclass(frozen=True)
class Offer:
    """What to expect of a node that is asked for on behalf of a kind."""

    expected: Size  # of a whole one
    names: frozenset[str] = frozenset()  # of those that are large enough
    too_small: frozenset[str] = frozenset()
    shareable: bool = False
    # Where the site does not tell its nodes' sizes, one is asked for, to see.
    guessed: bool = False
    memory: MemoryPolicy = "scheduled"
    memory_per_cpu: int = 0  # the cap, past which Slurm adds CPUs and bills them; zero is none
    sizes: frozenset[Size] = frozenset()  # of those that are large enough


@dataclass(frozen=True)
class Vacancies:
    """What other jobs have left free of the nodes that a kind could get."""

    read_at: float = -math.inf
    free: tuple[Size, ...] = ()
