"""The recovery loop. Each round observes, lets the planner decide, and acts.

It alone changes the pool's state. No call that it makes to a backend waits. An unexpected error
costs one event, one action or one round; the next round plans from what there is, so whatever was
left undone is tried again.
"""

import asyncio
import contextlib
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from ..dask_internals.workload import Workload
from ..debug import debug
from ..errors import SlurmPoolError
from ..model import actions, events, tunables
from ..model.actions import Action
from ..model.events import Event
from ..model.ledger import Holdings
from ..model.snapshot import KindStatus, Snapshot
from ..model.state import PoolConfig, PoolState
from ..model.targets import Observation, WorkerTargets
from ..planning import diagnostics, recovery
from ..planning.plan import plan
from ..planning.shapes import split_waiting
from ..planning.targets import (
    files_for_parts,
    files_needed,
    lapsed_kinds,
    within_file_limit,
    worker_targets,
)
from ..planning.walltime import Margins, review_walltimes
from ..tasks import Yielder, unexpected
from .backends import Backends
from .executor import Executor
from .inbox import Inbox
from .journal import Journal
from .state import StateUpdater


class Reconciler:
    """Keeps the allocations and workers that exist equal to those that are wanted."""

    def __init__(
        self, config: PoolConfig, inbox: Inbox, backends: Backends, work: Workload
    ) -> None:
        self.snapshot = Snapshot()
        self.busy_at = 0.0  # when a task last ran, or waited for a worker that was on its way
        self._inbox, self._backends, self._work = inbox, backends, work
        self._state, self._journal = PoolState(config), Journal()
        self._updater = StateUpdater(self._state, self._journal)
        self._executor = Executor(self._state, self._updater, self._journal, backends, work)
        self._diagnosis = diagnostics.Diagnosis()
        self._wanted: list[WorkerTargets] = []  # in the last round
        self._watchers: list[asyncio.Future[None]] = []
        self._due: dict[str, float] = {}
        self._error: Exception | None = None  # of this round
        self._closed: str | None = None
        next_round = partial(self.next_snapshot, at_once=True)
        work.router.connect(next_round, backends.agents.refresh, self._executor.sizer.plan_rerun)

    async def run(self) -> None:
        """Returns only if rounds keep failing. The pool must then be closed."""
        loop = self._inbox.loop = asyncio.get_running_loop()
        if job_id := self._state.config.job_id:
            existing = self._state.ledger.add_pending(None, loop.time()).id
            self._state.ledger.amend(existing, job_id=str(job_id))
            self._backends.jobs.add_existing(existing, str(job_id))
        sound_at, cause = loop.time(), ""
        try:
            while not cause:
                self._inbox.woken.clear()
                watchers, began, self._error = list(self._watchers), loop.time(), None
                with self._surviving():
                    await self._round(began)
                self._answer(watchers)
                if self._error is None:
                    sound_at = loop.time()
                elif began - sound_at >= tunables.BROKEN_TIMEOUT:
                    cause = f" It kept failing with {self._error!r}."
                    self._journal.note(f"The pool is closing.{cause}", logging.ERROR)
                # However many events come, most of the time is left to the scheduler.
                pause = tunables.TICK if self._error else 2 * (loop.time() - began)
                await asyncio.sleep(min(tunables.TICK, pause))
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(tunables.TICK):
                        await self._inbox.woken.wait()
        finally:
            self._closed = f"The cluster is closed.{cause}"
            self._answer(list(self._watchers))
            for event in self._inbox.events:
                if isinstance(event, events.Used):
                    self._executor.sizer.record(event)
            self._journal.meter(Holdings(), self._state.targets.kinds, loop.time())
            self._publish(Holdings(), {}, Observation({}), loop.time())

    async def next_snapshot(self, at_once: bool) -> Snapshot:
        """From a round that has seen all that was posted before this call."""
        if not self._closed:
            self._watchers.append(watcher := asyncio.get_running_loop().create_future())
            if at_once:
                self._inbox.wake()
            await watcher
        if self._closed:
            raise SlurmPoolError(self._closed)
        return self.snapshot

    def _answer(self, watchers: Sequence[asyncio.Future[None]]) -> None:
        del self._watchers[: len(watchers)]
        for watcher in watchers:
            if not watcher.done():
                watcher.set_result(None)

    async def _round(self, now: float) -> None:
        state, inbox, pause = self._state, self._inbox, Yielder()
        if inbox.targets is not state.targets:
            asyncio.get_running_loop().call_later(1.1 * tunables.TARGETS_SETTLE, inbox.wake)
        self._updater.follow(inbox.targets, now)
        await self._perform([inbox.events.popleft() for _ in range(len(inbox.events))], now, pause)
        await self._recover(now, pause)
        await self._executor.sizer.route(inbox, self._diagnosis.blocked, now)
        kinds = state.targets.kinds
        seen = await self._work.observe(kinds, any(map(state.targets.adapt, kinds)))
        if seen.ran:
            state.used_at = now
            self._backends.jobs.keep_fresh()
        self._updater.note_use(seen, now)
        margins = self._executor.margins = Margins.of(state, seen)
        await self._perform(list(review_walltimes(state, seen, margins, now)), now, pause)
        holdings = await self._holdings(pause)
        wanted = self._worker_targets(holdings, seen, now)
        await pause()
        stuck, acted = [], False
        for step in plan(
            holdings,
            wanted,
            now,
            longest_task=seen.longest_task,
            nodes_per_allocation=state.config.nodes_per_allocation,
            load=self._work.load,
        ):
            if isinstance(step, actions.Stuck):
                stuck.append(step)
            else:
                acted |= await self._perform([step], now, pause)
        state.crowded = bool(stuck)
        if acted:
            holdings, stuck = await self._holdings(pause), []
            inbox.wake()  # a release, for one, may allow a request
        self._journal.meter(holdings, kinds, now)
        review = diagnostics.Diagnostics(state, holdings, wanted, seen, self._diagnosis, now)
        found = self._diagnosis = review.run(stuck, self._backends.files.limit)
        await self._perform(found.actions, now, pause)
        status = {
            w.kind.name: diagnostics.kind_status(
                w, state, holdings, found, seen.demand[w.kind.name].tasks, now
            )
            for w in wanted
        }
        coming = holdings.pending or any(kind.starting for kind in status.values())
        if seen.ran or (coming and any(demand.tasks for demand in seen.demand.values())):
            self.busy_at = now
        self._publish(holdings, status, seen, now)

    async def _recover(self, now: float, pause: Yielder) -> None:
        state, jobs, work = self._state, self._backends.jobs, self._work
        state.connectivity = replace(state.connectivity, slurm_heard_at=jobs.heard_at)
        if self._is_due("leases", 1, now):
            before, silent_for = state.connectivity, await self._backends.leases.silences()
            state.connectivity = recovery.connectivity(before, silent_for, jobs.heard_at, now)
            if state.connectivity.cut_off:
                work.keep_connections(tunables.RETRANSMIT_DELAY + tunables.RECONNECT_GRACE)
            await self._perform(
                list(recovery.review_silence(state, before.cut_off, now)), now, pause
            )
        if self._is_due("compare", tunables.COMPARE_EVERY, now):
            for key in list(state.ledger.nodes):
                found = list(recovery.compare(state, state.ledger.nodes[key], work.state_of))
                await self._perform(found, now, pause)
            work.remove_leftovers()
            if not self._inbox.events:  # or the difference may be on its way
                found = list(recovery.compare_jobs(state.ledger.holdings(), jobs.allocations()))
                await self._perform(found, now, pause)
        holdings = await self._holdings(pause)
        await self._perform(list(recovery.recover(state, holdings, work.state_of, now)), now, pause)
        await self._perform(list(split_waiting(state, state.ledger.holdings(), now)), now, pause)

    def _worker_targets(
        self, holdings: Holdings, seen: Observation, now: float
    ) -> list[WorkerTargets]:
        state, files = self._state, self._backends.files
        lapsed = lapsed_kinds(state, holdings, seen, now)
        for name, kind_state in state.kinds.items():
            if name in lapsed and not kind_state.lapsed:
                self._updater.apply(diagnostics.not_renewed(name, state.config.renew), now)
            state.amend_kind(name, lapsed=name in lapsed)
        for_parts = files_for_parts(holdings)
        wanted = worker_targets(state, holdings, seen, now)
        wanted = self._wanted = within_file_limit(wanted, self._wanted, files.available - for_parts)
        files.claim(files_needed(wanted) + for_parts)
        for want in wanted:
            parked = state.kinds[want.kind.name].parked or now >= want.parks_at
            state.amend_kind(
                want.kind.name,
                peaks=want.peaks,
                parked=parked,
                expected=max(want.fill_up_to, want.upcoming),
            )
        return wanted

    async def _perform(self, steps: Iterable[Action], now: float, pause: Yielder) -> bool:
        """Apply each event and carry out each action. Returns whether any worked."""
        worked = False
        for step in steps:
            # These repeat all the time. Notices reach the log through the journal.
            if not isinstance(step, events.Notice | events.Used):
                debug("%s: %s", "Event" if isinstance(step, Event) else "Action", step)
            with self._surviving():
                self._executor.perform(step, now)
                worked = True
            await pause()
        await pause()
        return worked

    @contextlib.contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._error = error
            self._updater.apply(unexpected(error, "the recovery loop"), 0)

    def _is_due(self, chore: str, interval: float, now: float) -> bool:
        if due := now >= self._due.get(chore, 0):
            self._due[chore] = now + interval
        return due

    async def _holdings(self, pause: Yielder) -> Holdings:
        holdings = self._state.ledger.holdings()
        for node in holdings.nodes:
            node.precompute()  # here, where the scheduler can cut in
            await pause()
        return holdings

    def _publish(
        self, holdings: Holdings, kinds: Mapping[str, KindStatus], seen: Observation, now: float
    ) -> None:
        journal = self._journal
        self.snapshot = Snapshot(
            holdings.pending,
            holdings.held,
            holdings.nodes,
            now,
            kinds,
            journal.node_seconds,
            journal.booked_node_seconds,
            tuple(journal.entries),
            seen.workers,
            seen.parked,
            journal.accounts.usage(),
        )
