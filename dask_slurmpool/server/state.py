"""Enter events in the ledger, and tell the edges what follows from them."""

import logging
import random
from dataclasses import dataclass, replace

from ..dask_internals.workload import Workload
from ..errors import JobRefusedError, SlurmPoolError
from ..launch.agents import Agents
from ..model import events, tunables
from ..model.failures import Fault
from ..model.ledger import Held, Ledger, Node, NodeKey, Pending
from ..model.sizes import count
from ..planning import offers
from ..planning.adapting import HighWater
from ..planning.failures import FailureTracker
from ..planning.targets import KindState
from .jobs import JobManager
from .journal import Journal
from .open_files import OpenFiles
from .preflight import Preflight


@dataclass(frozen=True)
class Backends:
    """All that the loop touches outside itself. No call to them waits."""

    clerk: JobManager
    preflight: Preflight
    agents: Agents
    work: Workload
    files: OpenFiles


class PoolState:
    def __init__(self, edges: Backends, journal: Journal, exclusive: bool) -> None:
        self.ledger = Ledger()
        self.kind_states: dict[str, KindState] = {}
        self.queue_wait = 0.0  # of the last job granted
        self.used_at = 0.0
        self._foreseen: dict[int, list[Node]] = {}  # of pending allocations, with agents on them
        self._edges, self._journal, self._exclusive = edges, journal, exclusive

    def enter(self, event: events.Event, now: float) -> None:
        ledger = self.ledger
        match event:
            case events.KindAdded(kind):
                self.kind_states[kind.name] = KindState(kind)
                self._edges.preflight.start(kind)
            case events.TargetSet():
                self._wish(event, now)
            case events.PreflightDone():
                self._survey(event)
            case events.Queued(allocation) if isinstance(
                ledger.allocations.get(allocation), Pending
            ):
                changes = {
                    name: value for name, value in vars(event).items() if name != "allocation"
                }
                ledger.amend(allocation, **changes)
            case events.Refused(allocation, error) if allocation in ledger.allocations:
                self._refuse(allocation, error, now)
            case events.Granted(allocation) if allocation in ledger.allocations:
                self._grant(event, now)
            case events.NodesReady(grant) if grant.allocation in ledger.allocations:
                self._foresee(grant)
            case events.Retimed(allocation, ends_at) if allocation in ledger.allocations:
                ledger.amend(allocation, ends_at=ends_at)
                self._edges.agents.retime(ledger.nodes_of(allocation), ends_at)
            case events.Ended(allocation) if allocation in ledger.allocations:
                self._end(event, now)
            case events.NodeLost(key, why) if key in ledger.nodes:
                self._journal.warn(f"Lost {key.name} (job {self._job(key.allocation)}): {why}.")
                self._drop_node(key)
                if not ledger.nodes_of(key.allocation):
                    self.release(key.allocation)
            case events.WorkerJoined(name) if (found := ledger.find(name)) and found[
                1
            ].state == "starting":
                ledger.move([name], "running", now)
                self.kind_states[found[1].kind].failures.succeeded(found[0].name)
            case events.WorkerDisconnected(name) if (found := ledger.find(name)) and found[
                1
            ].state == "running":
                ledger.move([name], "starting", now)
            case events.WorkerDrained(name) if found := ledger.find(name):
                ledger.move([name], "stopping", now)
                self._edges.agents.stop(found[0].key, name)
            case events.WorkerCrashed(address, suspects):
                self._edges.work.judge(address, suspects)
            case events.WorkerRemoved():
                self._bury(event, now)
            case events.Notice(text):
                self._journal.warn(text)

    def release(self, allocation: int, at_walltime: bool = False) -> None:
        for node in self.ledger.nodes_of(allocation):
            self._drop_node(node.key, at_walltime)
        for node in self._foreseen.pop(allocation, ()):
            self._edges.agents.leave(node.key)
        del self.ledger.allocations[allocation]
        self._edges.clerk.release(allocation)

    def _wish(self, event: events.TargetSet, now: float) -> None:
        self.used_at = now
        for kind_state in (self.kind_states[name] for name in event.kinds):
            if event.wish is not None:
                kind_state.wish = event.wish
            else:
                kind_state.wish = self.ledger.holdings().live(kind_state.kind.name)
            kind_state.lapsed, kind_state.high_water = False, HighWater()
            if kind_state.failures.failure and event.wish:
                kind_state.failures, kind_state.offer = FailureTracker(), None
                self._edges.preflight.start(kind_state.kind)

    def _survey(self, event: events.PreflightDone) -> None:
        kind_state = self.kind_states[event.kind]
        try:
            if isinstance(event.result, SlurmPoolError):
                raise event.result
            kind_state.offer = offers.offer(kind_state.kind, event.result, self._exclusive)
        except SlurmPoolError as error:
            self._fail(kind_state, error)

    def _refuse(self, allocation: int, error: SlurmPoolError, now: float) -> None:
        request = self.ledger.allocations[allocation].request
        assert request
        kind_state = self.kind_states[request.kind.name]
        if kind_state.failures.last and request.exclude & kind_state.failures.avoided(now):
            error = kind_state.failures.last  # there is no node left but those where it failed
        self._fail(kind_state, error)
        self.release(allocation)

    def _as_held(self, grant: events.Granted) -> tuple[Held, list[Node]]:
        number, request = grant.allocation, self.ledger.allocations[grant.allocation].request
        nodes = [
            replace(node, capacity=offers.usable(node.capacity), allocation=number)
            for node in grant.nodes
        ]
        names = tuple(node.name for node in nodes)
        return Held(number, request, grant.job_id, names, grant.walltime, grant.ends_at), nodes

    def _foresee(self, grant: events.Granted) -> None:
        """Agents import while the lease is on its way. One that fails now is simply tried again."""
        held, nodes = self._as_held(grant)
        assert held.request
        self._foreseen[held.id] = nodes
        for node in nodes:
            self._edges.agents.warm(held, node, held.request.kind)

    def _grant(self, event: events.Granted, now: float) -> None:
        pending = self.ledger.allocations[event.allocation]
        assert isinstance(pending, Pending)
        held, nodes = self._as_held(event)
        self.ledger.enter(held, nodes)
        for node in self._foreseen.pop(held.id, ()):
            assert held.request
            self.ledger.note_agent(node.key, held.request.kind)
        self._journal.note(f"Job {held.job_id} holds {', '.join(held.nodes)}.")
        if pending.request is None:
            return
        self.queue_wait, kind = now - pending.asked_at, pending.request.kind
        kind_state = self.kind_states[kind.name]
        for node in nodes:
            if not offers.suits(kind, node.capacity, node.gpu_type):
                error = offers.granted_too_little(kind, node)
                self._set_back(kind_state, Fault(error, of_kind=True, lasting=True), node.name, now)
            elif kind_state.offer and self._exclusive:
                expected = offers.expectation(kind, node.capacity)
                kind_state.offer = replace(kind_state.offer, expected=expected, guessed=False)

    def _end(self, event: events.Ended, now: float) -> None:
        allocation = self.ledger.allocations[event.allocation]
        if allocation.request is None and isinstance(allocation, Pending):
            error = JobRefusedError(f"job_id={allocation.job_id} cannot be used: {event.why}.")
            for kind_state in self.kind_states.values():
                self._fail(kind_state, error)
        elif event.fault and allocation.request:
            kind_state = self.kind_states[allocation.request.kind.name]
            for node in event.nodes:
                self._set_back(kind_state, event.fault, node, now)
            if not event.nodes:
                self._fail(kind_state, event.fault.error)
        else:
            self._journal.warn(f"Lost job {allocation.job_id}: {event.why}.")
        self.release(event.allocation)

    def _bury(self, event: events.WorkerRemoved, now: float) -> None:
        found = list(filter(None, map(self.ledger.find, event.workers)))
        self.ledger.unbook(event.workers)
        if event.with_agent:
            self._edges.work.forget(event.workers)
        wanted = [(node, worker) for node, worker in found if worker.state != "stopping"]
        for name, kind in {(node.name, worker.kind) for node, worker in wanted}:
            kind_state = self.kind_states[kind]
            if event.fault:
                self._set_back(kind_state, event.fault, name, now)
            elif event.with_agent:
                # Its job may be ending, which the lease or Slurm will say in a moment.
                kind_state.failures.rest(name, now + tunables.QUERY_SOONEST)
        if event.with_agent and wanted:
            self._edges.clerk.query_soon(0)
            lost = f"The agent on {wanted[0][0].name} ended, with {count(len(wanted), 'worker')}."
            self._journal.note(lost)

    def _set_back(self, kind_state: KindState, fault: Fault, node: str, now: float) -> None:
        failures, kind = kind_state.failures, kind_state.kind.name
        others = [other.census for other in self.ledger.nodes.values() if other.name != node]
        good = sum(bool(census[kind, "running"]) for census in others)
        trying = sum(bool(census[kind, "starting"]) for census in others)
        avoided, failed = node in failures.avoided(now), failures.failure
        failures.record(fault, node, now, good, trying, random.random())
        if failures.failure and not failed:
            self._announce(kind_state)
        elif not failed and not avoided and node in failures.avoided(now):
            self._journal.warn(f"Kind {kind!r} avoids {node} from now on. {fault.error}")

    def _fail(self, kind_state: KindState, error: SlurmPoolError) -> None:
        if kind_state.failures.failure is None:
            kind_state.failures.failure = error
            self._announce(kind_state)

    def _announce(self, kind_state: KindState) -> None:
        text = f"Kind {kind_state.kind.name!r} has failed. {kind_state.failures.failure}"
        self._journal.note(text, logging.ERROR)

    def _drop_node(self, key: NodeKey, at_walltime: bool = False) -> None:
        self._edges.work.forget(list(self.ledger.remove_node(key).workers), at_walltime)
        self._edges.agents.leave(key)

    def _job(self, allocation: int) -> str | None:
        return self.ledger.allocations[allocation].job_id
