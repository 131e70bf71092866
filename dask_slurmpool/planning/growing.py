"""Find room for missing workers: on held nodes, then on queued ones, then on new ones."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from ..model.actions import Action, Drain, StartWorkers, Stuck, SubmitJob
from ..model.devices import Devices
from ..model.ledger import LIVE, Holdings, Node, Request
from ..model.offers import Offer
from ..model.sizes import Size
from ..model.targets import Load, WorkerTargets
from ..model.tunables import QUICK_DRAIN
from .offers import group_size, suits
from .packing import fill
from .shapes import fills_node, own_memory, room_for_request, size_of_part


@dataclass
class Room:
    """What is left of a node, held or queued, as this round's plan takes shape."""

    free: Size
    request: Request | None
    node: Node | None = None
    gpus: Devices | None = None  # only where they are of several types

    @classmethod
    def of(cls, node: Node, request: Request | None) -> "Room":
        return cls(
            node.free, request, node, node.free_gpus() if len(set(node.gpu_types)) > 1 else None
        )

    def admits(self, want: WorkerTargets) -> bool:
        kind, request = want.kind, self.request
        if request and request.kind.source != kind.source:
            return False
        if self.node:
            usable = suits(kind, self.node.capacity, self.node.gpu_types)
            return usable and self.node.name not in want.avoid
        assert request
        return suits(
            kind, request.expected, [request.kind.gpu_type] * math.ceil(request.kind.size.gpus)
        )

    def take(
        self, wants: Sequence[WorkerTargets], missing: Counter[str]
    ) -> list[tuple[WorkerTargets, int]]:
        """Take room for as many as fit, and count them off `missing`."""
        if self.free.cores <= 0:
            return []
        wants = [w for w in wants if missing[w.kind.name] > 0 and self.admits(w)]
        sizes, numbers = [w.kind.size for w in wants], [missing[w.kind.name] for w in wants]
        taken = []
        for want, number in zip(wants, fill(self.free, sizes, numbers), strict=True):
            kind = want.kind
            if self.gpus and kind.size.gpus:  # as the ledger will hand them out
                number = min(number, self.gpus.holds(kind.size.gpus, kind.gpu_type))
                for _ in range(number):
                    self.gpus.take(kind.size.gpus, kind.gpu_type)
            self.free = self.free.minus(kind.size, number)
            missing[kind.name] -= number
            taken += [(want, number)] * bool(number)
        return taken


class Growth:
    """One round's growth. After `actions` has run, `needed` and `stuck` say how it went."""

    def __init__(
        self,
        holdings: Holdings,
        wanted: Sequence[WorkerTargets],
        ending: set[int],
        closing: set[int],
        nodes_per_allocation: int,
        load: Callable[[str], Load],
    ) -> None:
        self.needed: set[int] = set()
        self.stuck = False
        self._wanted = sorted(wanted, key=lambda want: want.kind.bulk, reverse=True)
        self._per_allocation, self._load = nodes_per_allocation, load
        requests = {held.id: held.request for held in holdings.held}
        # The user's existing job is paid for already; after it, the fullest node is first.
        rooms = sorted(
            (Room.of(node, requests[node.allocation]) for node in holdings.nodes),
            key=lambda room: (room.request is not None, room.free.gpus, room.free),
        )
        self._current = [r for r in rooms if r.node and r.node.allocation not in ending]
        self._ending = [r for r in rooms if r.node and r.node.allocation in ending - closing]
        self._queued = [
            (pending.id, Room(pending.request.expected, pending.request))
            for pending in holdings.pending
            if pending.request
            for _ in range(pending.request.nodes)
        ]
        self._awaits_existing_job = any(pending.request is None for pending in holdings.pending)
        rooms = [*self._current, *(room for _, room in self._queued)]
        self._nodes = sum(room.request.portion if room.request else 1 for room in rooms)
        self._node_names = frozenset(node.name for node in holdings.nodes)
        self._have = _live(self._current)
        # Workers on ending nodes do not count: that is what brings their successors.
        self._to_provision = Counter(
            {w.kind.name: w.provision_up_to - self._have[w.kind.name] for w in wanted}
        )
        self._to_fill = Counter(
            {
                w.kind.name: w.fill_up_to - max(w.provision_up_to, self._have[w.kind.name])
                for w in wanted
            }
        )

    def is_crowded(self) -> bool:
        """Whether some kind could use room that others' workers take up."""
        for want in self._wanted:
            if (missing := want.fill_up_to - self._have[want.kind.name]) > 0:
                rooms = [room.free for room in self._current if room.admits(want)]
                fit = sum(free.holds(want.kind.size) for free in rooms)
                if fit < missing and (rooms or self._capped(want)):
                    return True
        return False

    def actions(self, now: float) -> Iterator[Action | Stuck]:
        if self._awaits_existing_job or not (+self._to_provision or +self._to_fill):
            return
        yield from self._make_room()
        yield from self._start(self._current, self._to_provision)
        unstarted = +self._to_provision
        self._await_room(now)
        yield from self._ask()
        yield from self._start(self._current, self._to_fill)
        # Until a successor comes, an ending node is better than none.
        yield from self._start(self._ending, unstarted + self._to_fill - _live(self._ending))
        for want in self._wanted:
            if (missing := self._to_provision[want.kind.name]) > 0 and self._capped(want):
                self.stuck = True
                yield Stuck(want.kind, missing, want.max_nodes)

    def _capped(self, want: WorkerTargets) -> bool:
        auto = want.shape.mode == "auto" and want.offer and want.offer.names
        least = (
            want.kind.size.rounded_up().share_of(want.offer.expected) if auto and want.offer else 1
        )
        return self._nodes + least > want.max_nodes + 1e-9

    def _start(self, rooms: Sequence[Room], missing: Counter[str]) -> Iterator[Action]:
        for room in rooms:
            assert room.node
            for want, number in room.take(self._wanted, missing):
                self.needed.add(room.node.allocation)
                if room.node.name in want.in_backoff:
                    continue
                if room.node.memory_known:
                    yield StartWorkers(room.node.key, want.kind, number)
                elif not room.node.workers:
                    yield StartWorkers(room.node.key, want.kind, 1)
                    break

    def _await_room(self, now: float) -> None:
        """Count on room that is a moment away, and on nodes that are in the queue."""
        for room in self._current:
            assert room.node
            # An idle worker drains in a moment; one that has not is busy, perhaps for hours.
            began = [at for (_, state), at in room.node.changed_at.items() if state == "draining"]
            leaving = room.node.booked_by("stopping")
            if began and now - min(began) < QUICK_DRAIN:
                leaving = leaving.plus(room.node.booked_by("draining"))
            if leaving.cores:
                soon = Room(room.free.plus(leaving), room.request, room.node)
                if soon.take(self._wanted, self._to_provision):
                    room.free = soon.free.minus(leaving)
        for allocation, room in self._queued:
            if room.take(self._wanted, self._to_provision):
                self.needed.add(allocation)

    def _ask(self) -> Iterator[Action]:
        to_fill = self._to_fill.copy()
        for index, want in enumerate(self._wanted):
            if (offer := want.offer) is None or want.paused:
                continue
            shape, wants = want.shape, self._wanted[index:]
            vacancies = None if shape.vacancies is None else list(shape.vacancies)
            missing = self._to_provision[want.kind.name]
            # One shows what nodes are like. Parts that must not share a node go one by one too.
            one_by_one = shape.mode != "groups" and offer.guessed
            queued = [
                room.request for _, room in self._queued if room.request and room.admits(want)
            ]
            if one_by_one and queued:
                continue
            no_part = shape.parts_wait or not (shape.shares_nodes or all(r.whole for r in queued))
            while self._to_provision[want.kind.name] > 0 and not self._capped(want):
                if shape.mode == "auto":
                    request, vacancy = self._flexible_request(wants, vacancies, missing)
                else:
                    request, vacancy = self._fixed_request(want, offer), None
                if no_part and not request.whole:
                    break
                rooms = [Room(request.expected, request) for _ in range(request.nodes)]
                if not [taken for room in rooms for taken in room.take(wants, self._to_provision)]:
                    break
                for room in rooms:
                    room.take(self._wanted, to_fill)
                self._nodes += request.nodes * request.portion
                shares = (request.expected.minus(r.free).share_of(request.expected) for r in rooms)
                yield SubmitJob(request, sum(shares) / request.nodes, vacancy)
                no_part |= not shape.shares_nodes and not request.whole
                if one_by_one:
                    break

    def _fixed_request(self, want: WorkerTargets, offer: Offer) -> Request:
        nodes = int(min(self._per_allocation, want.max_nodes - self._nodes + 1e-9))
        if want.shape.mode == "groups":
            return Request(want.kind, nodes, group_size(want.kind), want.avoid, False, offer.memory)
        return Request(
            want.kind, nodes, offer.expected, offer.too_small | want.avoid, True, offer.memory
        )

    def _flexible_request(
        self, wants: Sequence[WorkerTargets], vacancies: list[Size] | None, missing: int
    ) -> tuple[Request, Size | None]:
        """For the first of `wants`, and whichever of the others fit beside its workers."""
        want, offer = wants[0], wants[0].offer
        assert offer
        nodes_left = want.max_nodes - self._nodes if offer.names else 1
        limit, vacancy = room_for_request(want, vacancies, missing, nodes_left)
        if vacancies and vacancy:
            vacancies.remove(vacancy)
        request = replace(self._fixed_request(want, offer), nodes=1, flexible=True)
        flexible = [w for w in wants if w.shape.mode == "auto"]
        used = size_of_part(Room(limit, request).take(flexible, self._to_provision.copy()), limit)
        if fills_node(want, limit, used):
            return request, vacancy
        apart = not want.shape.shares_nodes and offer.names - want.avoid - self._node_names
        exclude = want.avoid | self._node_names if apart else want.avoid
        part = replace(request, expected=used, exclude=exclude, whole=False)
        own = own_memory(want, used, vacancy)
        return replace(part, portion=used.share_of(offer.expected), own_memory=own), vacancy

    def _make_room(self) -> Iterator[Action]:
        """Set a node aside for a kind that smaller ones would otherwise keep out for ever."""
        for want in self._wanted:
            if self._to_provision[want.kind.name] <= 0 or not self._capped(want):
                continue
            held = [room for room in self._current if room.admits(want)]
            queued = [room for _, room in self._queued if room.admits(want)]
            if any(room.free.holds(want.kind.size) for room in held + queued):
                continue
            options = ((room, self._evictions(room, want)) for room in held)
            possible = [(room, names) for room, names in options if names is not None]
            if possible:
                room, names = min(possible, key=lambda option: len(option[1]))
                room.free = Size()
                if names:
                    yield Drain(tuple(names))
            elif want.kind.base and not self._have[want.kind.name]:
                yield from self._vacate_for(want)

    def _vacate_for(self, size: WorkerTargets) -> Iterator[Action]:
        """No held node is large enough for a size, so its base gives one back and asks for none."""
        base = size.kind.base
        assert base
        self._to_provision[base] = self._to_fill[base] = 0
        nodes = (room.node for room in self._current if room.node and room.request)
        own = [node for node in nodes if {kind for kind, _ in node.census} <= {base}]
        if any(state not in LIVE for node in own for _, state in node.census):
            return  # one is on its way out
        free = [node for node in own if not any(self._load(name).pinned for name in node.workers)]
        if (node := min(free, key=lambda node: len(node.workers), default=None)) and node.workers:
            yield Drain(tuple(node.workers))

    def _evictions(self, room: Room, want: WorkerTargets) -> list[str] | None:
        """Who must leave the node for one worker of `want` to fit; None if that cannot be."""
        assert room.node
        free = room.free.plus(room.node.booked_by("draining", "stopping"))
        names: list[str] = []
        if not free.holds(want.kind.size) and not self._have[want.kind.name]:
            spare = {
                name: self._have[name] - max(name != want.kind.base, other.min_workers)
                for other in self._wanted
                if (name := other.kind.name) and other.kind.bulk < want.kind.bulk
            }
            workers = [w for w in room.node.workers.values() if w.state in LIVE]
            for worker in sorted(workers, key=lambda worker: self._load(worker.name)):
                evictable = spare.get(worker.kind, 0) > 0 and not self._load(worker.name).pinned
                if evictable and not free.holds(want.kind.size):
                    spare[worker.kind] -= 1
                    free = free.plus(worker.size)
                    names.append(worker.name)
        return names if free.holds(want.kind.size) else None


def _live(rooms: Sequence[Room]) -> Counter[str]:
    total: Counter[str] = Counter()
    for room in rooms:
        assert room.node
        for (kind, state), number in room.node.census.items():
            if state in LIVE:
                total[kind] += number
    return total
