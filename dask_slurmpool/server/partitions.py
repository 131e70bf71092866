"""What the job manager has learnt of each partition."""

from dataclasses import dataclass, field

from ..model.jobs import Grant
from ..model.kinds import Kind
from ..model.ledger import Request
from ..model.sizes import Size
from .calls import Backoff


@dataclass
class Partition:
    """What is known of one partition's submissions."""

    backoff: Backoff = field(default_factory=Backoff)
    failed_at: dict[Kind, float] = field(default_factory=dict)  # so that kinds take turns
    granted: set[tuple[Size, bool, frozenset[str]]] = field(default_factory=set)
    failed_starts: int = 0  # in a row

    def record_grant(self, request: Request, grant: Grant) -> None:
        self.granted |= {(node.capacity, request.whole, request.exclude) for node in grant.nodes}
        self.failed_starts = 0

    def has_granted(self, request: Request) -> bool:
        """Whether one that asked for as much, and excluded as many nodes, has been granted."""
        needed = request.expected if request.is_large and not request.whole else request.kind.size
        return any(
            size.cores >= needed.cores
            and size.gpus >= needed.gpus
            and (request.memory == "unscheduled" or size.memory >= needed.memory)
            and whole >= request.whole
            and request.exclude <= excluded
            for size, whole, excluded in self.granted
        )
