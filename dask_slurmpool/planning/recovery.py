"""The first half of a round: follow up on events, missed events, timeouts and silent nodes."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping

from ..errors import LaunchError
from ..model import tunables
from ..model.actions import (
    AbortAgent,
    Action,
    CleanUp,
    CloseLoss,
    Drain,
    QuerySlurm,
    Release,
    RemoveWorkers,
    RetimeAgents,
    RunPreflight,
    StartEarlyAgents,
    StopWorker,
)
from ..model.events import (
    JobEnded,
    NodeLost,
    Notice,
    WorkerDisconnected,
    WorkerDrained,
    WorkerJoined,
)
from ..model.failures import Fault, Loss
from ..model.ledger import Holdings, Node, NodeKey, State
from ..model.state import Connectivity, PoolState
from ..model.targets import SchedulerState

OnScheduler = Callable[[str], SchedulerState]


def recover(
    state: PoolState, holdings: Holdings, on_scheduler: OnScheduler, now: float
) -> Iterator[Action]:
    for name, kind_state in state.kinds.items():
        if kind_state.needs_preflight:
            yield RunPreflight(state.targets.kinds[name])
    for loss in state.losses:
        yield from _follow_loss(loss, state.connectivity, now)
    yield from map(StartEarlyAgents, state.ready.keys() - state.early_agents)
    yield from map(RetimeAgents, state.retimed)
    if state.ending:
        yield Drain(tuple(state.ending), at_once=True)
    yield from map(StopWorker, state.drained)
    for held in holdings.held:
        if now >= held.ends_at or not held.nodes:
            yield Release(held.id, at_walltime=bool(held.nodes))
        else:
            for name in held.nodes:
                node = state.ledger.nodes[NodeKey(held.id, name)]
                yield from _time_out(node, state, on_scheduler, now)


def compare(state: PoolState, node: Node, on_scheduler: OnScheduler) -> Iterator[Action]:
    """Correct a node's workers where they differ from the scheduler's, after a missed event."""
    for name, worker in node.workers.items():
        match worker.state, on_scheduler(name):
            case "starting", "running":
                yield WorkerJoined(name)
            case "running", "absent":
                yield WorkerDisconnected(name)
            case "draining", "absent":
                yield WorkerDrained(name)
            case "draining" | "stopping", "joining" | "running":
                if state.drain_failures[name] < tunables.DRAIN_TRIES:
                    yield Drain((name,), at_once=worker.state == "stopping")
                else:
                    yield RemoveWorkers((name,), "A drain kept failing")
                    yield WorkerDrained(name)
            case "stopping", "absent":
                yield StopWorker(name)


def compare_jobs(holdings: Holdings, tracked: Collection[int]) -> Iterator[Action]:
    """`tracked` are the allocations that have a job, in any state before Cancelling."""
    in_ledger = {allocation.id for allocation in holdings.allocations}
    for allocation in in_ledger.difference(tracked):
        yield JobEnded(allocation, "the pool lost track of it")
    yield from map(Release, set(tracked) - in_ledger)


def connectivity(
    before: Connectivity, silent_for: Mapping[NodeKey, float], slurm_heard_at: float, now: float
) -> Connectivity:
    """If all nodes are silent, the fault is the server's host's. Slurm speaks for a lone node."""
    shortest = min(silent_for.values(), default=0)
    alone = len({node.name for node in silent_for}) == 1
    slurm_answers = slurm_heard_at > now - shortest + tunables.PROBE_EVERY
    cut_off = shortest >= tunables.SILENT_AFTER and not (alone and slurm_answers)
    return Connectivity(silent_for, slurm_heard_at, cut_off, now if cut_off else before.cut_off_at)


def review_silence(state: PoolState, was_cut_off: bool, now: float) -> Iterator[Action]:
    network, lease_timeout = state.connectivity, state.config.lease_timeout
    if network.cut_off and not was_cut_off:
        yield QuerySlurm()
    limit = tunables.NODE_SILENCE
    if now - network.cut_off_at < tunables.RECONNECT_GRACE:
        limit = max(limit, lease_timeout)  # until then, their jobs wait for us too
    if network.cut_off and min(network.silent_for.values()) >= 2 * tunables.SILENT_AFTER:
        yield Notice(
            "No node answers, so this host may have lost the network. Jobs and their data are "
            f"kept for up to lease_timeout={lease_timeout:g}s.",
            topic="cut off",
        )
    for node, seconds in network.silent_for.items():
        if seconds >= limit:
            yield NodeLost(node, "it stopped answering")


def _follow_loss(loss: Loss, network: Connectivity, now: float) -> Iterator[Action]:
    age = now - loss.at
    if not loss.cleaned:
        yield CleanUp(loss)
        if loss.cause == "agent":
            yield QuerySlurm()  # its job may be ending
    elif loss.cause == "agent":
        answered = network.slurm_heard_at >= loss.at
        if age >= (tunables.CRASH_CONFIRMED if answered else tunables.CRASH_UNCONFIRMED):
            yield CloseLoss(loss, blame=True)
    elif (from_within := loss.cause in ("memory", "failure")) or age >= tunables.ENDING_TIMEOUT:
        yield CloseLoss(loss, blame=from_within)


def _time_out(
    node: Node, state: PoolState, on_scheduler: OnScheduler, now: float
) -> Iterator[Action]:
    """Stop workers that are stuck starting. Abort their agent only if none of its workers runs."""
    start_timeout = state.config.start_timeout
    limits: dict[State, float] = {"starting": start_timeout, "stopping": tunables.STOP_TIMEOUT}

    def overdue(worker_state: State, since: float) -> bool:
        # During a network cut, nothing can be expected to start or stop.
        return now - max(since, state.connectivity.cut_off_at) > limits.get(worker_state, math.inf)

    kinds = state.targets.kinds
    late = [kinds[name] for (name, its), since in node.changed_at.items() if overdue(its, since)]
    for software, kind in {kind.software: kind for kind in late}.items():
        workers = [w for w in node.workers.values() if kinds[w.kind].software == software]
        stuck = [w.name for w in workers if w.state == "starting" and overdue(w.state, w.since)]
        error = LaunchError(
            f"Workers on {node.name} were still starting after start_timeout={start_timeout:g}s."
        )
        if any(w.state == "running" or on_scheduler(w.name) == "draining" for w in workers):
            yield from (StopWorker(name, Fault(error)) for name in stuck)
        else:
            fault = Fault(error, retryable=False) if stuck else None
            yield AbortAgent(node.key, kind, tuple(worker.name for worker in workers), fault)
