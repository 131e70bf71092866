"""Apply events to the pool's state. What should be done about them is the planner's business."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from ..debug import debug
from ..errors import JobRefusedError, SlurmPoolError
from ..model import events
from ..model.events import Event
from ..model.failures import FailureTracker, Fault, Loss
from ..model.ledger import Held, Node, NodeKey, Pending, Stage, State, Worker
from ..model.offers import NodeClass
from ..model.state import KindState, PoolState
from ..model.targets import Observation, Targets
from ..model.tunables import QUERY_SOONEST
from ..planning.failures import (
    after_fault,
    after_join,
    after_refusal,
    failed,
    paused_or_failed,
    reconsidered,
    with_backoff,
)
from ..planning.offers import (
    after_grant,
    capacity_of,
    granted_too_little,
    measured_capacity,
    offer,
    suits,
)
from ..planning.shapes import after_large_refusal
from .journal import Journal


class StateUpdater:
    """Records each event in the state and in the journal. It calls no backend."""

    def __init__(self, state: PoolState, journal: Journal) -> None:
        self._state, self._ledger, self._journal = state, state.ledger, journal

    def follow(self, targets: Targets, now: float) -> None:
        """Take up the user's latest targets. A new one gives a failed kind a fresh start."""
        state, before = self._state, self._state.targets
        state.targets = targets
        for name, target in targets.by_kind.items() if targets is not before else ():
            if target is before.by_kind.get(name):
                continue
            debug("Target of kind %r: %s", name, target.workers)
            state.used_at = state.target_at = now
            state.kinds.setdefault(name, KindState(targets.kinds[name]))
            held = {key.name for key in self._ledger.nodes}
            failures = reconsidered(state.kinds[name].failures, held)
            state.amend_kind(name, lapsed=False, peaks=(), failures=failures)
            if state.kinds[name].failures.error and target.workers:
                state.kinds[name] = KindState(targets.kinds[name])

    def note_use(self, seen: Observation, now: float) -> None:
        for name, kind_state in self._state.kinds.items():
            own = seen.demand[name]
            if own.tasks or own.ran or own.holds_data > kind_state.holds_data:
                self._state.amend_kind(name, used_at=now, parked=False)
            if own.holds_data != kind_state.holds_data:
                self._state.amend_kind(name, holds_data=own.holds_data)

    def apply(self, event: Event, now: float) -> None:
        state, ledger = self._state, self._ledger
        if isinstance(event, _OF_AN_ALLOCATION) and event.allocation not in ledger.allocations:
            return  # it was released meanwhile
        match event:
            case events.PreflightDone(kind, result):
                self._set_offer(kind, result)
            case events.VacanciesRead(kind, vacancies):
                state.amend_kind(kind, vacancies=vacancies)
            case events.JobQueued(allocation, job_id, reason, start):
                ledger.amend(allocation, job_id=job_id, reason=reason, expected_start=start)
            case events.JobRefused():
                self._refused(event, now)
            case events.NodesReady(grant) if grant.allocation in ledger.allocations:
                state.ready[grant.allocation] = self._as_held(grant)
            case events.JobGranted():
                self._granted(event, now)
            case events.JobRetimed(allocation, ends_at):
                ledger.amend(allocation, ends_at=ends_at, stage=Stage.OPEN)
                state.retimed.add(allocation)
            case events.JobGotNotice(allocation):
                self._got_notice(allocation)
            case events.JobEnded():
                self._job_ended(event, now)
            case events.JobFailed():
                self._job_failed(event)
            case events.NodeLost(key, why, with_job) if key in ledger.nodes:
                job_id = ledger.allocations[key.allocation].job_id
                self._journal.note(f"Lost {key.name} (job {job_id}): {why}.", logging.WARNING)
                self._lose(ledger.remove_node(key), job_id, "job" if with_job else "node", now)
            case events.NodeMeasured(key) if key in ledger.nodes:
                self._measured(event, now)
            case events.NodeMeasured(key) if key.allocation in state.ready:
                state.measured[key] = event
            case events.WorkerJoined(name) if node := self._node_of(name, "starting"):
                ledger.move([name], "running", now)
                if ledger.held(node.allocation).first_worker_at > now:
                    ledger.amend(node.allocation, first_worker_at=now)
                kind = node.workers[name].kind
                self._track(kind, after_join(state.kinds[kind].failures, node.name), now)
            case events.WorkerDisconnected(name) if self._node_of(name, "running"):
                ledger.move([name], "starting", now)
            case events.WorkerDrained(name) if ledger.find(name):
                ledger.move([name], "stopping", now)
                state.drained.add(name)
            case events.WorkerKept(name) if self._node_of(name, "draining"):
                ledger.move([name], "running", now)
                text = f"Worker {name} stays for now: it holds results that could not be saved."
                self._journal.warn(text)
            case events.DrainFailed(name, why) if ledger.find(name):
                state.drain_failures[name] += 1
                self._journal.warn(why)
            case events.WorkerRemoved(name, fault):
                self.remove_workers([name], fault, now)
            case events.AgentEnding(key, names) if key in ledger.nodes:
                state.ending.update(names)
                if not (held := ledger.held(key.allocation)).has_notice:
                    text = (
                        f"The agent on {key.name} (job {held.job_id}) was cut off or told to end."
                    )
                    self._journal.note(f"{text} Its workers save what they can.", logging.WARNING)
            case events.AgentEnded(key) if key in ledger.nodes:
                self._agent_ended(event, now)
            case events.DataLost(text):
                self._journal.note(text, logging.WARNING)
            case events.Notice(text, topic):
                self._journal.warn(text, topic)

    def remove_allocation(self, allocation: int) -> None:
        state = self._state
        for node in self._ledger.nodes_of(allocation):
            self._ledger.remove_node(node.key)
        self._ledger.allocations.pop(allocation, None)
        for node in state.ready.pop(allocation, (None, ()))[1]:
            state.measured.pop(node.key, None)
        state.early_agents.discard(allocation)
        state.retimed.discard(allocation)

    def record_fault(self, kind: str, fault: Fault, node: str, now: float) -> None:
        tracker = after_fault(
            self._state.kinds[kind], fault, node, self._ledger.nodes.values(), now
        )
        self._track(kind, tracker, now)
        if fault.outage:
            self._journal.warn(f"The pool will try again. {fault.error}", topic=("outage", kind))

    def _node_of(self, worker: str, in_state: State) -> Node | None:
        found = self._ledger.find(worker)
        return found[0] if found and found[1].state == in_state else None

    def _set_offer(self, name: str, result: tuple[NodeClass, ...] | SlurmPoolError) -> None:
        state = self._state
        try:
            if isinstance(result, SlurmPoolError):
                raise result
            state.amend_kind(name, offer=offer(state.kinds[name].kind, result))
        except SlurmPoolError as error:
            self._track(name, failed(state.kinds[name].failures, error))

    def _refused(self, event: events.JobRefused, now: float) -> None:
        request = self._ledger.allocations[event.allocation].request
        assert request
        tracker = self._state.kinds[request.kind.name].failures
        self.remove_allocation(event.allocation)
        name = request.kind.name
        if smaller := after_large_refusal(self._state.kinds[name], request, event.error, now):
            self._state.kinds[name] = smaller
            self._journal.note(f"Asking for less at a time for kind {name!r}. {event.error}")
        else:
            self._track(name, after_refusal(tracker, request, event.error, now), now)

    def _as_held(self, grant: events.JobGranted) -> tuple[Held, list[Node]]:
        number, request = grant.allocation, self._ledger.allocations[grant.allocation].request
        nodes = [
            replace(n, capacity=capacity_of(n, request), allocation=number, granted=n.capacity)
            for n in grant.nodes
        ]
        names = tuple(node.name for node in nodes)
        return Held(number, request, grant.job_id, names, grant.walltime, grant.ends_at), nodes

    def _granted(self, event: events.JobGranted, now: float) -> None:
        state, pending = self._state, self._ledger.allocations[event.allocation]
        assert isinstance(pending, Pending)
        held, nodes = self._as_held(event)
        self._ledger.add_held(replace(held, since=now), nodes)
        self._journal.note(f"Job {held.job_id} holds {', '.join(held.nodes)}.")
        state.ready.pop(held.id, None)
        if pending.request is None:
            return
        state.queue_wait, kind = now - pending.asked_at, pending.request.kind
        for node, granted in zip(nodes, event.nodes, strict=True):
            if node.memory_known and node.capacity.memory > granted.capacity.memory:
                self._journal.warn(
                    f"Job {held.job_id} could not ask for memory, and has only {granted.capacity}. "
                    "Workers that use more will be killed.",
                    topic=("default memory", kind.name),
                )
            if held.id in state.early_agents:
                self._ledger.note_agent(node.key, kind)
            if found := state.measured.pop(node.key, None):
                self._measured(found, now)
            else:
                self._review_capacity(node.key, now)

    def _measured(self, found: events.NodeMeasured, now: float) -> None:
        ledger, node = self._ledger, self._ledger.nodes[found.node]
        capacity = measured_capacity(node, ledger.held(node.allocation).request, found)
        if capacity != node.capacity and node.memory_known:
            text = f"Slurm granted room for {node.capacity} on {node.name}, but its job can use"
            self._journal.warn(f"{text} only {capacity}.", topic=("measured", capacity))
        excess = ledger.resize(node.key, capacity)
        ledger.move(excess, "stopping", now)
        self._state.drained.update(excess)
        self._review_capacity(node.key, now)

    def _review_capacity(self, key: NodeKey, now: float) -> None:
        node, request = self._ledger.nodes[key], self._ledger.held(key.allocation).request
        if request is None or not node.memory_known:
            return
        kind = request.kind
        if not suits(kind, node.capacity, node.gpu_types):
            fault = Fault(granted_too_little(kind, node), of_kind=True, retryable=False)
            self.record_fault(kind.name, fault, node.name, now)
        elif known := self._state.kinds[kind.name].offer:
            self._state.amend_kind(kind.name, offer=after_grant(known, request, node))

    def _got_notice(self, allocation: int) -> None:
        if isinstance(held := self._ledger.allocations[allocation], Held) and not held.has_notice:
            self._ledger.amend(allocation, has_notice=True, stage=Stage.FULL)
            text = f"Job {held.job_id} was preempted or cancelled. Its workers save what they can."
            self._journal.note(text, logging.WARNING)

    def _job_ended(self, event: events.JobEnded, now: float) -> None:
        state, allocation = self._state, self._ledger.allocations[event.allocation]
        nodes = self._ledger.nodes_of(allocation.id)
        if allocation.id in state.ready:
            nodes = state.ready[allocation.id][1]
        self.remove_allocation(allocation.id)
        for node in nodes:
            self._lose(node, allocation.job_id, "job", now)
        if allocation.request is None and isinstance(allocation, Pending):
            error = JobRefusedError(f"job_id={allocation.job_id} cannot be used: {event.why}.")
            for name, kind_state in state.kinds.items():
                self._track(name, failed(kind_state.failures, error))
        elif event.fault and allocation.request:
            kind = allocation.request.kind.name
            for name in event.nodes:
                self.record_fault(kind, event.fault, name, now)
            if not event.nodes:
                tracker = paused_or_failed(state.kinds[kind].failures, event.fault.error, now)
                self._track(kind, tracker, now)
        else:
            self._journal.note(f"Lost job {allocation.job_id}: {event.why}.", logging.WARNING)

    def _lose(
        self, node: Node, job_id: str | None, cause: Literal["node", "job"], now: float
    ) -> None:
        """An agent that has just ended on the node was the first sign of this, and no crash."""
        losses = self._state.losses
        earlier = [loss for loss in losses if loss.node == node.key and loss.cause == "agent"]
        workers = (*node.workers.values(), *(w for loss in earlier for w in loss.workers))
        losses[:] = [loss for loss in losses if loss not in earlier]
        losses.append(Loss(node.key, job_id, workers, cause, now))

    def _job_failed(self, event: events.JobFailed) -> None:
        losses = self._state.losses
        for index, loss in enumerate(losses):
            if loss.node.allocation == event.allocation:
                losses[index] = replace(loss, cause="memory" if event.out_of_memory else "failure")

    def remove_workers(self, names: Sequence[str], fault: Fault | None, now: float) -> list[Worker]:
        """Returns those that were not meant to end."""
        found = list(filter(None, map(self._ledger.find, names)))
        self._ledger.unbook(names)
        for name in names:
            self._state.drain_failures.pop(name, None)
        unasked = [worker for _, worker in found if worker.state != "stopping"]
        for kind in {worker.kind for worker in unasked}:
            if fault:
                self.record_fault(kind, fault, found[0][0].name, now)
        return unasked

    def _agent_ended(self, event: events.AgentEnded, now: float) -> None:
        state, key = self._state, event.node
        workers = tuple(worker for _, worker in filter(None, map(self._ledger.find, event.workers)))
        unasked = self.remove_workers(event.workers, event.fault, now)
        if event.fault or not workers:
            return
        job_id = self._ledger.allocations[key.allocation].job_id
        state.losses.append(Loss(key, job_id, workers, "agent", now))
        for kind in {worker.kind for worker in unasked}:
            # Its job may be ending, which the lease or Slurm will say in a moment.
            tracker = with_backoff(state.kinds[kind].failures, key.name, now, QUERY_SOONEST)
            state.amend_kind(kind, failures=tracker)

    def _track(self, kind: str, tracker: FailureTracker, now: float = 0) -> None:
        """Store the kind's new failure tracker, and tell the user what has changed."""
        before = self._state.kinds[kind].failures
        if tracker is before:
            return
        self._state.amend_kind(kind, failures=tracker)
        if before.error:
            return
        if tracker.error:
            self._journal.note(f"Kind {kind!r} has failed. {tracker.error}", logging.ERROR)
        elif tracker.pauses > before.pauses:
            text = f"Kind {kind!r} will try again in {tracker.paused_until - now:.0f} s."
            self._journal.note(f"{text} {tracker.last}", logging.WARNING)
        else:
            for node in tracker.avoided(now) - before.avoided(now):
                self._journal.warn(f"Kind {kind!r} avoids {node} from now on. {tracker.last}")


_OF_AN_ALLOCATION = (
    events.JobQueued,
    events.JobRefused,
    events.JobGranted,
    events.JobRetimed,
    events.JobGotNotice,
    events.JobEnded,
)
