"""What the planner decides. The reconciler carries each one out."""

from collections.abc import Hashable
from dataclasses import dataclass

from ..errors import SlurmPoolError
from .events import Event
from .failures import Fault, Loss
from .kinds import Kind
from .ledger import NodeKey, Request, Stage
from .sizes import Size


@dataclass(frozen=True)
class RunPreflight:
    """Fetch the kind's image, and find out which nodes it could get."""

    kind: Kind


@dataclass(frozen=True)
class SubmitJob:
    """Ask Slurm for an allocation."""

    request: Request
    booked: float  # the share of the nodes that the wanted workers would take
    vacancy: Size | None = None  # that it was fitted to


@dataclass(frozen=True)
class ReadVacancies:
    """Find out what is free of the nodes that the kind could get."""

    kind: Kind


@dataclass(frozen=True)
class Split:
    """Withdraw a queued request, so that its workers are asked for in smaller ones."""

    allocation: int
    fit: bool  # to the vacancies; or else they are no help, and each is for a group


@dataclass(frozen=True)
class MarkOversized:
    """Record since when a smaller allocation would have done, or that it no longer would."""

    allocation: int
    since: float | None


@dataclass(frozen=True)
class MarkStage:
    """Record that the allocation has come this near to its walltime."""

    allocation: int
    stage: Stage


@dataclass(frozen=True)
class Refuse:
    """From now on the allocation's workers start no task of these functions."""

    allocation: int
    functions: frozenset[str]


@dataclass(frozen=True)
class QuerySlurm:
    """A decision waits for Slurm's view of the pool's jobs."""


@dataclass(frozen=True)
class StartEarlyAgents:
    """Let agents import while the job's lease is on its way."""

    allocation: int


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
class AbortAgent:
    """End the kind's agent and these workers of it, none of which runs."""

    node: NodeKey
    kind: Kind
    workers: tuple[str, ...]
    fault: Fault | None


@dataclass(frozen=True)
class RetimeAgents:
    """Tell the allocation's agents when its walltime now ends."""

    allocation: int


@dataclass(frozen=True)
class StartWorkers:
    """Book room on the node for these workers, and start them."""

    node: NodeKey
    kind: Kind
    number: int


@dataclass(frozen=True)
class Drain:
    """Have the workers finish their tasks, unless `at_once`, and hand over their data."""

    workers: tuple[str, ...]
    at_once: bool = False


@dataclass(frozen=True)
class StopWorker:
    """End the worker's process. With a fault, it failed to start."""

    worker: str
    fault: Fault | None = None


@dataclass(frozen=True)
class RemoveWorkers:
    """Take workers whose processes are gone, or are to go, out of the scheduler."""

    workers: tuple[str, ...]
    cause: str


@dataclass(frozen=True)
class MarkIdle:
    """Record since when the allocation has been unused, or that it is used again."""

    allocation: int
    since: float | None


@dataclass(frozen=True)
class Release:
    """Give the allocation back, and end whatever still runs in it."""

    allocation: int
    at_walltime: bool = False


@dataclass(frozen=True)
class CleanUp:
    """Remove what is left of lost workers, and of their node if that is lost too."""

    loss: Loss


@dataclass(frozen=True)
class CloseLoss:
    """The loss's cause is known. With `blame`, one of its workers' tasks may have caused it."""

    loss: Loss
    blame: bool


@dataclass(frozen=True)
class FailTasks:
    """Fail the waiting tasks of a kind; with None, those that no kind can run."""

    kind: str | None
    error: SlurmPoolError
    spare_general: bool = False  # leaves those that could run on any worker


@dataclass(frozen=True)
class FailTask:
    """Fail one waiting task."""

    key: Hashable
    error: SlurmPoolError


@dataclass(frozen=True)
class Stuck:
    """A finding, not an action: workers have no room, and no more nodes may be asked for."""

    kind: Kind
    missing: int
    max_nodes: float


# An event among them is one that was missed, or that a timeout stands in for.
Action = (
    RunPreflight
    | SubmitJob
    | ReadVacancies
    | Split
    | MarkOversized
    | MarkStage
    | Refuse
    | QuerySlurm
    | StartEarlyAgents
    | StartAgent
    | StopAgent
    | AbortAgent
    | RetimeAgents
    | StartWorkers
    | Drain
    | StopWorker
    | RemoveWorkers
    | MarkIdle
    | Release
    | CleanUp
    | CloseLoss
    | FailTasks
    | FailTask
    | Event
)
