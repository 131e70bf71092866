"""What Slurm says of a job."""

import re
from dataclasses import dataclass
from typing import Literal

from .ledger import Node

Phase = Literal["pending", "running", "halted", "ended", "unknown"]


_STATES: dict[Phase, str] = {
    "pending": "PENDING CONFIGURING REQUEUED REQUEUE_FED REQUEUE_HOLD RESV_DEL_HOLD EXPEDITING",
    "running": "RUNNING RESIZING SIGNALING",
    "halted": "SUSPENDED STOPPED SPECIAL_EXIT",  # it exists still, and no worker can run in it
    "ended": "COMPLETED COMPLETING CANCELLED FAILED TIMEOUT NODE_FAIL PREEMPTED BOOT_FAIL "
    "DEADLINE OUT_OF_MEMORY REVOKED STAGE_OUT",
}


_PHASES = {state: phase for phase, states in _STATES.items() for state in states.split()}


# Reasons for which a job waits until someone changes the job or the limits.
_NEVER = re.compile(
    r"Partition(TimeLimit|NodeLimit|Config)|BadConstraints|Invalid(Account|QOS)"
    r"|(Account|QOS)NotAllowed|DependencyNeverSatisfied|MaxMemPerLimit"
    r"|(QOS|Assoc)Max\w+Per(Job|Node)\w*|QOSMin\w+"
    r"|Job's (account|QOS) not permitted.*"
)


def phase_of(state: str) -> Phase:
    return _PHASES.get(state, "unknown")


def never_starts(reason: str) -> bool:
    return _NEVER.fullmatch(reason) is not None


# How far a job is known to have come: it has nodes; their prologs have run.
Progress = Literal["unknown", "granted", "ready"]


@dataclass(frozen=True)
class JobStatus:
    state: str  # Slurm's word
    time_left: float | None = None  # none where Slurm does not say
    nodes: frozenset[str] = frozenset()
    reason: str = ""
    expected_start: str = ""


@dataclass(frozen=True)
class Grant:
    """A running job. Each node's capacity is what Slurm granted, before our own needs."""

    nodes: tuple[Node, ...]
    walltime: float
    time_left: float
