"""Carry out the planner's actions: call the backends, and record in the state that it was done.

Where it can, an action calls first and records afterwards. If the call raises, the state is as it
was, and the planner decides the same again.
"""

import logging
from dataclasses import replace

from ..dask_internals.workload import Workload
from ..errors import LaunchError
from ..model import actions, events
from ..model.actions import Action
from ..model.failures import Fault
from ..model.kinds import Kind
from ..model.ledger import Held, Node, Stage
from ..model.sizes import count
from ..model.state import PoolState
from ..model.tunables import VACANCIES_HOLD
from ..planning.diagnostics import review_request
from ..planning.walltime import Margins
from .backends import Backends
from .journal import Journal
from .sizer import Sizer
from .state import StateUpdater


class Executor:
    """Performs one action at a time. An event goes to whoever keeps what it is about."""

    def __init__(
        self,
        state: PoolState,
        updater: StateUpdater,
        journal: Journal,
        backends: Backends,
        work: Workload,
    ) -> None:
        self.margins = Margins()  # the latest round's
        self._state, self._ledger, self._updater = state, state.ledger, updater
        self._journal, self._work = journal, work
        self.sizer = Sizer(state, updater, journal, backends.agents, work)
        self._jobs, self._agents, self._preflight = (
            backends.jobs,
            backends.agents,
            backends.preflight,
        )

    def perform(self, action: Action, now: float) -> None:
        state, ledger, agents, work = self._state, self._ledger, self._agents, self._work
        match action:
            case actions.RunPreflight(kind):
                self._preflight.start(kind)
                state.amend_kind(kind.name, needs_preflight=False)
            case actions.SubmitJob():
                self._submit(action, now)
            case actions.ReadVacancies(kind):
                offer = state.kinds[kind.name].offer
                self._preflight.read_vacancies(kind, offer.names if offer else frozenset(), now)
                state.amend_kind(kind.name, vacancies_asked_at=now)
            case actions.Split():
                self._split(action, now)
            case actions.MarkOversized(allocation, since):
                ledger.amend(allocation, oversized_since=since)
            case actions.MarkStage(allocation, stage):
                ledger.amend(allocation, stage=stage)
            case actions.Refuse(allocation, functions):
                work.refuse(
                    [w for node in ledger.nodes_of(allocation) for w in node.workers], functions
                )
                ledger.amend(allocation, refuses=functions)
            case actions.QuerySlurm():
                self._jobs.query_soon(0)
            case actions.StartEarlyAgents(allocation):
                state.early_agents.add(allocation)  # one that fails now is started again later
                held, nodes = state.ready[allocation]
                for node in nodes if held.request else ():
                    assert held.request
                    self._start_agent(held, node, held.request.kind, early=False)
            case actions.StartAgent(key, kind):
                self._start_agent(ledger.held(key.allocation), ledger.nodes[key], kind, early=True)
                ledger.note_agent(key, kind)
            case actions.StopAgent(key, kind):
                agents.stop_agent(key, kind)
                ledger.note_agent(key, kind, there=False)
            case actions.AbortAgent():
                self._abort_agent(action, now)
            case actions.RetimeAgents(allocation):
                agents.retime(ledger.nodes_of(allocation), ledger.held(allocation).ends_at)
                state.retimed.remove(allocation)
            case actions.StartWorkers():
                self._start_workers(action, now)
            case actions.Drain():
                self._drain(action, now)
            case actions.StopWorker():
                self._stop_worker(action, now)
            case actions.RemoveWorkers(names, cause):
                work.remove_workers(names, cause)
            case actions.MarkIdle(allocation, since):
                ledger.amend(allocation, idle_since=since)
            case actions.Release():
                self._release(action)
            case actions.CleanUp(loss):
                work.remove_workers(loss.names, str(loss), suspect=loss.cause == "agent")
                if loss.cause != "agent":
                    agents.leave(loss.node)
                loss.cleaned = True
            case actions.CloseLoss():
                self._close_loss(action, now)
            case actions.FailTasks(kind_name, error, spare_general):
                work.fail(kind_name, error, spare_general)
            case actions.FailTask(key, error):
                work.fail_task(key, error)
            case events.WorkerCrashed() | events.TasksRunning():
                work.hear(action)
            case events.LoanAsked():
                if drain := self.sizer.lend(action):
                    self.perform(drain, now)
            case events.LoanRepaid() | events.TasksRerun() | events.Used():
                self.sizer.record(action)
            case _:
                self._updater.apply(action, now)

    def _submit(self, action: actions.SubmitJob, now: float) -> None:
        allocation = self._ledger.add_pending(action.request, now).id
        try:
            self._jobs.submit(allocation, action.request)
        except Exception:
            self._updater.remove_allocation(allocation)
            raise
        if action.vacancy:
            known = self._state.kinds[action.request.kind.name].vacancies
            free = list(known.free)
            free.remove(action.vacancy)
            self._state.amend_kind(
                action.request.kind.name, vacancies=replace(known, free=tuple(free))
            )
        for notice in review_request(self._state, action):
            self._updater.apply(notice, now)

    def _split(self, action: actions.Split, now: float) -> None:
        job = self._ledger.allocations[action.allocation]
        assert job.request
        name = job.request.kind.name
        self._jobs.release(job.id)
        self._updater.remove_allocation(job.id)
        known = self._state.kinds[name].vacancies
        vacancies = known if action.fit else replace(known, free=())
        self._state.amend_kind(name, split_until=now + VACANCIES_HOLD, vacancies=vacancies)
        self._journal.note(f"Job {job.job_id} has to wait, so smaller ones replace it.")

    def _start_agent(self, held: Held, node: Node, kind: Kind, early: bool) -> None:
        workers = min(node.capacity.holds(kind.size), self._state.kinds[kind.name].expected)
        self._agents.start_agent(held, node, kind, workers, early)

    def _start_workers(self, action: actions.StartWorkers, now: float) -> None:
        ledger, key = self._ledger, action.node
        workers = ledger.book(key, action.kind, action.number, now)
        try:
            held, node = ledger.held(key.allocation), ledger.nodes[key]
            if held.refuses:
                self._work.refuse([worker.name for worker in workers], held.refuses)
            self._agents.start_workers(held, node, action.kind, workers)
        except Exception:
            ledger.unbook(worker.name for worker in workers)
            raise

    def _drain(self, action: actions.Drain, now: float) -> None:
        ledger, ending = self._ledger, self._state.ending
        for node, worker in list(filter(None, map(ledger.find, action.workers))):
            held = ledger.held(node.allocation)
            if held.has_notice:
                self._work.explain([worker.name], f"Job {held.job_id} ended")
            elif worker.name in ending:
                self._work.explain([worker.name], f"The agent on {node.name} ended")
            urgent = held.stage == Stage.CLOSING or worker.name in ending
            self._work.drain(
                worker.name, action.at_once, now if urgent else self.margins.drain_at(held)
            )
        ledger.move(action.workers, "stopping" if action.at_once else "draining", now)
        ending.difference_update(action.workers)

    def _stop_worker(self, action: actions.StopWorker, now: float) -> None:
        if found := self._ledger.find(action.worker):
            node, worker = found
            self._agents.stop_worker(node.key, worker.name)
            if worker.state != "stopping":
                self._ledger.move([worker.name], "stopping", now)
            if action.fault:
                self._journal.warn(f"Replacing worker {worker.name}. {action.fault.error}")
                self._updater.record_fault(worker.kind, action.fault, node.name, now)
        self._state.drained.discard(action.worker)

    def _abort_agent(self, action: actions.AbortAgent, now: float) -> None:
        self._work.remove_workers(action.workers, f"The agent on {action.node.name} was stuck")
        output, fault = self._agents.stop_agent(action.node, action.kind), action.fault
        if fault:
            fault = replace(fault, error=LaunchError(f"{fault.error}\n{output}".strip()))
        self._updater.remove_workers(action.workers, fault, now)

    def _release(self, action: actions.Release) -> None:
        state, number = self._state, action.allocation
        nodes = state.ready[number][1] if number in state.ready else self._ledger.nodes_of(number)
        workers = [name for node in nodes for name in node.workers]
        job_id = (allocation := self._ledger.allocations.get(number)) and allocation.job_id
        self._jobs.release(number)  # first, since it is what costs money
        self._work.remove_workers(workers, f"Job {job_id} ended", at_walltime=action.at_walltime)
        for node in nodes:
            self._agents.leave(node.key)
        self._updater.remove_allocation(number)
        if action.at_walltime:
            text = f"Job {job_id} reached its walltime, with {count(len(workers), 'worker')} left."
            self._journal.note(text, logging.WARNING if workers else logging.INFO)
        elif job_id:
            self._journal.note(f"Released job {job_id}.")

    def _close_loss(self, action: actions.CloseLoss, now: float) -> None:
        loss = action.loss
        if action.blame:
            self._work.blame(loss.names, str(loss))
        self._state.losses.remove(loss)
        if action.blame and loss.workers:
            text = f"{loss}, with {count(len(loss.workers), 'worker')}."
            self._journal.note(text, logging.WARNING)
            # A worker that joins resets the count, so only agents that die as they start add up.
            for kind in {worker.kind for worker in loss.workers if worker.state != "stopping"}:
                self._updater.record_fault(kind, Fault(LaunchError(text)), loss.node.name, now)
