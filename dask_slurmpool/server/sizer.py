"""The reconciler's part in giving each task the worker that it needs."""

from collections.abc import Container

from ..dask_internals.workload import Workload
from ..errors import SlurmPoolError
from ..launch.agents import Agents
from ..model import actions, events
from ..model.kinds import kind_name
from ..model.routes import Rerun
from ..model.state import PoolState
from ..model.targets import NOTHING
from ..planning import memory, sizing
from ..planning.routing import routes
from ..tasks import Yielder
from .inbox import Inbox
from .journal import Journal
from .state import StateUpdater


class Sizer:
    """Makes kinds for the sizes that tasks ask for, and answers workers that want more memory."""

    def __init__(
        self,
        state: PoolState,
        updater: StateUpdater,
        journal: Journal,
        agents: Agents,
        work: Workload,
    ) -> None:
        self._state, self._updater, self._journal = state, updater, journal
        self._agents, self._work = agents, work
        self._told: set[object] = set()

    async def route(self, inbox: Inbox, blocked: Container[str], now: float) -> None:
        """Tell the scheduler where tasks may go. `blocked` kinds can get no more workers."""
        state, router, pause = self._state, self._work.router, Yielder()
        router.set_routes(routes(state, state.ledger.holdings(), blocked))
        asked = router.rerouting.unresolved()
        for needs in asked if asked and not self._may_yet_be_declared() else ():
            choice = sizing.choose(needs, router.rerouting.sizes, state, state.targets.kinds)
            if isinstance(choice, SlurmPoolError):
                await router.rerouting.resolve(needs, choice, pause)
            elif choice:
                if choice.kind.name not in state.kinds:
                    inbox.add_size(choice.kind)
                    self._updater.follow(inbox.targets, now)
                    router.set_routes(routes(state, state.ledger.holdings(), blocked))
                await router.rerouting.resolve(needs, choice.needs, pause)
            await pause()

    def plan_rerun(self, worker: str) -> Rerun | None:
        kind, found = (
            self._state.targets.kinds.get(kind_name(worker)),
            self._state.ledger.find(worker),
        )
        loan = found[1].loan if found else 0
        return memory.rerun_after(kind, loan, self._state) if kind else None

    def lend(self, asked: events.LoanAsked) -> actions.Drain | None:
        """Returns the drain that saves the results of a worker that is refused."""
        if (found := self._state.ledger.find(asked.worker)) is None:
            return None
        node, worker = found
        if (loan := memory.loan_for(asked, node, worker, self._state)) is not None:
            self._state.ledger.lend(worker.name, loan)
            self._agents.lend(node.key, worker.name, loan, hand_over=False)
            if not worker.loan:
                self._journal.accounts.add_loan(worker.kind)
                self._tell_once(worker.kind)
            return None
        moved = self._work.router.reruns.take_from(worker.name, asked.tasks, asked.stuck)
        # A worker that has never run a task is too small to start in, and must count as a crash.
        hand_over = moved or (asked.stuck and bool(asked.tasks))
        hand_over &= worker.state != "stopping" and not self._work.load(worker.name).pinned
        self._agents.lend(node.key, worker.name, worker.loan, hand_over)
        return actions.Drain((worker.name,)) if hand_over else None

    def record(self, event: events.LoanRepaid | events.TasksRerun | events.Used) -> None:
        match event:
            case events.LoanRepaid(name, loan) if found := self._state.ledger.find(name):
                self._state.ledger.lend(name, min(loan, found[1].loan))
            case events.TasksRerun(kind, tasks):
                self._journal.accounts.add_retries(kind, tasks)
                self._tell_once(kind)
            case events.Used():
                self._journal.accounts.add_use(event)

    def _tell_once(self, kind: str) -> None:
        notice = memory.outgrown(self._state.targets.kinds[kind])
        if notice.topic not in self._told:
            self._told.add(notice.topic)
            self._journal.warn(notice.text, notice.topic)

    def _may_yet_be_declared(self) -> bool:
        """A prologue can give workers a resource named like a size, which shows as one joins."""
        state = self._state
        if not state.config.hidden_resources or any(
            k.failures.has_run for k in state.kinds.values()
        ):
            return False
        return any(
            (bounds.minimum != NOTHING if (bounds := state.targets.adapt(name)) else target.workers)
            and not state.kinds[name].failures.error
            for name, target in state.targets.by_kind.items()
        )
