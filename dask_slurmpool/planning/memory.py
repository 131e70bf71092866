"""What a worker that is past its memory may borrow, and where its tasks go if that is nothing."""

import math
import statistics
from collections.abc import Collection

from dask.utils import format_bytes

from ..model.events import LoanAsked, Notice
from ..model.kinds import Kind
from ..model.ledger import Node, Worker
from ..model.routes import Rerun
from ..model.state import PoolState
from ..model.tunables import LARGER_STARTS_PER_FIT, LEAST_RERUNS


def loan_for(asked: LoanAsked, node: Node, worker: Worker, state: PoolState) -> int | None:
    """All that the worker is to have of the node's unbooked memory; None if that is too little."""
    kind = state.targets.kinds[worker.kind]
    most = (kind.max_memory or math.inf) - kind.memory_allowed
    loan = int(min(asked.most, most, worker.loan + max(0, node.free.memory)))
    return loan if loan >= asked.least else None


def rerun_after(kind: Kind, loan: int, state: PoolState) -> Rerun:
    """A worker of the kind has run out of memory, with this much borrowed."""
    return Rerun(kind, kind.memory_allowed + loan, *_limit(kind, state))


def starting_size(sizes: Collection[int], fitted: int, started_larger: int) -> int | None:
    """The memory that a function's next calls start with, if most have needed more.

    `sizes` are what each call that ran out of memory got in the end. `fitted` are the calls that
    finished without, or still may.
    """
    most = len(sizes) > fitted + started_larger / LARGER_STARTS_PER_FIT
    return statistics.median_high(sizes) if most and len(sizes) >= LEAST_RERUNS else None


def outgrown(kind: Kind) -> Notice:
    return Notice(
        f"A task needs more than the {format_bytes(kind.memory_allowed)} of a worker of kind "
        f"{kind.name!r}. Such tasks borrow their node's spare memory, or else run again on a "
        "larger worker, up to `max_memory`. cluster.report() tells what `memory` would have done.",
        ("outgrown", kind.base or kind.name),
    )


def _limit(kind: Kind, state: PoolState) -> tuple[float, str]:
    """The most memory that one worker can have, and what sets that."""
    limits = [(math.inf, "")]
    if kind.max_memory:
        limits.append((kind.max_memory, f"max_memory is {format_bytes(kind.max_memory)}"))
    if (bounds := state.targets.adapt(kind.base or kind.name)) and bounds.maximum.memory < math.inf:
        most = int(bounds.maximum.memory)
        limits.append((most, f"The maximum_memory of adapt() is {format_bytes(most)}"))
    offer = state.kinds[kind.name].offer
    if offer and offer.sizes:
        most = max(size.memory for size in offer.sizes)
        words = f"max_memory cannot exceed the {format_bytes(most)} of the largest node in `queue`"
        limits.append((most, words))
    return min(limits, key=lambda limit: limit[0])
