"""The ledger: which allocations the pool has, and which part of each node is in use.

Its records are frozen, so a copy of its two tables is a snapshot.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from types import MappingProxyType
from typing import Literal, NamedTuple

from .devices import Devices, Shares
from .kinds import Kind
from .offers import MemoryPolicy
from .sizes import Size
from .tunables import OWN_MEMORY

State = Literal["starting", "running", "draining", "stopping"]
LIVE: tuple[State, ...] = ("starting", "running")


class Worker(NamedTuple):
    """What one worker has booked, and its state: from starting, in the order of `State`."""

    name: str
    kind: str
    size: Size
    core_shares: Shares
    gpu_shares: Shares
    state: State
    since: float
    loan: int = 0  # the part of its memory that it has borrowed

    @property
    def memory(self) -> int:
        return self.size.memory

    @property
    def cores(self) -> tuple[int, ...]:
        """Positions among the node's, not CPU numbers."""
        return tuple(position for position, _ in self.core_shares)

    @property
    def gpus(self) -> tuple[int, ...]:
        return tuple(position for position, _ in self.gpu_shares)


class NodeKey(NamedTuple):
    """Two allocations can have parts of one node, so its name is not enough."""

    allocation: int
    name: str


@dataclass(frozen=True)
class Node:
    """What one allocation has of a node, and the workers that are booked in it."""

    name: str
    capacity: Size
    addresses: tuple[str, ...] = ()  # to try, in order, where `name` does not resolve
    gpu_types: tuple[str | None, ...] = ()  # of each device, in the order of `gpu_ids`
    gpu_ids: tuple[int, ...] = ()
    portion: float = 1  # of the node's cores, that the allocation has
    memory_known: bool = True  # if not, one worker starts, and its agent measures the node
    allocation: int = 0
    workers: Mapping[str, Worker] = field(default_factory=dict)
    agents: tuple[Kind, ...] = field(default=(), repr=False)  # kinds that one was launched for
    granted: Size = field(default=Size(), repr=False)  # what Slurm bills for

    @property
    def whole(self) -> bool:
        return self.portion == 1

    @cached_property
    def key(self) -> NodeKey:
        return NodeKey(self.allocation, self.name)

    @cached_property
    def census(self) -> Counter[tuple[str, State]]:
        """Workers by kind and state."""
        return Counter((worker.kind, worker.state) for worker in self.workers.values())

    @cached_property
    def booked(self) -> Size:
        return _total(self.workers.values())

    @cached_property
    def booked_by_kind(self) -> dict[str, Size]:
        kinds = {kind for kind, _ in self.census}
        return {kind: _total(w for w in self.workers.values() if w.kind == kind) for kind in kinds}

    @cached_property
    def free(self) -> Size:
        return self.capacity.minus(self.booked)

    @cached_property
    def changed_at(self) -> dict[tuple[str, State], float]:
        """For each kind and state, when the first of its workers got there."""
        latest_first = sorted(self.workers.values(), key=lambda worker: -worker.since)
        return {(worker.kind, worker.state): worker.since for worker in latest_first}

    @cached_property
    def idle_agents(self) -> tuple[Kind, ...]:
        """Kinds whose agent has no worker, of that kind or of another."""
        present = {name for name, _ in self.census}
        busy = [kind.software for kind in self.agents if kind.name in present]
        return tuple(kind for kind in self.agents if kind.software not in busy)

    @cached_property
    def share_booked(self) -> float:
        return self.booked.share_of(self.capacity)

    def free_gpus(self) -> Devices:
        booked = (worker.gpu_shares for worker in self.workers.values())
        return Devices(self.capacity.gpus, self.gpu_types, booked)

    def precompute(self) -> None:
        """Work out now what is otherwise worked out on first use."""
        _ = self.census, self.free, self.changed_at, self.idle_agents, self.share_booked
        _ = self.booked_by_kind

    def booked_by(self, *states: State) -> Size:
        if not any(state in states for _, state in self.census):
            return Size()
        return _total(worker for worker in self.workers.values() if worker.state in states)


@dataclass(frozen=True)
class Request:
    """What to ask Slurm for: nodes that each hold at least one worker of `kind`."""

    kind: Kind
    nodes: int
    expected: Size  # of each node; what is granted may differ
    exclude: frozenset[str] = frozenset()
    whole: bool = True  # or else exactly `expected`
    memory: MemoryPolicy = "scheduled"
    portion: float = 1  # of a node, as `max_nodes` counts each
    own_memory: int = OWN_MEMORY  # asked for beside `expected`, for the pool's own processes
    flexible: bool = False  # the pool chose its size, and may choose again

    @property
    def workers(self) -> int:
        """Of its kind, that one node is for."""
        return self.expected.holds(self.kind.size)

    @property
    def is_large(self) -> bool:
        """Whether the pool made it larger than the job that dask-jobqueue would ask for."""
        group = self.kind.size.times(self.kind.group).rounded_up()
        return self.flexible and (self.whole or not group.holds(self.expected))


@dataclass(frozen=True)
class Pending:
    """An allocation that is about to be submitted, or waits in Slurm's queue."""

    id: int
    request: Request | None  # none for the user's existing job, which is never released
    asked_at: float
    job_id: str | None = None
    reason: str = ""
    expected_start: str = ""
    idle_since: float | None = None


class Stage(IntEnum):
    """How near an allocation is to its walltime. It goes back only if that is moved."""

    OPEN = 0
    ENDING = 1  # a successor is wanted
    FULL = 2  # it has no time for the tasks that wait, so no more workers start in it
    CLOSING = 3  # all its workers drain


@dataclass(frozen=True)
class Held:
    """An allocation that is running, and whose nodes are in the ledger."""

    id: int
    request: Request | None
    job_id: str
    nodes: tuple[str, ...]
    walltime: float = math.inf
    ends_at: float = math.inf
    idle_since: float | None = None
    since: float = 0
    oversized_since: float | None = None  # since when a smaller allocation would have done
    stage: Stage = Stage.OPEN
    has_notice: bool = False  # that Slurm is ending it before its walltime
    first_worker_at: float = math.inf
    refuses: frozenset[str] = frozenset()  # functions whose tasks it has no time left for


Allocation = Pending | Held


@dataclass(frozen=True)
class Holdings:
    """The ledger at one moment."""

    pending: tuple[Pending, ...] = ()
    held: tuple[Held, ...] = ()
    nodes: tuple[Node, ...] = ()

    @property
    def allocations(self) -> tuple[Allocation, ...]:
        return (*self.pending, *self.held)

    @property
    def workers(self) -> tuple[Worker, ...]:
        return tuple(worker for node in self.nodes for worker in node.workers.values())

    @cached_property
    def census(self) -> Counter[tuple[str, State]]:
        total: Counter[tuple[str, State]] = Counter()
        for node in self.nodes:
            for key, number in node.census.items():
                total[key] += number
        return total

    def live(self, kind: str) -> int:
        return sum(self.census[kind, state] for state in LIVE)


class Ledger:
    """The pool's allocations and nodes. It refuses to overbook a node."""

    def __init__(self) -> None:
        self.allocations: dict[int, Allocation] = {}
        self.nodes: dict[NodeKey, Node] = {}
        self._node_of: dict[str, NodeKey] = {}
        self._allocations_made = self._workers_made = 0

    def holdings(self) -> Holdings:
        allocations = self.allocations.values()
        return Holdings(
            tuple(a for a in allocations if isinstance(a, Pending)),
            tuple(a for a in allocations if isinstance(a, Held)),
            tuple(self.nodes.values()),
        )

    def add_pending(self, request: Request | None, now: float) -> Pending:
        self._allocations_made += 1
        pending = Pending(self._allocations_made, request, now)
        self.allocations[pending.id] = pending
        return pending

    def amend(self, allocation: int, **changes: object) -> None:
        self.allocations[allocation] = replace(self.allocations[allocation], **changes)  # type: ignore[arg-type]

    def add_held(self, held: Held, nodes: Iterable[Node]) -> None:
        self.allocations[held.id] = held
        self.nodes |= {node.key: node for node in nodes}

    def held(self, allocation: int) -> Held:
        held = self.allocations[allocation]
        assert isinstance(held, Held)
        return held

    def remove_node(self, key: NodeKey) -> Node:
        node, held = self.nodes.pop(key), self.held(key.allocation)
        self.amend(held.id, nodes=tuple(name for name in held.nodes if name != key.name))
        for name in node.workers:
            del self._node_of[name]
        return node

    def nodes_of(self, allocation: int) -> list[Node]:
        held = self.allocations.get(allocation)
        names = held.nodes if isinstance(held, Held) else ()
        return [self.nodes[NodeKey(allocation, name)] for name in names]

    def book(self, key: NodeKey, kind: Kind, number: int, now: float) -> list[Worker]:
        node = self.nodes[key]
        size, gpus = kind.size, node.free_gpus()
        typed = gpus.holds(size.gpus, kind.gpu_type) if size.gpus else number
        if min(node.free.holds(size), typed) < number:
            raise ValueError(f"{number} workers of {kind.size} would overbook {node.name}")
        cores = Devices(node.capacity.cores, (), (w.core_shares for w in node.workers.values()))
        workers = []
        for _ in range(number):
            self._workers_made += 1  # names are never reused
            name = kind.worker_name(self._workers_made)
            places = cores.take(size.cores), gpus.take(size.gpus, kind.gpu_type)
            workers.append(Worker(name, kind.name, size, *places, "starting", now))
            self._node_of[name] = key
        self._rewrite(node, {**node.workers, **{worker.name: worker for worker in workers}})
        self.note_agent(key, kind)
        return workers

    def lend(self, name: str, loan: int) -> None:
        """Set how much memory the worker has beyond its own."""
        node = self.nodes[self._node_of[name]]
        worker = node.workers[name]
        if (more := loan - worker.loan) > max(0, node.free.memory):
            raise ValueError(f"A loan of {loan} bytes would overbook {node.name}")
        lent = worker._replace(size=worker.size.plus(Size(memory=more)), loan=loan)
        self._rewrite(node, {**node.workers, name: lent})

    def resize(self, key: NodeKey, capacity: Size) -> list[str]:
        """Correct a node's capacity, and return the workers that no longer fit."""
        node = self.nodes[key] = replace(self.nodes[key], capacity=capacity, memory_known=True)
        left, excess = capacity, []
        for worker in node.workers.values():
            there = all(core < capacity.cores for core in worker.cores)
            if (
                there
                and all(gpu < capacity.gpus for gpu in worker.gpus)
                and left.holds(worker.size)
            ):
                left = left.minus(worker.size)
            else:
                excess.append(worker.name)
        return excess

    def note_agent(self, key: NodeKey, kind: Kind, there: bool = True) -> None:
        others = tuple(other for other in self.nodes[key].agents if other is not kind)
        self.nodes[key] = replace(self.nodes[key], agents=(*others, kind) if there else others)

    def find(self, name: str) -> tuple[Node, Worker] | None:
        key = self._node_of.get(name)
        return None if key is None else (self.nodes[key], self.nodes[key].workers[name])

    def move(self, names: Iterable[str], state: State, now: float) -> None:
        for node, here in self._by_node(names):
            moved = {name: node.workers[name]._replace(state=state, since=now) for name in here}
            self._rewrite(node, {**node.workers, **moved})

    def unbook(self, names: Iterable[str]) -> None:
        for node, here in self._by_node(names):
            workers = dict(node.workers.items())
            for name in here:
                del workers[name], self._node_of[name]
            self._rewrite(node, workers)

    def _by_node(self, names: Iterable[str]) -> Iterator[tuple[Node, list[str]]]:
        grouped: dict[NodeKey, list[str]] = {}
        for name in names:
            if name in self._node_of:
                grouped.setdefault(self._node_of[name], []).append(name)
        return ((self.nodes[key], here) for key, here in grouped.items())

    def _rewrite(self, node: Node, workers: dict[str, Worker]) -> None:
        self.nodes[node.key] = replace(node, workers=MappingProxyType(workers))


def _total(workers: Iterable[Worker]) -> Size:
    total = Size()
    for size, number in Counter(worker.size for worker in workers).items():
        total = total.plus(size, number)
    return total
