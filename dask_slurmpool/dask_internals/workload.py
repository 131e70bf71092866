"""The scheduler as the pool sees it: what work there is, and how to take workers away from it."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from itertools import islice
from typing import Any

from distributed import Scheduler, SchedulerPlugin
from distributed.collections import LRU
from distributed.core import Status
from distributed.scheduler import WorkerState

from ..client import routing
from ..errors import SlurmPoolError
from ..model.events import Notice, Post, WorkerDisconnected, WorkerDrained, WorkerJoined
from ..model.kinds import Kind, kind_name
from ..model.targets import Batch, Demand, Load, Observation
from ..tasks import Breath, Tasks
from . import blame, patches
from .demand import RunnableTasks, kind_for, supplies
from .departures import REMEMBERED, Departures
from .draining import STIMULUS, Drain, is_irreplaceable
from .stealing import Asked, share_backlog

_FAILED_AT_ONCE = 500
_NUDGE_SECONDS = 0.02
_SHARE_SECONDS = 0.1
_RECIPIENTS = 64


class Workload(SchedulerPlugin):
    name = "slurmpool"

    def __init__(
        self,
        scheduler: Scheduler,
        post: Post,
        wake: Callable[[], None],
        on_close: Callable[[], Awaitable[None]],
        has_crash_reports: bool,
    ) -> None:
        """Without `has_crash_reports`, agents cannot tell which tasks a dead worker was running."""
        self._scheduler, self._post, self._wake = scheduler, post, wake
        self._on_close, self._has_crash_reports = on_close, has_crash_reports
        self._kinds: dict[str, Kind] = {}
        self._known: dict[str, WorkerState] = {}  # by address, until their removal is over
        self._by_kind: defaultdict[str, set[WorkerState]] = defaultdict(set)
        self._drains: dict[str, asyncio.Task[None]] = {}
        self._dismissed: LRU[str, None] = LRU(REMEMBERED)
        self._departures = Departures(scheduler)
        self._nudged = False
        self._seen = 0
        self._tasks = Tasks()
        self._blame = blame.Blame(scheduler)
        self._runnable = RunnableTasks(scheduler, self._nudge)
        scheduler.add_plugin(self)
        scheduler.add_plugin(self._runnable)
        patches.confine(scheduler)
        patches.expect_only_those_that_stay(scheduler, self._dismissed)
        patches.listen_before_judging(scheduler)
        self._tasks.start(self._share_backlogs())

    # What the pool asks.

    async def observe(self, kinds: Mapping[str, Kind], adaptive: bool) -> Observation:
        """Only an `adaptive` pool needs to know how much data each kind holds."""
        for name in kinds.keys() - self._kinds.keys():
            routing.protect(kinds[name].resources)
        self._kinds = dict(kinds)
        self._blame.carry_out()
        self._departures.fail_stranded(self._runnable.pinned)
        for text in self._departures.news():
            self._post(Notice(text))
        batches: dict[str, list[Batch]] = {name: [] for name in kinds}
        unserved = {}
        for bucket in self._runnable.buckets():
            if kind := kind_for(bucket.needs, list(kinds.values())):
                batches[kind.name].append(bucket.batch_for(kind))
            elif not self._offered(bucket.needs):
                unserved[bucket.needs] = dict(bucket.needs)
        demand, breath = {}, Breath()
        waiting = self._runnable.waiting_by_kind(list(kinds.values()))
        for name in kinds:
            holders = [w for w in self._by_kind[name] if w.has_what] if adaptive else []
            held = sum(worker.nbytes for worker in holders)
            demand[name] = Demand(batches[name], held, bool(holders), waiting[name])
            await breath()
        seen, self._seen = self._seen, self._runnable.ever_runnable
        busy = seen != self._seen or any(batches.values())
        return Observation(demand, tuple(unserved.values()), busy, self._runnable.longest_task)

    def running(self) -> int:
        """Workers that take tasks, whoever started them."""
        return len(self._scheduler.running)

    def load(self, name: str) -> Load:
        if (worker := self._find(name)) is None:
            return Load()
        pinned = bool(worker.actors) or is_irreplaceable(self._scheduler, worker)
        return Load(pinned, len(worker.processing), worker.nbytes)

    def drain(self, name: str, at_once: bool, deadline: float) -> None:
        """Until `deadline`, the worker first finishes what no other could take over."""
        self._dismissed[name] = None
        if earlier := self._drains.pop(name, None):
            earlier.cancel()
        self._drains[name] = self._tasks.start(self._drain(name, at_once, deadline))

    def forget(self, names: Collection[str], at_walltime: bool = False) -> None:
        """These workers are gone, or as good as, through no task's fault."""
        self._blame.clear(set(names))
        workers = list(filter(None, map(self._find, names)))
        for worker in workers:
            # First all stop taking tasks, or each would be handed those of the one before.
            self._scheduler.handle_worker_status_change(Status.closing, worker, "slurmpool-lost")
            if at_walltime:
                self._blame.cut_off(worker)
        if workers:
            self._tasks.start(self._remove(workers))

    def judge(self, address: str, suspects: frozenset[str] | None) -> None:
        self._blame.decide(address, suspects)

    def fail(self, kind: str | None, error: SlurmPoolError, spare_general: bool = False) -> None:
        """Fail the waiting tasks of a kind that will have no worker; with None, those of no kind.

        `spare_general` leaves those that could run on any worker.
        """
        scheduler, kinds = self._scheduler, list(self._kinds.values())
        for bucket in list(self._runnable.buckets()):
            owner = kind_for(bucket.needs, kinds)
            if (owner and owner.name) != kind or (spare_general and not bucket.needs):
                continue
            if not self._offered(bucket.needs):
                tasks = (scheduler.tasks[key] for key in islice(bucket.keys, _FAILED_AT_ONCE))
                keys = [task.key for task in tasks if kind or not task.loose_restrictions]
                before = len(bucket.keys)
                blame.fail(scheduler, keys, error)
                if 0 < len(bucket.keys) < before:
                    self._wake()

    async def stop(self) -> None:
        await self._tasks.cancel()
        # The scheduler closes next. Until then it would report and redo each worker's work.
        for client, state in list(self._scheduler.clients.items()):
            keys = [task.key for task in state.wants_what]
            self._scheduler.client_releases_keys(keys, client, "slurmpool-close")

    # What the scheduler tells.

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        state = self._known[worker] = scheduler.workers[worker]
        self._by_kind[kind_name(state.name)].add(state)

    def log_event(self, topic: str, msg: Any) -> None:
        if (worker := self._known.get(topic)) is None or not isinstance(msg, dict):
            return
        if msg.get("action") == "worker-status-change" and msg["prev-status"] in (
            "init",
            "starting",
        ):
            self._post(WorkerJoined(str(worker.name)))
        elif msg.get("action") == "remove-worker":
            # This comes before the worker's tasks are handed out again.
            del self._known[topic]
            self._by_kind[kind := kind_name(worker.name)].discard(worker)
            self._post(WorkerDisconnected(str(worker.name)))
            if not msg["expected"]:
                witnessed = self._has_crash_reports and kind in self._kinds
                self._blame.open(worker, msg["processing-tasks"], witnessed)
            self._departures.record(worker, msg, by_order=msg["stimulus_id"] == STIMULUS)

    async def before_close(self) -> None:
        await self._on_close()

    def _find(self, name: str) -> WorkerState | None:
        return self._scheduler.workers.get(self._scheduler.aliases.get(name, ""))

    def _offered(self, needs: Any) -> bool:
        """Whether a worker that is here now, or paused, could take such a task."""
        if not needs:
            return any(w.status != Status.closing_gracefully for w in self._known.values())
        offering = self._scheduler.resources.get(needs[0][0], ())
        workers = (self._scheduler.workers[address] for address in offering)
        return any(
            supplies(w.resources, needs) and w.status != Status.closing_gracefully for w in workers
        )

    def _nudge(self) -> None:
        """Wake the pool, but once for a burst of submissions."""

        def wake() -> None:
            self._nudged = False
            self._wake()

        if not self._nudged:
            self._nudged = True
            asyncio.get_running_loop().call_later(_NUDGE_SECONDS, wake)

    async def _drain(self, name: str, at_once: bool, deadline: float) -> None:
        def stalled() -> None:
            text = f"Worker {name} stays for now: it holds results that no other has taken yet."
            self._post(Notice(text))

        if worker := self._find(name):
            drain = Drain(
                self._scheduler, worker, lambda: self._recipients(kind_name(name)), stalled
            )
            await drain.run(at_once, deadline)
        del self._drains[name]
        self._post(WorkerDrained(name))

    def _recipients(self, name: str) -> list[WorkerState]:
        """Workers of the same kind, or else of the same image, or else any."""
        own = self._kinds[name]
        alike = [kind.name for kind in self._kinds.values() if kind.reads_data_of(own)]
        for kinds in ([name], alike, list(self._by_kind)):
            workers = (worker for kind in kinds for worker in self._by_kind[kind])
            staying = (w for w in workers if w.status == Status.running)
            if recipients := list(
                islice((w for w in staying if w.name not in self._drains), _RECIPIENTS)
            ):
                return recipients
        return []

    async def _remove(self, workers: Iterable[WorkerState]) -> None:
        for worker in workers:
            await self._scheduler.remove_worker(
                worker.address, stimulus_id="slurmpool-lost", expected=True
            )
            await asyncio.sleep(0)

    async def _share_backlogs(self) -> None:
        asked: defaultdict[str, Asked] = defaultdict(set)
        while True:
            await asyncio.sleep(_SHARE_SECONDS * (1 + len(self._known) / 1000))
            for name in list(self._kinds) if self._scheduler.idle else ():
                share_backlog(self._scheduler, self._by_kind[name], asked[name])
                await asyncio.sleep(0)
