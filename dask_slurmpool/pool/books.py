"""Enter events in the ledger, and tell the edges what follows from them."""

import logging
import random
from dataclasses import dataclass, replace

from ..errors import JobRefusedError, SlurmPoolError
from ..launch.agents import Agents
from ..planning import events, offers, tunables
from ..planning.adapting import HighWater
from ..planning.ledger import Held, Ledger, Node, NodeKey, Pending
from ..planning.setbacks import Fault, Setbacks
from ..planning.sizes import count
from ..planning.wishes import Standing
from ..scheduling.workload import Workload
from .clerk import Clerk
from .journal import Journal
from .open_files import OpenFiles
from .surveys import Surveys


@dataclass(frozen=True)
class Edges:
    """All that the loop touches outside itself. No call to them waits."""

    clerk: Clerk
    surveys: Surveys
    agents: Agents
    work: Workload
    files: OpenFiles


class Books:
    def __init__(self, edges: Edges, journal: Journal, exclusive: bool) -> None:
        self.ledger = Ledger()
        self.standings: dict[str, Standing] = {}
        self.queue_wait = 0.0  # of the last job granted
        self.used_at = 0.0
        self._foreseen: dict[int, list[Node]] = {}  # of pending allocations, with agents on them
        self._edges, self._journal, self._exclusive = edges, journal, exclusive

    def enter(self, event: events.Event, now: float) -> None:
        ledger = self.ledger
        match event:
            case events.KindAdded(kind):
                self.standings[kind.name] = Standing(kind)
                self._edges.surveys.start(kind)
            case events.Wished():
                self._wish(event, now)
            case events.Surveyed():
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
            case events.Foreseen(grant) if grant.allocation in ledger.allocations:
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
            case events.Joined(name) if (found := ledger.find(name)) and found[
                1
            ].state == "starting":
                ledger.move([name], "running", now)
                self.standings[found[1].kind].setbacks.succeeded(found[0].name)
            case events.Left(name) if (found := ledger.find(name)) and found[1].state == "running":
                ledger.move([name], "starting", now)
            case events.Drained(name) if found := ledger.find(name):
                ledger.move([name], "stopping", now)
                self._edges.agents.stop(found[0].key, name)
            case events.Died(address, suspects):
                self._edges.work.judge(address, suspects)
            case events.Gone():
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

    def _wish(self, event: events.Wished, now: float) -> None:
        self.used_at = now
        for standing in (self.standings[name] for name in event.kinds):
            if event.wish is not None:
                standing.wish = event.wish
            else:
                standing.wish = self.ledger.holdings().live(standing.kind.name)
            standing.lapsed, standing.high_water = False, HighWater()
            if standing.setbacks.failure and event.wish:
                standing.setbacks, standing.offer = Setbacks(), None
                self._edges.surveys.start(standing.kind)

    def _survey(self, event: events.Surveyed) -> None:
        standing = self.standings[event.kind]
        try:
            if isinstance(event.result, SlurmPoolError):
                raise event.result
            standing.offer = offers.offer(standing.kind, event.result, self._exclusive)
        except SlurmPoolError as error:
            self._fail(standing, error)

    def _refuse(self, allocation: int, error: SlurmPoolError, now: float) -> None:
        request = self.ledger.allocations[allocation].request
        assert request
        standing = self.standings[request.kind.name]
        if standing.setbacks.last and request.exclude & standing.setbacks.avoided(now):
            error = standing.setbacks.last  # there is no node left but those where it failed
        self._fail(standing, error)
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
        standing = self.standings[kind.name]
        for node in nodes:
            if not offers.suits(kind, node.capacity, node.gpu_type):
                error = offers.granted_too_little(kind, node)
                self._set_back(standing, Fault(error, of_kind=True, lasting=True), node.name, now)
            elif standing.offer and self._exclusive:
                expected = offers.expectation(kind, node.capacity)
                standing.offer = replace(standing.offer, expected=expected, guessed=False)

    def _end(self, event: events.Ended, now: float) -> None:
        allocation = self.ledger.allocations[event.allocation]
        if allocation.request is None and isinstance(allocation, Pending):
            error = JobRefusedError(f"job_id={allocation.job_id} cannot be used: {event.why}.")
            for standing in self.standings.values():
                self._fail(standing, error)
        elif event.fault and allocation.request:
            standing = self.standings[allocation.request.kind.name]
            for node in event.nodes:
                self._set_back(standing, event.fault, node, now)
            if not event.nodes:
                self._fail(standing, event.fault.error)
        else:
            self._journal.warn(f"Lost job {allocation.job_id}: {event.why}.")
        self.release(event.allocation)

    def _bury(self, event: events.Gone, now: float) -> None:
        found = list(filter(None, map(self.ledger.find, event.workers)))
        self.ledger.unbook(event.workers)
        if event.with_agent:
            self._edges.work.forget(event.workers)
        wanted = [(node, worker) for node, worker in found if worker.state != "stopping"]
        for name, kind in {(node.name, worker.kind) for node, worker in wanted}:
            standing = self.standings[kind]
            if event.fault:
                self._set_back(standing, event.fault, name, now)
            elif event.with_agent:
                # Its job may be ending, which the lease or Slurm will say in a moment.
                standing.setbacks.rest(name, now + tunables.QUERY_SOONEST)
        if event.with_agent and wanted:
            self._edges.clerk.query_soon(0)
            lost = f"The agent on {wanted[0][0].name} ended, with {count(len(wanted), 'worker')}."
            self._journal.note(lost)

    def _set_back(self, standing: Standing, fault: Fault, node: str, now: float) -> None:
        setbacks, kind = standing.setbacks, standing.kind.name
        others = [other.census for other in self.ledger.nodes.values() if other.name != node]
        good = sum(bool(census[kind, "running"]) for census in others)
        trying = sum(bool(census[kind, "starting"]) for census in others)
        avoided, failed = node in setbacks.avoided(now), setbacks.failure
        setbacks.record(fault, node, now, good, trying, random.random())
        if setbacks.failure and not failed:
            self._announce(standing)
        elif not failed and not avoided and node in setbacks.avoided(now):
            self._journal.warn(f"Kind {kind!r} avoids {node} from now on. {fault.error}")

    def _fail(self, standing: Standing, error: SlurmPoolError) -> None:
        if standing.setbacks.failure is None:
            standing.setbacks.failure = error
            self._announce(standing)

    def _announce(self, standing: Standing) -> None:
        text = f"Kind {standing.kind.name!r} has failed. {standing.setbacks.failure}"
        self._journal.note(text, logging.ERROR)

    def _drop_node(self, key: NodeKey, at_walltime: bool = False) -> None:
        self._edges.work.forget(list(self.ledger.remove_node(key).workers), at_walltime)
        self._edges.agents.leave(key)

    def _job(self, allocation: int) -> str | None:
        return self.ledger.allocations[allocation].job_id
