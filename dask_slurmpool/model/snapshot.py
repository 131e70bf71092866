"""What the pool shows of itself: one frozen value, from which every display is drawn."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from ..errors import SlurmPoolError
from .ledger import LIVE, Held, Holdings, Node
from .parking import Parked
from .sizes import Size
from .usage import Usage


class Reason(NamedTuple):
    """Why a node is still held."""

    word: str  # one of a few, for metrics
    text: str


_OWN_JOB = Reason("own_job", "your own job")
_DRAINING = Reason("draining", "finishing tasks and saving results")
_LINGERING = Reason("idle_timeout", "idle_timeout")
_OTHER_NODES = Reason("other_nodes", "the other nodes of its job")


@dataclass(frozen=True)
class KindStatus:
    """How many workers one kind has and is to have, and why it cannot have more."""

    size: Size
    wanted: int
    queued: int  # wanted, and without room so far
    starting: int
    running: int
    leaving: int
    adaptive: bool
    minimum: int = 0  # these two only where it is adaptive
    maximum: float = 0
    failure: str | None = None
    # Why it cannot have more than `reachable` workers, besides those that it has.
    blocked_by: SlurmPoolError | None = None
    reachable: int = 0
    kept_for: Reason = _LINGERING  # why its workers stay
    base: str | None = None  # the kind that the pool made it from, for tasks of another size

    @property
    def counts(self) -> dict[str, int]:
        """Its workers by state, in the order in which a worker passes through them."""
        states = "queued", "starting", "running", "leaving"
        return {state: getattr(self, state) for state in states}


class Entry(NamedTuple):
    """Something that the pool has told the user."""

    time: float  # since the epoch
    level: int  # as in `logging`
    text: str


@dataclass(frozen=True)
class Snapshot(Holdings):
    """The pool after one round. Its times are on the server's monotonic clock, as is `now`."""

    now: float = 0
    kinds: Mapping[str, KindStatus] = field(default_factory=dict)
    node_seconds: float = 0
    booked_node_seconds: float = 0
    events: tuple[Entry, ...] = ()
    scheduler_workers: int = 0  # that take tasks, whoever started them
    parked: Parked = field(default_factory=Parked)
    usage: Usage = field(default_factory=Usage)

    def why_held(self, node: Node) -> list[Reason]:
        """What keeps the pool from releasing the node."""
        held = self._held[node.allocation]
        if held.request is None:
            return [_OWN_JOB]
        reasons = (
            self.kinds[k].kept_for if state in LIVE else _DRAINING for k, state in node.census
        )
        several = len(held.nodes) > 1 and held.idle_since is None
        return list(dict.fromkeys(reasons)) or [_OTHER_NODES if several else _LINGERING]

    @cached_property
    def _held(self) -> dict[int, Held]:
        return {held.id: held for held in self.held}
