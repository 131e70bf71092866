"""The end of an allocation's life: its successor, the tasks that it still takes, and its drain."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from ..errors import LaunchError
from ..model.actions import Action, Drain, MarkStage, Refuse, StopWorker
from ..model.failures import Fault
from ..model.ledger import Held, Ledger, Node, Stage
from ..model.state import PoolState
from ..model.targets import Batch, Observation
from ..model.tunables import FRESH_SHARE, PARKING_SLACK, TASK_SLACK


@dataclass(frozen=True)
class Margins:
    """Times before the walltime ends. Those that the user has not set follow what was seen."""

    renew: float | None = None
    drain: float | None = None
    queue_wait: float = 0
    parking_takes: float = 0
    durations: Mapping[str, float] = field(default_factory=dict)
    longest_runnable: float = 0

    @classmethod
    def of(cls, state: PoolState, seen: Observation) -> "Margins":
        config, durations = state.config, seen.durations
        batches = (batch for demand in seen.demand.values() for batch in demand.batches)
        longest = max((durations.get(batch.function, 0) for batch in batches), default=0)
        return cls(
            config.renew_margin,
            config.drain_margin,
            state.queue_wait,
            seen.parking_takes,
            durations,
            longest,
        )

    def finish_by(self, held: Held) -> float:
        """When a task must have finished, for its own result to be saved."""
        return held.ends_at - min(120, max(8, held.walltime / 50))

    def drain_at(self, held: Held) -> float:
        if math.isinf(held.walltime):
            return math.inf
        at = self.finish_by(held) - PARKING_SLACK * self.parking_takes
        return max(at if self.drain is None else held.ends_at - self.drain, _halfway(held))

    def renew_at(self, held: Held) -> float:
        drain_at = self.drain_at(held)
        if math.isinf(drain_at):
            return math.inf
        if self.renew is None:
            last_start = min(drain_at, self.finish_by(held) - TASK_SLACK * self.longest_runnable)
            lead = max(10, min(held.walltime / 10, 900), 1.25 * self.queue_wait)
            at = (last_start if self.drain is None else drain_at) - lead
        else:
            at = min(drain_at, held.ends_at - self.renew)
        # However long the queue, an allocation is used for 40% of its walltime first.
        return max(at, held.ends_at - 0.6 * held.walltime)

    def stage(self, held: Held, now: float) -> Stage:
        if held.has_notice or now >= self.drain_at(held):
            return Stage.CLOSING
        return max(held.stage, Stage.ENDING if now >= self.renew_at(held) else Stage.OPEN)

    def refused(self, held: Held, now: float) -> frozenset[str]:
        """A fresh allocation tries any task, since its successor would have no more time."""
        if self.drain is not None or now < held.first_worker_at + FRESH_SHARE * held.walltime:
            return frozenset()
        left = self.finish_by(held) - now
        return frozenset(f for f, seconds in self.durations.items() if TASK_SLACK * seconds > left)


def review_walltimes(
    state: PoolState, seen: Observation, margins: Margins, now: float
) -> Iterator[Action]:
    ledger = state.ledger
    limited = [
        held for held in ledger.holdings().held if held.walltime < math.inf or held.has_notice
    ]
    # With no successor to come, a task may as well try.
    refusals = {h.id: margins.refused(h, now) for h in limited} if state.config.renew else {}
    for held in limited:
        stage, refused = margins.stage(held, now), refusals.get(held.id, frozenset())
        if refused != held.refuses:
            yield Refuse(held.id, refused)
        nodes = ledger.nodes_of(held.id) if refused or stage == Stage.CLOSING else []
        kinds = {kind for node in nodes for kind, _ in node.census}
        if stage < Stage.CLOSING:
            kinds = {
                kind
                for kind in kinds
                if _is_out_of_time(kind, seen.demand[kind].batches, refused, refusals, ledger)
            }
            stage = max(stage, Stage.FULL) if kinds else stage
        if stage > held.stage:
            yield MarkStage(held.id, stage)
        if stage == Stage.CLOSING > held.stage and not held.has_notice:
            yield from _never_started(held, nodes, now)
        for node in nodes:
            # Those that drain already are told again, since it has become urgent.
            if names := _workers(node, kinds, also_draining=stage == Stage.CLOSING > held.stage):
                yield Drain(names, at_once=held.has_notice)


def _never_started(held: Held, nodes: Sequence[Node], now: float) -> Iterator[StopWorker]:
    """Its successors would do no better, and be paid for all the same."""
    workers = (worker for node in nodes for worker in node.workers.values())
    slow = {
        w.kind: w.name
        for w in workers
        if w.state == "starting" and now - w.since > held.walltime / 2
    }
    error = LaunchError(
        f"The walltime of job {held.job_id} ran out before any of its workers had started. Raise "
        "`walltime`, or shorten `job_script_prologue` or `imports`."
    )
    for name in slow.values() if held.first_worker_at > now else ():
        yield StopWorker(name, Fault(error, of_kind=True, retryable=False))


def _is_out_of_time(
    kind: str,
    batches: Sequence[Batch],
    refused: frozenset[str],
    refusals: Mapping[int, frozenset[str]],
    ledger: Ledger,
) -> bool:
    """Whether tasks wait that these workers refuse, and the workers had better go."""
    waiting = {batch.function for batch in batches if batch.unplaced} & refused
    if not waiting or all(batch.function in refused for batch in batches):
        return bool(waiting)
    # If other workers have the time, the tasks are in Dask's queue. These would empty it onto them.
    return any(
        node.census[kind, "running"] and waiting - refusals.get(node.allocation, frozenset())
        for node in ledger.nodes.values()
    )


def _workers(node: Node, kinds: set[str], also_draining: bool) -> tuple[str, ...]:
    states = ("starting", "running", "draining") if also_draining else ("starting", "running")
    return tuple(w.name for w in node.workers.values() if w.kind in kinds and w.state in states)


def _halfway(held: Held) -> float:
    return held.ends_at - held.walltime / 2
