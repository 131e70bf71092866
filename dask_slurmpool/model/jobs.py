"""The states of a Slurm job of the pool, and what Slurm says of one.

    State       Next                                              Timeout
    Unsent      Submitting, when its partition's queue allows     a first request is refused
    Submitting  Queued; Unsent if that fails; Unanswered          the call's own
    Unanswered  Queued, if a query finds it; else Unsent          UNANSWERED_TIMEOUT
    Queued      Starting, when it has nodes                       only if it can never start
    Starting    Running, once it has its lease and is described   start_timeout
    Running     Cancelling, when it is released or lost           its walltime
    Cancelling  Ending, if it was lost; else forgotten            CANCEL_TIMEOUT
    Ending      forgotten, once Slurm says how it ended           ENDING_TIMEOUT

A job with an id can go to Cancelling from any earlier state.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from .ledger import Node, Request

Phase = Literal["pending", "running", "halted", "ended", "unknown"]


_STATES: dict[Phase, str] = {
    "pending": "PENDING CONFIGURING REQUEUED REQUEUE_FED REQUEUE_HOLD RESV_DEL_HOLD EXPEDITING",
    "running": "RUNNING RESIZING SIGNALING",
    "halted": "SUSPENDED STOPPED SPECIAL_EXIT",  # it exists still, and no worker can run in it
    "ended": "COMPLETED COMPLETING CANCELLED FAILED TIMEOUT NODE_FAIL PREEMPTED BOOT_FAIL "
    "DEADLINE OUT_OF_MEMORY REVOKED STAGE_OUT",
}


_PHASES = {state: phase for phase, states in _STATES.items() for state in states.split()}


def phase_of(state: str) -> Phase:
    return _PHASES.get(state, "unknown")


# What a site has heard of a job that has no lease yet: it has nodes; their prologs have run; the
# process that was to start its lease has exited.
Progress = Literal["unknown", "granted", "ready", "abandoned"]
# What a failed submission means: it is known to pass; a site's filter says to try again; nobody
# knows; Slurm says what is known not to pass; the pool can see for itself that it will not.
Prognosis = Literal["transient", "try again", "unknown", "terminal", "certain"]


@dataclass(frozen=True)
class JobStatus:
    """A job as a query shows it."""

    state: str  # Slurm's word
    time_left: float | None = None  # none where Slurm does not say
    nodes: frozenset[str] = frozenset()
    reason: str = ""
    expected_start: str = ""

    @property
    def phase(self) -> Phase:
        return phase_of(self.state)


@dataclass(frozen=True)
class Grant:
    """A running job. Each node's capacity is what Slurm granted, before our own needs."""

    nodes: tuple[Node, ...]
    walltime: float
    time_left: float


@dataclass(frozen=True)
class TimeLimits:
    """A queued job's shortest walltime, and the limit of each partition that it may run in."""

    walltime: float = 0
    partitions: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Unsent:
    """It waits for its turn to be submitted."""

    failures: int = 0  # submissions in a row that failed for a reason not known to pass
    refused_since: float | None = None  # since when the reason has been a terminal one


@dataclass(frozen=True)
class Submitting:
    """The site has been given it, and has not answered yet."""

    since: float
    before: Unsent


@dataclass(frozen=True)
class Unanswered:
    """Its submission timed out, so it may exist."""

    since: float


@dataclass(frozen=True)
class Queued:
    """It is pending in Slurm's queue."""

    id: str
    status: JobStatus | None = None
    blocked_since: float | None = None  # since when its reason has been one that may never lift
    limits: TimeLimits | None = None  # read only then


@dataclass(frozen=True)
class Starting:
    """It has nodes, which the pool cannot use yet."""

    id: str
    since: float | None  # none while its nodes boot, which Slurm times itself
    status: JobStatus | None = None
    progress: Progress = "unknown"
    leased: bool = False
    grant: Grant | None = None
    ends_at: float = math.inf
    announced: bool = False  # whether agents may have been started on its nodes
    describe_at: float = 0
    failures: int = 0  # to describe it
    trouble: str = ""


@dataclass(frozen=True)
class Running:
    """Its nodes are in the ledger."""

    id: str
    nodes: frozenset[str]
    ends_at: float
    lost: bool = False  # whether it, or a node's lease, has ended unasked


@dataclass(frozen=True)
class Cancelling:
    """It is released, and Slurm has yet to hear that."""

    id: str
    since: float
    lost: bool = False


@dataclass(frozen=True)
class Ending:
    """It was lost, and its final state will tell whether a task may have ended it."""

    id: str
    since: float


JobState = Unsent | Submitting | Unanswered | Queued | Starting | Running | Cancelling | Ending


@dataclass(frozen=True)
class Job:
    """The Slurm job behind one allocation."""

    allocation: int
    request: Request | None  # none for the user's existing job, and for an orphan
    state: JobState

    @property
    def id(self) -> str | None:
        return getattr(self.state, "id", None)
