"""Notice waits that cannot end or are long, and say why."""

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from ..errors import NoRoomError, SlurmPoolError
from ..model.actions import Action, FailTask, FailTasks, Stuck, SubmitJob
from ..model.events import Notice
from ..model.kinds import Kind
from ..model.ledger import Holdings
from ..model.routes import SIZES
from ..model.sizes import count
from ..model.snapshot import KindStatus, Reason
from ..model.state import PoolConfig, PoolState
from ..model.targets import Observation, WorkerTargets
from ..model.tunables import GRACE, LONG_WAIT
from .offers import suits
from .shapes import OWN_LIMIT
from .sizing import meant


@dataclass(frozen=True)
class Diagnosis:
    """What one round found."""

    # For each kind that cannot get all that it wants: how many workers it can get, and why.
    blocked: Mapping[str, tuple[int, SlurmPoolError]] = field(default_factory=dict)
    actions: Sequence[Action] = ()
    since: Mapping[Hashable, float] = field(default_factory=dict)  # when each condition began


class Diagnostics:
    """One round's review of the pool. Call `run` once."""

    def __init__(
        self,
        state: PoolState,
        holdings: Holdings,
        wanted: Sequence[WorkerTargets],
        seen: Observation,
        before: Diagnosis,
        now: float,
    ) -> None:
        self._state, self._holdings, self._wanted, self._seen = state, holdings, wanted, seen
        self._before, self._now = before, now
        self._since: dict[Hashable, float] = {}
        self._errors: dict[str, SlurmPoolError] = {}  # of kinds that can get no more workers

    def run(self, stuck: Sequence[Stuck], file_limit: float) -> Diagnosis:
        actions: list[Action] = []
        blocked: dict[str, tuple[int, SlurmPoolError]] = {}
        for want in (want for want in self._wanted if want.file_limited):
            blocked[want.kind.name] = want.fill_up_to, (error := _too_few_files(want, file_limit))
            actions.append(Notice(str(error), ("open files", want.kind.name)))
        for one in stuck:
            actions += self._review_room(one)
        for want in self._wanted:
            if kind_error := self._kind_error(want):
                self._errors[want.kind.name] = kind_error
        actions += [*self._review_tasks(), *self._review_pinned(), *self._explain_queue()]
        blocked |= {name: (0, error) for name, error in self._errors.items()}
        return Diagnosis(blocked, actions, self._since)

    def _lasted(self, condition: Hashable) -> float:
        """For how long the condition has been found in every round."""
        self._since[condition] = self._before.since.get(condition, self._now)
        return self._now - self._since[condition]

    def _kind_error(self, want: WorkerTargets) -> SlurmPoolError | None:
        kind, state = want.kind, self._state.kinds[want.kind.name]
        if state.failures.error:
            return state.failures.error
        if state.lapsed and self._lasted(("lapsed", kind.name)) >= GRACE:
            return NoRoomError(
                f"The walltime of kind {kind.name!r} has run out and its nodes were not renewed. "
                "Call scale() or adapt() to get new ones."
            )
        needed = want.over_maximum and self._seen.demand[kind.name].tasks
        if needed and self._lasted(("maximum", kind.name)) >= GRACE:
            bounds = self._state.targets.adapt(kind.name)
            beside = ", beside its minimum" * bool(bounds and any(bounds.minimum))
            return NoRoomError(
                f"The maximum of adapt() leaves no room for one worker of kind {kind.name!r} "
                f"({kind.size}){beside}. Raise the maximum."
            )
        return None

    def _review_room(self, stuck: Stuck) -> Iterator[Action]:
        name, config = stuck.kind.name, self._state.config
        error: SlurmPoolError = _no_room(stuck, self._holdings, config)
        failures = self._state.kinds[name].failures
        if self._now < failures.paused_until:
            return
        avoided = failures.avoided(self._now)
        if failures.last and any(node.name in avoided for node in self._holdings.nodes):
            error = failures.last  # there is room, but workers cannot start in it
        if config.max_nodes is None:
            yield Notice(str(error), "unbounded")
        if not self._may_yet_make_room(name) and self._lasted(("stuck", name)) >= GRACE:
            self._errors[name] = error
            if not self._state.targets.adapt(name):
                yield Notice(str(error))

    def _may_yet_make_room(self, kind: str) -> bool:
        holdings, demand = self._holdings, self._seen.demand
        for name, state in holdings.census:
            # A worker drains for as long as its task runs, which may be waiting for this kind.
            waits = demand[name].seceded and not demand[name].can_finish_before(demand[kind])
            if state != "running" and not (state == "draining" and waits):
                return True
        return bool(holdings.pending) or any(
            demand[name].can_finish_before(demand[kind]) and holdings.live(name) > want.min_workers
            for want in self._wanted
            if (name := want.kind.name) != kind
        )

    def _review_tasks(self) -> Iterator[Action]:
        holdings, seen = self._holdings, self._seen
        coming = {w.kind.name for w in self._wanted if w.fill_up_to} - self._errors.keys()
        for want in self._wanted:
            name = want.kind.name
            if not seen.demand[name].tasks or holdings.live(name) or name in coming:
                continue
            if error := self._errors.get(name):
                yield FailTasks(name, error, spare_general=bool(coming))
                continue
            bounds = self._state.targets.adapt(name)
            gets_a_turn = bounds and bounds.maximum.buys(want.kind)
            run_elsewhere = coming and seen.general and want is self._wanted[0]
            if not (gets_a_turn or run_elsewhere) and self._lasted(name) >= 2 * GRACE:
                text = f"Tasks are waiting for kind {name!r}, which is to have no workers. "
                yield Notice(f"{text}They will wait until you call scale() or adapt().")
        yet_to_join = any(not holdings.census[name, "running"] for name in coming)
        if seen.unserved and not (self._state.config.hidden_resources and yet_to_join):
            yield FailTasks(None, _unserved(seen.unserved, self._state.targets.kinds))

    def _review_pinned(self) -> Iterator[Action]:
        for key, workers, have_left in self._seen.pinned:
            start = f"Task {key!r} may run only on {', '.join(workers)}"
            cure = "Name a kind instead, or pass allow_other_workers=True."
            if have_left:
                yield FailTask(key, NoRoomError(f"{start}, which has left the cluster. {cure}"))
            else:
                text = f"{start}, but no worker has that name or address, so it waits. {cure}"
                yield Notice(text, workers)

    def _explain_queue(self) -> Iterator[Action]:
        pending = self._holdings.pending
        wanted = (job for job in pending if job.reason and job.idle_since is None)
        late = [job for job in wanted if self._now - job.asked_at >= LONG_WAIT]
        for reason, number in Counter(job.reason for job in late).items():
            job = next(job for job in late if job.reason == reason)
            text = f"{count(number, 'job')} waiting for Slurm: {reason}."
            if job.expected_start:
                text += f" Job {job.job_id} is expected to start at {job.expected_start}."
            yield Notice(text, reason)
        parts = [held for held in self._holdings.held if held.request and not held.request.whole]
        oversized = [held for held in self._holdings.held if held.oversized_since is not None]
        if (parts or oversized) and any(OWN_LIMIT.search(job.reason) for job in late):
            if oversized:
                yield Notice(
                    f"Job {oversized[0].job_id} is larger than its workers need, but your limits "
                    "do not allow a smaller one beside it. scale(0) gives it back."
                )
            elif any("Job" in job.reason for job in late):
                yield Notice(
                    "The pool's own jobs count towards your limit on jobs, and are only parts of "
                    "nodes. With exclusive=True, one job has room for a whole node's workers."
                )


def review_request(state: PoolState, action: SubmitJob) -> Iterator[Notice]:
    """Warn of a request that costs more than the user may expect."""
    kind, ledger = action.request.kind, state.ledger
    offer, half_empty = state.kinds[kind.name].offer, action.request.whole and action.booked < 0.5
    if half_empty and offer and offer.names and offer.shareable and state.config.exclusive:
        yield Notice(
            f"Taking a whole node, of which workers will book {action.booked:.0%}. This "
            "partition can share nodes: without exclusive=True, only what is needed is billed.",
            "exclusive",
        )
    if not state.config.job_id:
        return
    own = [n for n in ledger.nodes.values() if ledger.allocations[n.allocation].request is None]
    if own and not any(suits(kind, node.capacity, node.gpu_types) for node in own):
        yield Notice(
            f"A worker of kind {kind.name!r} ({kind.size}) does not fit in your job "
            f"{state.config.job_id} ({own[0].capacity}), so other nodes are asked for.",
            ("existing job", kind.name),
        )


def not_renewed(kind: str, renew: bool) -> Notice:
    why = "No task has run for a quarter of the walltime" if renew else "renew=False"
    back = "New tasks or scale() bring" if renew else "scale() brings"
    return Notice(f"{why}, so the nodes of kind {kind!r} are not renewed. {back} them back.")


def kind_status(
    want: WorkerTargets,
    state: PoolState,
    holdings: Holdings,
    diagnosis: Diagnosis,
    tasks: int,
    now: float,
) -> KindStatus:
    kind, census, targets = want.kind, holdings.census, state.targets
    bounds, error = targets.adapt(kind.name), state.kinds[kind.name].failures.error
    has_minimum = targets.followers(targets.by_kind[kind.name].id)[0] == kind.name
    reachable, blocked_by = diagnosis.blocked.get(kind.name, (0, None))
    return KindStatus(
        size=kind.size,
        wanted=want.fill_up_to if bounds else int(want.hard_max),
        queued=max(0, want.provision_up_to - holdings.live(kind.name)),
        starting=census[kind.name, "starting"],
        running=census[kind.name, "running"],
        leaving=census[kind.name, "draining"] + census[kind.name, "stopping"],
        adaptive=bounds is not None,
        minimum=bounds.minimum.takes(kind) if bounds and has_minimum else 0,
        maximum=bounds.maximum.buys(kind) if bounds else math.inf,
        failure=str(error) if error else None,
        blocked_by=blocked_by,
        reachable=reachable,
        kept_for=_kept_for(want, holdings.live(kind.name), tasks, now),
        base=kind.base,
    )


def _kept_for(want: WorkerTargets, live: int, tasks: int, now: float) -> Reason:
    if live > want.keep_idle:
        return Reason("pinned", "tasks, actors or results that cannot move")
    if not want.adaptive:
        return Reason("scale", f"scale({int(want.hard_max)})")
    if want.fill_up_to > want.min_workers or tasks:
        return Reason("tasks", "tasks")
    if want.min_workers > want.for_data:
        return Reason("minimum", "adapt's minimum")
    if want.for_data:
        minutes = (want.parks_at - now) / 60
        return Reason(
            "results", "results" + f", parked in {minutes:.0f} min" * (minutes < math.inf)
        )
    return Reason("tasks", "recent tasks")


def _no_room(stuck: Stuck, holdings: Holdings, config: PoolConfig) -> NoRoomError:
    kind = stuck.kind
    if config.local:
        limit, cure = "This machine is the only node, and it", "Ask for fewer or smaller workers."
    elif config.max_nodes is None:
        limit = f"An adapt() with no bound stops at {stuck.max_nodes:g} nodes, and that"
        cure = "Give it a `maximum`, or give the cluster `max_nodes`."
    else:
        limit = f"max_nodes={stuck.max_nodes:g}"
        cure = "Raise it, or scale another kind down."
    return NoRoomError(
        f"{limit} leaves no room for {count(stuck.missing, 'more worker')} of kind {kind.name!r} "
        f"({kind.size}); it has {holdings.live(kind.name)}. {cure}"
    )


def _too_few_files(want: WorkerTargets, limit: float) -> NoRoomError:
    return NoRoomError(
        f"Kind {want.kind.name!r} stops at {count(want.fill_up_to, 'worker')}: more could take the "
        f"driver past its limit of {limit:.0f} open files (`ulimit -Hn`). Use fewer and larger "
        "workers, scale another kind down, or run the driver where that limit is higher."
    )


def _unserved(needs: Sequence[Mapping[str, float]], kinds: Mapping[str, Kind]) -> NoRoomError:
    kinds = {name: kind for name, kind in kinds.items() if kind.base is None}
    offers = "; ".join(f"{name!r} offers {kind.resources}" for name, kind in kinds.items())
    return NoRoomError(
        f"No kind of worker offers the resources {' or '.join(map(str, needs))}. "
        f"The kinds are: {offers}.{_what_is_wrong(needs[0], kinds)}"
    )


def _what_is_wrong(needs: Mapping[str, float], kinds: Mapping[str, Kind]) -> str:
    offered = {name for kind in kinds.values() for name in kind.resources}
    for name, amount in needs.items():
        if name not in offered:
            return meant(name, [*offered, *SIZES])
        most = max(kind.resources.get(name, 0) for kind in kinds.values())
        if amount > most and name in kinds:
            return (
                f" The amount, {amount}, is too large: it counts the threads that a task takes, "
                f"and a worker of kind {name!r} has {most}. Give 1; for a larger worker, add "
                "'cores' or 'memory'."
            )
        if amount > most:
            return f" The amount of {name!r}, {amount}, is more than the {most:g} of one worker."
    return " A task can name only one kind." if len(needs.keys() & kinds.keys()) > 1 else ""
