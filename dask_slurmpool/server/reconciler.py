"""The recovery loop: observe, plan, act. It alone changes the ledger; events only wake it."""

import asyncio
import contextlib
import logging
import math
from collections import deque
from collections.abc import Sequence

from ..errors import LaunchError, SlurmPoolError
from ..model import actions, tunables
from ..model.actions import Action, Stuck
from ..model.events import Event
from ..model.failures import Fault
from ..model.kinds import Kind
from ..model.ledger import Holdings
from ..model.sizes import count
from ..model.snapshot import Snapshot
from ..model.targets import Adapt, WorkerTargets
from ..planning.offers import suits
from ..planning.plan import plan
from ..planning.targets import files_for, ration, shares, wants
from ..planning.walltime import Margins, lapsing_kinds
from ..settings.cluster import Settings
from ..tasks import Breath
from .journal import Journal
from .state import Backends, PoolState
from .status import Outlook


class Inbox:
    """Events on their way to the loop. Any thread may post one."""

    def __init__(self) -> None:
        self.events: deque[Event] = deque()
        self.woken = asyncio.Event()
        self.loop: asyncio.AbstractEventLoop | None = None

    def post(self, event: Event) -> None:
        self.events.append(event)
        self.wake()

    def wake(self) -> None:
        if self.loop and not self.woken.is_set():
            self.loop.call_soon_threadsafe(self.woken.set)


class Reconciler:
    def __init__(self, settings: Settings, inbox: Inbox, edges: Backends) -> None:
        self._settings, self._inbox, self._edges = settings, inbox, edges
        self.journal = Journal()
        self._state = PoolState(edges, self.journal, settings.exclusive)
        self.outlook = Outlook(settings, self._state.kind_states, self.journal, edges)
        self.snapshot = Snapshot()
        self._watchers: list[asyncio.Future[None]] = []
        self._own: int | None = None  # the allocation of the user's `job_id`
        self._shares: dict[str, int] = {}
        self._stopped = False

    async def run(self) -> None:
        loop = self._inbox.loop = asyncio.get_running_loop()
        if job_id := self._settings.job_id:
            self._own = self._state.ledger.ask(None, loop.time()).id
            self._state.ledger.amend(self._own, job_id=str(job_id))
            self._edges.clerk.borrow(self._own, str(job_id))
        try:
            while True:
                self._inbox.woken.clear()
                watchers, began = list(self._watchers), loop.time()
                await self._round(loop.time())
                self._answer(watchers)
                # However many events come, most of the time is left to the scheduler.
                await asyncio.sleep(min(tunables.TICK, 2 * (loop.time() - began)))
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(tunables.TICK):
                        await self._inbox.woken.wait()
        finally:
            self._stopped = True
            self._edges.files.claim(0)
            self._answer(list(self._watchers))
            self.journal.meter(Holdings(), loop.time())
            self.snapshot = self.outlook.snapshot(Holdings(), [], loop.time())

    async def next_round(self, at_once: bool) -> None:
        """Return after a round that has seen all that was posted before this call."""
        if not self._stopped:
            self._watchers.append(watcher := asyncio.get_running_loop().create_future())
            if at_once:
                self._inbox.wake()
            await watcher
        if self._stopped:
            raise SlurmPoolError("The cluster is closed.")

    def _answer(self, watchers: Sequence[asyncio.Future[None]]) -> None:
        del self._watchers[: len(watchers)]
        for watcher in watchers:
            if not watcher.done():
                watcher.set_result(None)

    async def _round(self, now: float) -> None:
        books, settings, breath = self._state, self._settings, Breath()
        for _ in range(len(self._inbox.events)):
            books.enter(self._inbox.events.popleft(), now)
            await breath()
        kind_states = books.kind_states
        seen = await self._edges.work.observe(
            {name: kind_state.kind for name, kind_state in kind_states.items()},
            any(isinstance(kind_state.wish, Adapt) for kind_state in kind_states.values()),
        )
        if seen.busy:
            self._edges.clerk.keep_fresh()
        holdings = await self._holdings(breath)
        margins = Margins(
            settings.renew_margin, settings.drain_margin, seen.longest_task, books.queue_wait
        )
        self._review_renewal(holdings, seen.busy, margins, now)
        self._give_up_on_slow_starts(holdings, now)
        wanted = wants(
            list(kind_states.values()),
            holdings,
            seen.demand,
            now,
            max_nodes=settings.max_nodes,
            idle_timeout=settings.idle_timeout,
        )
        wanted = self._ration(wanted)
        await breath()
        stuck, acted = [], False
        for action in plan(
            holdings,
            wanted,
            now,
            margins=margins,
            nodes_per_allocation=settings.nodes_per_allocation,
            load=self._edges.work.load,
        ):
            if isinstance(action, Stuck):
                stuck.append(action)
            else:
                self._act(action, margins, now)
                acted = True
            await breath()
        if acted:
            holdings = await self._holdings(breath)
            self._inbox.wake()  # a release, for one, may allow a request
        self.journal.meter(holdings, now)
        self.outlook.review(holdings, wanted, seen, [] if acted else stuck, now)
        self.snapshot = self.outlook.snapshot(holdings, wanted, now)

    def _ration(self, wanted: Sequence[WorkerTargets]) -> list[WorkerTargets]:
        self._shares = shares(wanted, self._shares, self._edges.files.most)
        self._edges.files.claim(files_for(wanted, self._shares))
        return [ration(want, self._shares[want.kind.name]) for want in wanted]

    async def _holdings(self, breath: Breath) -> Holdings:
        holdings = self._state.ledger.holdings()
        for node in holdings.nodes:
            node.tally()  # each changed node's sums are made here, where others can cut in
            await breath()
        return holdings

    def _act(self, action: Action, margins: Margins, now: float) -> None:
        ledger, edges = self._state.ledger, self._edges
        match action:
            case actions.SubmitJob(request, booked):
                edges.clerk.submit(ledger.ask(request, now).id, request)
                self._warn_of_waste(request.kind, booked)
            case actions.StartWorkers(key, kind, number):
                workers = ledger.book(key, kind, number, now)
                edges.agents.start(ledger.held(key.allocation), ledger.nodes[key], kind, workers)
            case actions.StartAgent(key, kind):
                ledger.note_agent(key, kind)
                held, node = ledger.held(key.allocation), ledger.nodes[key]
                edges.agents.warm(held, node, kind, too_soon=True)
            case actions.StopAgent(key, kind):
                ledger.note_agent(key, kind, there=False)
                edges.agents.cool(key, kind)
            case actions.Drain(names, at_once):
                ledger.move(names, "stopping" if at_once else "draining", now)
                for node, worker in filter(None, map(ledger.find, names)):
                    deadline = margins.drain_at(ledger.held(node.allocation))
                    edges.work.drain(worker.name, at_once, deadline)
            case actions.MarkIdle(allocation, since):
                ledger.amend(allocation, idle_since=since)
            case actions.Release(allocation):
                if job_id := ledger.allocations[allocation].job_id:
                    self.journal.note(f"Released job {job_id}.")
                self._state.release(allocation)
            case actions.Expire(allocation):
                workers_left = sum(len(node.workers) for node in ledger.nodes_of(allocation))
                self.journal.note(
                    f"Job {ledger.allocations[allocation].job_id} reached its walltime, with "
                    f"{count(workers_left, 'worker')} left.",
                    logging.WARNING if workers_left else logging.INFO,
                )
                self._state.release(allocation, at_walltime=True)

    def _warn_of_waste(self, kind: Kind, booked: float) -> None:
        ledger, offer = self._state.ledger, self._state.kind_states[kind.name].offer
        if booked < 0.5 and offer and offer.shareable:
            self.journal.warn(
                f"Taking a whole node, of which workers will book {booked:.0%}. This "
                "partition can share nodes: exclusive=False asks for only what is needed.",
                topic="exclusive",
            )
        own = ledger.nodes_of(self._own) if self._own else []
        if own and not any(suits(kind, node.capacity, node.gpu_type) for node in own):
            self.journal.warn(
                f"A worker of kind {kind.name!r} ({kind.size}) does not fit in your job "
                f"{self._settings.job_id} ({own[0].capacity}), so other nodes are asked for."
            )

    def _review_renewal(self, holdings: Holdings, busy: bool, margins: Margins, now: float) -> None:
        books, renew = self._state, self._settings.renew
        if busy:
            books.used_at = now
        lapsing = lapsing_kinds(holdings, margins, now, now - books.used_at if renew else math.inf)
        for name, kind_state in books.kind_states.items():
            before, kind_state.lapsed = (
                kind_state.lapsed,
                kind_state.lapses(name in lapsing, busy, renew),
            )
            if kind_state.lapsed and not before:
                why = "No task has run for a quarter of the walltime" if renew else "renew=False"
                back = "New tasks or scale() bring" if renew else "scale() brings"
                self.journal.warn(
                    f"{why}, so the nodes of kind {name!r} are not renewed. {back} them back."
                )

    def _give_up_on_slow_starts(self, holdings: Holdings, now: float) -> None:
        limit = self._settings.start_timeout
        for node in holdings.nodes:
            for (name, state), since in node.changed_at.items():
                if state in ("starting", "stopping") and now - since > limit:
                    error = LaunchError(
                        f"Workers on {node.name} were still {state} after start_timeout={limit:g}s."
                    )
                    kind = self._state.kind_states[name].kind
                    self._edges.agents.abandon(node.key, kind, Fault(error, lasting=True))
