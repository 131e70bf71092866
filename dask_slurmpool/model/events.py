"""What the edges tell the loop. An event changes nothing until the loop enters it."""

from collections.abc import Callable
from dataclasses import dataclass

from ..errors import SlurmPoolError
from .failures import Fault
from .kinds import Kind
from .ledger import Node, NodeKey
from .offers import NodeClass
from .targets import Adapt


@dataclass(frozen=True)
class KindAdded:
    kind: Kind


@dataclass(frozen=True)
class TargetSet:
    """`scale` or `adapt` was called. None stops adapting, and keeps the workers that there are."""

    kinds: tuple[str, ...]
    wish: int | Adapt | None


@dataclass(frozen=True)
class PreflightDone:
    """The kind's image is at hand and these are the nodes it could get, or that failed."""

    kind: str
    result: tuple[NodeClass, ...] | SlurmPoolError


@dataclass(frozen=True)
class Queued:
    allocation: int
    job_id: str | None
    reason: str = ""
    expected_start: str = ""


@dataclass(frozen=True)
class Refused:
    allocation: int
    error: SlurmPoolError


@dataclass(frozen=True)
class Granted:
    allocation: int
    job_id: str
    nodes: tuple[Node, ...]
    walltime: float
    ends_at: float


@dataclass(frozen=True)
class NodesReady:
    """The nodes take logins already. They enter the ledger only once the job has its lease."""

    grant: Granted


@dataclass(frozen=True)
class Retimed:
    allocation: int
    ends_at: float


@dataclass(frozen=True)
class Ended:
    """With a fault, the job ended on these nodes before its lease had reached the driver."""

    allocation: int
    why: str
    fault: Fault | None = None
    nodes: tuple[str, ...] = ()


@dataclass(frozen=True)
class NodeLost:
    node: NodeKey
    why: str


@dataclass(frozen=True)
class WorkerJoined:
    worker: str


@dataclass(frozen=True)
class WorkerDisconnected:
    """The scheduler has lost this worker. Its Nanny may bring it back."""

    worker: str


@dataclass(frozen=True)
class WorkerCrashed:
    """A worker's process died under a living agent."""

    address: str
    suspects: frozenset[str] | None  # keys; none means every task that it had been given


@dataclass(frozen=True)
class WorkerDrained:
    worker: str


@dataclass(frozen=True)
class WorkerRemoved:
    """These workers of one agent will not come back."""

    workers: tuple[str, ...]
    fault: Fault | None = None
    with_agent: bool = False


@dataclass(frozen=True)
class Notice:
    text: str


Event = (
    KindAdded
    | TargetSet
    | PreflightDone
    | Queued
    | Refused
    | Granted
    | NodesReady
    | Retimed
    | Ended
    | NodeLost
    | WorkerJoined
    | WorkerDisconnected
    | WorkerCrashed
    | WorkerDrained
    | WorkerRemoved
    | Notice
)
Post = Callable[[Event], None]
