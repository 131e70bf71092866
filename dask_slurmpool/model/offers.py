"""What nodes a site has."""

from dataclasses import dataclass
from typing import Literal

from .sizes import Size


@dataclass(frozen=True)
class NodeClass:
    """Nodes of one partition that are alike. `capacity` is the most that one job can get."""

    names: frozenset[str]
    capacity: Size
    gpu_types: tuple[str | None, ...] = ()  # of each device
    shareable: bool = True
    # "capped": a job may not have all of a node's memory, so it must name an amount.
    # "unscheduled": Slurm does not hand memory out, and `capacity` does not know it.
    memory: Literal["scheduled", "capped", "unscheduled"] = "scheduled"


@dataclass(frozen=True)
class Offer:
    """What to expect of a node that is asked for on behalf of a kind."""

    expected: Size
    too_small: frozenset[str] = frozenset()
    shareable: bool = False
    # Where the site does not tell its nodes' sizes, one is asked for, to see.
    guessed: bool = False
