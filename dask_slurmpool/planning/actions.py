"""What the planner is told (`Want`, `Load`) and what it answers (actions)."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from .kinds import Kind
from .ledger import NodeKey, Request
from .offers import Offer


@dataclass(frozen=True)
class Want:
    """How many workers of a kind there should be."""

    kind: Kind
    least: int  # never evicted below this for another kind
    worth: int  # new nodes are asked for up to this
    most: int  # held nodes are filled up to this
    keep: int  # idle workers go above this
    ceiling: float  # busy workers go above this
    offer: Offer | None = None  # none while nodes cannot be asked for
    max_nodes: float = math.inf
    linger: float = 0  # how long a node that it could use is kept empty
    upcoming: int = 0  # workers for tasks that still wait for other tasks
    renew: bool = True
    rationed: bool = False  # more would be wanted, if the driver could open more files
    at_once: bool = False  # workers go without finishing their tasks
    avoid: frozenset[str] = frozenset()  # nodes where it cannot start
    resting: frozenset[str] = frozenset()  # nodes where it is tried again in a moment

    @classmethod
    def exactly(cls, kind: Kind, number: int) -> "Want":
        return cls(kind, number, number, number, number, number, at_once=number == 0)

    @property
    def needed(self) -> int:
        """Workers beyond this are only kept in case work comes back."""
        return max(self.least, self.most)


class Load(NamedTuple):
    """What a worker is doing. The lesser load is the better one to remove."""

    pinned: bool = False  # by an actor, a running shuffle or a task that names it
    tasks: int = 0
    bytes: int = 0


@dataclass(frozen=True)
class Ask:
    request: Request
    booked: float  # the share of the nodes that the wanted workers would take


@dataclass(frozen=True)
class Start:
    node: NodeKey
    kind: Kind
    number: int


@dataclass(frozen=True)
class Warm:
    """Start the kind's agent, with no workers yet."""

    node: NodeKey
    kind: Kind


@dataclass(frozen=True)
class Cool:
    """End the kind's agent, which has no workers."""

    node: NodeKey
    kind: Kind


@dataclass(frozen=True)
class Drain:
    workers: tuple[str, ...]
    at_once: bool = False


@dataclass(frozen=True)
class MarkIdle:
    allocation: int
    since: float | None


@dataclass(frozen=True)
class Release:
    allocation: int


@dataclass(frozen=True)
class Expire:
    allocation: int


@dataclass(frozen=True)
class Stuck:
    """Wanted workers have no room, and no more nodes may be asked for."""

    kind: Kind
    missing: int
    max_nodes: float


Action = Ask | Start | Warm | Cool | Drain | MarkIdle | Release | Expire | Stuck
