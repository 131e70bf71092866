"""All that the reconciler remembers between rounds. The planner reads it."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from .events import NodeMeasured
from .failures import FailureTracker, Loss
from .kinds import Kind
from .ledger import Held, Ledger, Node, NodeKey
from .offers import Offer, Vacancies
from .targets import Peaks, Targets


@dataclass(frozen=True)
class PoolConfig:
    """The settings that decisions depend on."""

    max_nodes: int | None
    nodes_per_allocation: int
    exclusive: bool | None  # none is "auto"
    idle_timeout: float | None
    renew: bool
    renew_margin: float | None
    drain_margin: float | None
    start_timeout: float
    lease_timeout: float
    job_id: int | None
    shares_nodes: bool  # whether a launcher can tell two of the pool's jobs on one node apart
    local: bool  # this machine is the only node
    # A prologue or a command can give workers resources that show only once one has joined.
    hidden_resources: bool


@dataclass(frozen=True)
class KindState:
    """What has been learnt about one kind."""

    kind: Kind
    needs_preflight: bool = True
    offer: Offer | None = None
    failures: FailureTracker = field(default_factory=FailureTracker)
    vacancies: Vacancies = field(default_factory=Vacancies)
    vacancies_asked_at: float = -math.inf
    split_until: float = 0  # a request has been split, so new ones are fitted to the vacancies
    small_until: float = 0  # a large request has been refused, so new ones are for one group
    whole_refused: bool = False
    peaks: Peaks = ()
    expected: int = 0  # workers that are wanted now, or for tasks that wait for others
    used_at: float = 0  # when it last had a task, or began to hold data
    parked: bool = False  # its data has been parked since then, for want of use
    holds_data: bool = False
    lapsed: bool = False  # its nodes are running out, and are not to be renewed


@dataclass(frozen=True)
class Connectivity:
    """What the leases and Slurm tell of the network."""

    silent_for: Mapping[NodeKey, float] = field(default_factory=dict)  # every node with a lease
    slurm_heard_at: float = -math.inf  # when the last query that Slurm answered was sent
    cut_off: bool = False  # whether it is the server's own host that has lost the network
    cut_off_at: float = -math.inf  # when that was last so


@dataclass
class PoolState:
    """The ledger, and what is known besides. Only the reconciler changes it."""

    config: PoolConfig
    targets: Targets = field(default_factory=Targets)
    ledger: Ledger = field(default_factory=Ledger)
    kinds: dict[str, KindState] = field(default_factory=dict)
    connectivity: Connectivity = field(default_factory=Connectivity)
    queue_wait: float = 0  # of the last job granted
    crowded: bool = False  # whether `max_nodes` left some kind no room in the last round
    target_at: float = -math.inf  # when a target was last set
    used_at: float = 0  # when a task last ran, or a target was set
    # Pending allocations whose nodes take logins, and those of them that have agents.
    ready: dict[int, tuple[Held, list[Node]]] = field(default_factory=dict)
    early_agents: set[int] = field(default_factory=set)
    retimed: set[int] = field(default_factory=set)  # whose agents have not been told
    measured: dict[NodeKey, NodeMeasured] = field(default_factory=dict)  # by those early agents
    ending: set[str] = field(default_factory=set)  # workers whose agent is, and not yet draining
    drained: set[str] = field(default_factory=set)  # and not yet told to stop
    drain_failures: Counter[str] = field(default_factory=Counter)
    losses: list[Loss] = field(default_factory=list)

    def amend_kind(self, name: str, **changes: Any) -> None:
        self.kinds[name] = replace(self.kinds[name], **changes)
