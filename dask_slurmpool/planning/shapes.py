"""`exclusive="auto"`: whole nodes where they pay, and otherwise parts that are free.

A request is first as large as its workers need, so an idle cluster is asked nothing. Only one that
waits makes the pool read what is free, and it is then split to fit. With nothing free, it is split
into the jobs that dask-jobqueue would have made, which then wait no longer than those would.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from ..errors import SlurmPoolError
from ..model import tunables
from ..model.actions import Action, MarkOversized, ReadVacancies, Split
from ..model.ledger import Holdings, Pending, Request
from ..model.sizes import Size
from ..model.state import KindState, PoolState
from ..model.targets import Load, Shape, WorkerTargets
from ..model.tunables import OWN_MEMORY
from .offers import group_size, part_size

# Reasons for which a smaller job may start sooner: the cluster is full, or a limit on size is met.
_NO_ROOM = re.compile("Resources|Priority|Nodes required for job.*|ReqNodeNotAvail.*")
_SIZE_LIMIT = re.compile(r"(QOS|Assoc)?(Max|Grp)(Cpu|Mem|Node|GRES|Billing|TRES)\w*", re.IGNORECASE)
# Reasons that the pool's own other jobs may be the cause of.
OWN_LIMIT = re.compile(r"(Max|Grp)\w+(Limit|PerUser|PerAccount)")


def shape_of(pool: PoolState, kind: str, now: float) -> Shape:
    state, config = pool.kinds[kind], pool.config
    exclusive = config.exclusive if state.kind.exclusive is None else state.kind.exclusive
    if exclusive is False:
        return Shape("groups")
    shareable = state.offer is None or state.offer.shareable
    if exclusive or config.nodes_per_allocation > 1 or not (shareable or state.whole_refused):
        return Shape("whole")
    return Shape(
        "auto",
        whole_allowed=not state.whole_refused and bool(state.offer and state.offer.names),
        parts_wait=now - pool.target_at < tunables.TARGETS_SETTLE,
        small=now < state.small_until,
        vacancies=state.vacancies.free if now < state.split_until else None,
        shares_nodes=config.shares_nodes,
    )


def room_for_request(
    want: WorkerTargets, vacancies: Sequence[Size] | None, missing: int, nodes_left: float
) -> tuple[Size, Size | None]:
    """The most that the kind's next request may be for, and the vacancy that it is fitted to."""
    assert want.offer
    kind, room, vacancy = want.kind, want.offer.expected, None
    if vacancies is not None:
        fitting = (free for free in vacancies if free.holds(kind.size))
        vacancy = max(fitting, key=lambda free: free.holds(kind.size), default=None)
    if vacancy:
        room = _least(room, vacancy)
    if want.shape.small:
        room = _least(room, group_size(kind))
    elif vacancies is not None and not vacancy:
        groups = math.ceil(missing / kind.group / tunables.MOST_QUEUED)
        room = _least(room, kind.size.times(groups * kind.group).rounded_up())
    if nodes_left < 1:
        room = _least(room, Size(*(int(n * nodes_left + 1e-6) for n in want.offer.expected)))
    return room, vacancy


def size_of_part(taken: Iterable[tuple[WorkerTargets, int]], room: Size) -> Size:
    total = Size()
    for want, workers in taken:
        total = total.plus(part_size(want.kind, workers))
    return _least(total, room)


def own_memory(want: WorkerTargets, part: Size, vacancy: Size | None) -> int:
    """The pool's own, unless asking for it would make the job wait, fail or be billed more CPUs."""
    assert want.offer
    spare = vacancy.memory - part.memory if vacancy else OWN_MEMORY
    if want.shape.small or (want.shape.vacancies is not None and not vacancy):
        spare = 0
    if cap := want.offer.memory_per_cpu:
        spare = min(spare, max(int(part.cores), math.ceil(part.memory / cap)) * cap - part.memory)
    return min(OWN_MEMORY, spare)


def fills_node(want: WorkerTargets, room: Size, used: Size) -> bool:
    """Sites bill a whole node's cores and GPUs, so full memory alone does not make one pay."""
    assert want.offer
    node, share = want.offer.expected, tunables.WHOLE_NODE_SHARE
    full = used.cores >= share * node.cores and used.gpus >= share * node.gpus
    return want.shape.whole_allowed and not want.shape.small and room == node and full


def after_large_refusal(
    state: KindState, request: Request, error: SlurmPoolError, now: float
) -> KindState | None:
    """The kind's state if a smaller request may yet be granted, as under a cap on each job."""
    for_memory = request.flexible and request.own_memory and re.search("(?i)mem", str(error))
    if not (request.is_large or for_memory):
        return None
    about_whole = re.search("--exclusive|exclusive (job|node|access)|whole node", str(error), re.I)
    if request.whole and (about_whole or group_size(request.kind).cores >= request.expected.cores):
        return replace(state, whole_refused=True)
    return replace(state, small_until=now + tunables.SMALL_FOR)


def split_waiting(state: PoolState, holdings: Holdings, now: float) -> Iterator[Action]:
    waiting: defaultdict[str, list[Pending]] = defaultdict(list)
    for job in holdings.pending if state.config.shares_nodes else ():
        if job.request and _may_split(job, job.request):
            waiting[job.request.kind.name].append(job)
    for name, jobs in waiting.items():
        kind_state = state.kinds[name]
        if shape_of(state, name, now).mode != "auto":
            continue
        read_at, asked_at = kind_state.vacancies.read_at, kind_state.vacancies_asked_at
        known = [job for job in jobs if job.asked_at <= read_at]
        due = len(known) < len(jobs) or now - read_at >= tunables.VACANCIES_EVERY
        if due and read_at >= asked_at and now - asked_at >= tunables.SPLIT_IF_FULL:
            yield ReadVacancies(kind_state.kind)
        if now - read_at < tunables.VACANCIES_HOLD:
            yield from _splits(known, list(kind_state.vacancies.free), now)


def _may_split(job: Pending, request: Request) -> bool:
    wanted = job.job_id and job.idle_since is None
    could_help = _NO_ROOM.fullmatch(job.reason) or _SIZE_LIMIT.match(job.reason)
    could_shrink = request.is_large or request.workers > 1 or request.own_memory
    return bool(request.flexible and wanted and could_help and could_shrink)


def _splits(jobs: Sequence[Pending], free: list[Size], now: float) -> Iterator[Split]:
    for job in reversed(jobs):  # the oldest have the best places in the queue
        request, waited = job.request, now - job.asked_at
        assert request
        smaller = [size for size in free if size.holds(request.kind.size)]
        # As groups, it would be no smaller, or would be more jobs than may be queued.
        one_group = group_size(request.kind).cores >= request.expected.cores
        indivisible = one_group or 2 * len(jobs) > tunables.MOST_QUEUED
        if _SIZE_LIMIT.match(job.reason):
            split, fit = request.is_large, False
        elif any(
            size.holds(request.expected.plus(Size(memory=request.own_memory))) for size in free
        ):
            split, fit = request.is_large and waited >= tunables.SPLIT_IF_PASSED_OVER, False
        elif smaller:
            # A group that has long waited its turn would only go to the back of the queue.
            young = waited < tunables.SPLIT_IF_PASSED_OVER or job.reason == "Resources"
            split, fit = request.is_large or young, True
            if split and (indivisible or not request.is_large):
                free.remove(smaller[0])  # so that the others keep their places
        else:
            split, fit = request.is_large and waited >= tunables.SPLIT_IF_FULL, True
        if split and ((fit and smaller) or not indivisible):
            yield Split(job.id, fit)


def review_sizes(
    holdings: Holdings,
    wanted: Sequence[WorkerTargets],
    load: Callable[[str], Load],
    longest_task: float,
    stuck: bool,
    now: float,
) -> Iterator[MarkOversized]:
    """Find allocations that have become too large for their workers. A `stuck` pool cannot wait."""
    by_name = {want.kind.name: want for want in wanted}
    requests = {held.id: held for held in holdings.held if held.request and held.request.flexible}
    settled = {
        name
        for name, want in by_name.items()
        if want.shape.mode == "auto" and holdings.live(name) >= want.fill_up_to
    }
    for node in holdings.nodes:
        if (held := requests.get(node.allocation)) is None or held.request is None:
            continue
        paid = _least(held.request.expected, node.capacity)
        kinds: Counter[str] = Counter()
        for (name, _), number in node.census.items():
            kinds[name] += number
        used = size_of_part(((by_name[name], n) for name, n in kinds.items()), paid)
        share = tunables.WHOLE_NODE_SHARE
        oversized = bool(node.workers) and (
            used.cores < share * paid.cores or used.gpus < share * paid.gpus
        )
        if oversized and (stuck or all(kind in settled for kind, _ in node.census)):
            loads = [(by_name[w.kind], load(w.name)) for w in node.workers.values()]
            # An adaptive worker's last task would keep the allocation anyway.
            quick = 0 < longest_task < tunables.OVERSIZED_FOR
            busy = any(its.tasks and want.adaptive and not quick for want, its in loads)
            oversized = not busy and not any(its.pinned for _, its in loads)
        else:
            oversized = False
        since = now - tunables.OVERSIZED_FOR if stuck else now
        if oversized and (held.oversized_since is None or since < held.oversized_since):
            yield MarkOversized(held.id, since)
        elif not oversized and held.oversized_since is not None:
            yield MarkOversized(held.id, None)


def _least(one: Size, other: Size) -> Size:
    return Size(
        min(one.cores, other.cores), min(one.memory, other.memory), min(one.gpus, other.gpus)
    )
