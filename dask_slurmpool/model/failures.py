"""What has gone wrong: launches that failed, and workers that were lost."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from ..errors import SlurmPoolError
from .ledger import NodeKey, Worker


@dataclass(frozen=True)
class Fault:
    """Why workers did not start on a node."""

    error: SlurmPoolError
    of_kind: bool = False  # another node would most likely do no better
    retryable: bool = True  # the same node may do better next time
    outage: bool = False  # Slurm could not be reached, which says nothing of the node


@dataclass(frozen=True)
class FailureTracker:
    """One kind's failed launches, and what follows from them."""

    error: SlurmPoolError | None = None  # once it is set, the kind has failed
    last: SlurmPoolError | None = None
    has_run: bool = False  # whether a worker of the kind has ever joined
    failures: Mapping[str, int] = field(default_factory=dict)  # in a row, by node
    backoff_until: Mapping[str, float] = field(default_factory=dict)
    avoided_until: Mapping[str, float] = field(default_factory=dict)
    pauses: int = 0  # in a row; during one, the kind asks for no nodes
    paused_until: float = 0

    def avoided(self, now: float) -> frozenset[str]:
        return frozenset(node for node, end in self.avoided_until.items() if end > now)

    def in_backoff(self, now: float) -> frozenset[str]:
        return frozenset(node for node, end in self.backoff_until.items() if end > now)


@dataclass(eq=False)
class Loss:
    """Workers that went together, kept until it is known whether a task could be the cause."""

    node: NodeKey
    job_id: str | None
    workers: tuple[Worker, ...]
    cause: Literal["agent", "node", "job", "memory", "failure"]
    at: float
    cleaned: bool = False

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(worker.name for worker in self.workers)

    def __str__(self) -> str:
        return {
            "agent": f"The agent on {self.node.name} ended",
            "node": f"Node {self.node.name} was lost",
            "job": f"Job {self.job_id} ended",
            "failure": f"Job {self.job_id} failed",
            "memory": f"Job {self.job_id} ran out of memory",
        }[self.cause]

    def __repr__(self) -> str:
        return f"<{self}, with {len(self.workers)} workers>"
