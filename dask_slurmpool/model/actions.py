"""What the planner is told (`WorkerTargets`, `Load`) and what it answers (actions)."""

from dataclasses import dataclass

from .kinds import Kind
from .ledger import NodeKey, Request


@dataclass(frozen=True)
class SubmitJob:
    request: Request
    booked: float  # the share of the nodes that the wanted workers would take


@dataclass(frozen=True)
class StartWorkers:
    node: NodeKey
    kind: Kind
    number: int


@dataclass(frozen=True)
class StartAgent:
    """Start the kind's agent, with no workers yet."""

    node: NodeKey
    kind: Kind


@dataclass(frozen=True)
class StopAgent:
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


Action = (
    SubmitJob | StartWorkers | StartAgent | StopAgent | Drain | MarkIdle | Release | Expire | Stuck
)
