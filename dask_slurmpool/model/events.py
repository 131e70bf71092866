"""What the backends tell the reconciler. An event changes nothing until it is applied."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

from ..errors import SlurmPoolError
from .failures import Fault
from .ledger import Node, NodeKey
from .offers import NodeClass, Vacancies


@dataclass(frozen=True)
class PreflightDone:
    """The kind's image is at hand and these are the nodes that it could get; or the error."""

    kind: str
    result: tuple[NodeClass, ...] | SlurmPoolError


@dataclass(frozen=True)
class VacanciesRead:
    """What is free of each node that the kind could get; nothing, where the site does not tell."""

    kind: str
    vacancies: Vacancies


@dataclass(frozen=True)
class JobQueued:
    """The job waits in Slurm's queue or, with no id, to be submitted again."""

    allocation: int
    job_id: str | None
    reason: str = ""
    expected_start: str = ""


@dataclass(frozen=True)
class JobRefused:
    """Slurm will not run the job, and it is not asked again."""

    allocation: int
    error: SlurmPoolError


@dataclass(frozen=True)
class JobGranted:
    """The job runs and has its lease."""

    allocation: int
    job_id: str
    nodes: tuple[Node, ...]
    walltime: float
    ends_at: float


@dataclass(frozen=True)
class NodesReady:
    """The nodes take logins already. They enter the ledger only once the job has its lease."""

    grant: JobGranted


@dataclass(frozen=True)
class JobRetimed:
    """The end of the job's walltime has moved."""

    allocation: int
    ends_at: float


@dataclass(frozen=True)
class JobGotNotice:
    """Slurm has begun to end the job. Its processes have `GraceTime` or `KillWait` left."""

    allocation: int


@dataclass(frozen=True)
class JobEnded:
    """The job ended unasked. With a fault, it failed before start, on these nodes."""

    allocation: int
    why: str
    fault: Fault | None = None
    nodes: tuple[str, ...] = ()


@dataclass(frozen=True)
class JobFailed:
    """A job that was lost earlier was ended from within: it ran out of memory, or was killed."""

    allocation: int
    out_of_memory: bool


@dataclass(frozen=True)
class NodeLost:
    """The node's lease has ended, or Slurm has taken the node out of its job."""

    node: NodeKey
    why: str
    with_job: bool = False  # whether it looks like the end of the whole job


@dataclass(frozen=True)
class NodeMeasured:
    """An agent has found that the job can use no more than this of its node. None is no limit.

    `memory` is before the pool's own needs.
    """

    node: NodeKey
    cores: int | None = None
    memory: int | None = None
    gpus: int | None = None


@dataclass(frozen=True)
class WorkerJoined:
    """The scheduler can give this worker tasks."""

    worker: str


@dataclass(frozen=True)
class WorkerDisconnected:
    """The scheduler has lost this worker. Its Nanny may bring it back."""

    worker: str


@dataclass(frozen=True)
class WorkerCrashed:
    """An agent's crash report: a worker's process has died."""

    address: str
    suspects: frozenset[str] | None  # keys; none means every task that it had been given
    out_of_memory: bool = False


@dataclass(frozen=True)
class LoanAsked:
    """A worker is past its memory, and is stopped until it hears how much it may borrow in all."""

    worker: str
    least: int
    most: int
    tasks: frozenset[str]  # that it runs; or if it is stuck, the last that it ran
    stuck: bool  # it is paused, and has nothing to spill


@dataclass(frozen=True)
class LoanRepaid:
    """The worker now needs only this much beyond its own memory."""

    worker: str
    loan: int


@dataclass(frozen=True)
class TasksRerun:
    """Tasks have run out of memory on a worker of the kind, and go to larger ones."""

    kind: str
    tasks: int


@dataclass(frozen=True)
class Used:
    """What some workers of a kind have used since their agent's last report."""

    kind: str
    cpu_seconds: float
    byte_seconds: float
    busy_seconds: float  # in which a task ran
    peak_memory: int  # these two are of one worker
    peak_cores: float


@dataclass(frozen=True)
class TasksRunning:
    """An agent's list of each worker's running tasks, just before the walltime ends."""

    keys: Mapping[str, Sequence[str]]


@dataclass(frozen=True)
class WorkerDrained:
    """The worker has left the scheduler, and its process can be stopped."""

    worker: str


@dataclass(frozen=True)
class WorkerKept:
    """The worker's results would not move, so its drain was undone."""

    worker: str


@dataclass(frozen=True)
class DrainFailed:
    """An unexpected error ended the worker's drain."""

    worker: str
    why: str


@dataclass(frozen=True)
class WorkerRemoved:
    """The worker's process has ended, and its agent will not start it again."""

    worker: str
    fault: Fault | None = None


@dataclass(frozen=True)
class AgentEnding:
    """The agent has lost its login or got SIGTERM. Its workers live on to save their data."""

    node: NodeKey
    workers: tuple[str, ...]


@dataclass(frozen=True)
class AgentEnded:
    """The agent has ended, and its workers with it. With a fault, it never became ready."""

    node: NodeKey
    workers: tuple[str, ...]
    fault: Fault | None = None


@dataclass(frozen=True)
class DataLost:
    """A warning that is given every time."""

    text: str


@dataclass(frozen=True)
class Notice:
    """A warning for the user. The same topic, or else text, is not repeated for ten minutes."""

    text: str
    topic: Hashable = None


Event = (
    PreflightDone
    | VacanciesRead
    | JobQueued
    | JobRefused
    | JobGranted
    | NodesReady
    | JobRetimed
    | JobGotNotice
    | JobEnded
    | JobFailed
    | NodeLost
    | NodeMeasured
    | WorkerJoined
    | WorkerDisconnected
    | WorkerCrashed
    | LoanAsked
    | LoanRepaid
    | TasksRerun
    | Used
    | TasksRunning
    | WorkerDrained
    | WorkerKept
    | DrainFailed
    | WorkerRemoved
    | AgentEnding
    | AgentEnded
    | DataLost
    | Notice
)
Post = Callable[[Event], None]
