"""The scheduler as the pool sees it: what work there is, and how to take workers away from it."""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from dask.typing import Key
from distributed import Scheduler, SchedulerPlugin
from distributed.collections import LRU
from distributed.core import Status
from distributed.scheduler import WorkerState

from ..errors import SlurmPoolError
from ..model.events import (
    DataLost,
    Post,
    TasksRunning,
    WorkerCrashed,
    WorkerDisconnected,
    WorkerJoined,
)
from ..model.kinds import Kind, kind_name
from ..model.targets import Batch, Demand, Load, Observation, PinnedTask, SchedulerState
from ..model.tunables import CLOSE_TIMEOUT, GRACE
from ..tasks import Tasks, Yielder, unexpected
from . import patches
from .blame import Blame
from .demand import RunnableTasks, awaited_by_tasks, kind_for, needs_of, supplies
from .departures import REMEMBERED, Departures
from .draining import STIMULUS
from .drains import Drains
from .history import History
from .holds import Holds, fail, is_held
from .parking import Parking, datasets
from .quarantine import Quarantine
from .refusals import Refusals
from .router import Router
from .stealing import Asked, steal_within_kind

_FAILED_AT_ONCE = 500
_NUDGE_SECONDS = 0.02
_CHORE_SECONDS = 0.1
_CLOSED = "slurmpool-lost"


class Workload(SchedulerPlugin):
    """The reconciler's backend for Dask's scheduler. No call to it waits."""

    name = "slurmpool"

    def __init__(
        self,
        scheduler: Scheduler,
        post: Post,
        wake: Callable[[], None],
        on_close: Callable[[], Awaitable[None]],
        has_crash_reports: bool,
        longest_silence: float,
        park_directory: str | Literal[False] | None,
    ) -> None:
        """A worker's connection is kept through `longest_silence` seconds."""
        self._scheduler, self._post, self._wake = scheduler, post, wake
        self._on_close, self._has_crash_reports = on_close, has_crash_reports
        self._longest_silence = longest_silence
        self._kinds: Mapping[str, Kind] = {}
        self._known: dict[str, WorkerState] = {}  # by address, until their removal is over
        self._joined_at: dict[str, float] = {}
        self._by_kind: defaultdict[str, set[WorkerState]] = defaultdict(set)
        self._removed: LRU[str, None] = LRU(REMEMBERED)
        self._last_running: LRU[str, Sequence[str]] = LRU(REMEMBERED)
        self._nudged = False
        self._ttl_from = 0.0
        self._tasks = Tasks()
        self._departures, self._holds = Departures(scheduler), Holds(scheduler)
        self.router = Router(scheduler, self._holds, post, self._nudge)
        self._blame = Blame(scheduler, self._holds, self.router.reruns)
        self._quarantine = Quarantine(scheduler, self._holds, self._blame.allowed)
        self._runnable = RunnableTasks(scheduler, self._nudge)
        self._history, self._refusals = History(scheduler), Refusals(scheduler)
        self._parking = Parking(
            scheduler,
            park_directory,
            self.router.rerouting,
            lambda: self._kinds,
            self._history.cost_of,
            post,
        )
        self._drains = Drains(
            scheduler, self._parking, self._history, lambda: self._kinds, self._by_kind, post
        )
        scheduler.add_plugin(self)
        scheduler.add_plugin(self._runnable)
        patches.confine_shuffles(scheduler, self.router.unreserved)
        patches.restart_without(scheduler, self._drains.leaving)
        patches.defer_worker_ttl(scheduler, lambda: time.monotonic() < self._ttl_from)
        self._tasks.start(self._do_chores())

    # What the reconciler asks.

    async def observe(self, kinds: Mapping[str, Kind], adaptive: bool) -> Observation:
        """Only an `adaptive` pool needs to know how much data each kind holds."""
        self._kinds, runnable, ordered = kinds, self._runnable, self.router.in_order(kinds)
        pinned = tuple(islice(self._pinned(), _FAILED_AT_ONCE))
        batches = {name: [Batch(1, None)] * self.router.awaits_worker(name) for name in kinds}
        unserved, general, durations = {}, False, self._history.durations()
        for bucket in runnable.buckets():
            general |= not bucket.needs
            if bucket.duration is None:  # none has finished, but some have run for this long
                durations.setdefault(bucket.prefix.name, bucket.prefix.max_exec_time)
            if kind := kind_for(bucket.needs, ordered):
                batches[kind.name].append(bucket.batch_for(kind))
            elif not self._offered(bucket.needs):
                unserved[bucket.needs] = dict(bucket.needs)
        demand, pause, waiting = {}, Yielder(), runnable.waiting_by_kind(ordered)
        used, runnable.used = runnable.used, set()
        nested = awaited_by_tasks(self._scheduler)
        awaited = {kind_for(needs, ordered) for needs in nested or ()}
        for name, kind in kinds.items():
            workers = self._by_kind[name]
            if self._parking.loader.awaited[name]:  # somebody wants what only a worker can read
                batches[name].append(Batch(1, None))
            holders = [worker for worker in workers if worker.has_what] if adaptive else []
            demand[name] = Demand(
                batches[name],
                bytes_held=sum(worker.nbytes for worker in holders),
                holds_data=bool(holders),
                ran=not workers.isdisjoint(used) or any(worker.processing for worker in holders),
                waiting=waiting[name],
                seceded=sum(len(worker.long_running) for worker in workers) if nested else 0,
                awaited=kind in awaited,
            )
            await pause()
        return Observation(
            demand,
            tuple(unserved.values()),
            pinned,
            ran=bool(used or runnable.processing),
            general=general,
            longest_task=runnable.longest_task,
            durations=durations,
            can_park=self._parking.possible,
            parking_takes=self._parking.seconds,
            parked=self._parking.parked,
            workers=len(self._scheduler.running),
        )

    def load(self, name: str) -> Load:
        if (worker := self._find(name)) is None:
            return Load()
        pinned = bool(worker.actors) or self._drains.is_pinned(worker)
        return Load(pinned, len(worker.processing), worker.nbytes)

    def state_of(self, name: str) -> SchedulerState:
        if name in self._drains:
            return "draining"
        if (worker := self._find(name)) is None:
            return "absent"
        return "joining" if worker.status in (Status.init, Status.starting) else "running"

    def drain(self, name: str, at_once: bool, deadline: float) -> None:
        """Until `deadline`, the worker first finishes what no other could take over."""
        self._drains.start(name, at_once, deadline)

    def explain(self, names: Collection[str], cause: str) -> None:
        """These workers are drained for a `cause` that the user did not ask for."""
        self._departures.explain(names, cause)

    def refuse(self, names: Collection[str], functions: frozenset[str]) -> None:
        self._refusals.refuse(names, functions)

    def remove_workers(
        self, names: Collection[str], cause: str, at_walltime: bool = False, suspect: bool = False
    ) -> None:
        """These workers are gone, or are about to be. Their tasks may be `suspect`, no more."""
        self._departures.explain(names, cause)
        self._removed.update(dict.fromkeys(names))
        workers = list(filter(None, map(self._find, names)))
        for worker in workers:
            # First all stop taking tasks, or each would be handed those of the one before.
            self._scheduler.handle_worker_status_change(Status.closing, worker, _CLOSED)
            self._note_tasks(worker, [task.key for task in worker.processing])
            if at_walltime:
                self._blame.cut_off(worker, self._last_running.pop(str(worker.name), ()))
        if suspect:
            self._quarantine.await_cause(names)
        else:
            self._history.ended(names, at_walltime)
        self._blame.clear(set(names))
        if workers:
            self._tasks.start(self._remove(workers))

    def remove_leftovers(self) -> None:
        """Workers whose removal failed, or that came back afterwards."""
        names = [name for name in self._removed if name in self._scheduler.aliases]
        if workers := list(filter(None, map(self._find, names))):
            self._tasks.start(self._remove(workers))

    def hear(self, report: WorkerCrashed | TasksRunning) -> None:
        if isinstance(report, WorkerCrashed):
            self._blame.report(report)
        else:
            self._last_running.update(report.keys)

    def blame(self, names: Collection[str], what: str) -> None:
        self._quarantine.blame(names, what)

    def keep_connections(self, seconds: float) -> None:
        """The network is down. Keep every connection, and blame no worker for that long after."""
        if time.monotonic() > self._ttl_from:
            patches.extend_tcp_timeouts(self._scheduler, self._longest_silence)
        self._ttl_from = time.monotonic() + seconds

    def fail(self, kind: str | None, error: SlurmPoolError, spare_general: bool) -> None:
        """Fail the waiting tasks of a kind that gets no worker; with None, those of no kind."""
        scheduler, kinds = self._scheduler, self.router.in_order(self._kinds)
        self.router.fail(kind, error)
        self._parking.loader.refuse(kind, error)
        for bucket in list(self._runnable.buckets()):
            owner = kind_for(bucket.needs, kinds)
            if (owner and owner.name) != kind or (spare_general and not bucket.needs):
                continue
            if not self._offered(bucket.needs):
                tasks = (scheduler.tasks[key] for key in islice(bucket.keys, _FAILED_AT_ONCE))
                keys = [task.key for task in tasks if kind or not task.loose_restrictions]
                before = len(bucket.keys)
                fail(scheduler, keys, error)
                if 0 < len(bucket.keys) < before:
                    self._wake()

    def fail_task(self, key: Any, error: SlurmPoolError) -> None:
        fail(self._scheduler, [key], error)

    async def save_datasets(self, folder: Path) -> datasets.Saved:
        return await datasets.save(self._scheduler, self._parking, folder)

    async def restore_datasets(self, folder: Path) -> list[Key]:
        return await datasets.restore(self._scheduler, self._parking, folder)

    async def stop(self) -> None:
        await asyncio.gather(self._tasks.cancel(), self._drains.stop())
        # The scheduler closes next. Until then it would report and redo each worker's work.
        for client, state in list(self._scheduler.clients.items()):
            keys = [task.key for task in state.wants_what]
            with contextlib.suppress(Exception):  # this only spares it work
                self._scheduler.client_releases_keys(keys, client, "slurmpool-close")
        await self._parking.close(CLOSE_TIMEOUT / 4)

    # What the scheduler tells.

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        state = self._known[worker] = scheduler.workers[worker]
        self._joined_at[worker] = time.monotonic()
        self._by_kind[kind_name(state.name)].add(state)
        self._refusals.joined(state)

    def log_event(self, topic: str, msg: Any) -> None:
        if (worker := self._known.get(topic)) is None or not isinstance(msg, dict):
            return
        action, kind = msg.get("action"), kind_name(worker.name)
        if action == "worker-status-change" and msg["prev-status"] in ("init", "starting"):
            self._post(WorkerJoined(str(worker.name)))
            if kind in self._kinds:
                patches.extend_tcp_timeout(self._scheduler, topic, self._longest_silence)
        elif action == "remove-worker":
            # This comes before the worker's tasks are handed out again.
            self._post(WorkerDisconnected(str(worker.name)))
            if not msg["expected"]:
                self._note_tasks(worker, msg["processing-tasks"])
                expect_report = self._has_crash_reports and kind in self._kinds
                self._blame.died(worker, msg["processing-tasks"], expect_report)
            del self._known[topic], self._joined_at[topic]
            self._by_kind[kind].discard(worker)
            self._refusals.left(worker)
            self._history.left(worker, msg["stimulus_id"])
            self._departures.record(worker, msg, drained=msg["stimulus_id"].startswith(STIMULUS))

    async def before_close(self) -> None:
        await self._on_close()

    def _find(self, name: str) -> WorkerState | None:
        return self._scheduler.workers.get(self._scheduler.aliases.get(name, ""))

    def _offered(self, needs: Any) -> bool:
        """Whether a worker that is here now, or paused, could take such a task."""
        if self.router.rerouting.asks_for_size(needs):  # it is about to get a kind
            return True
        if not needs:
            return any(w.status != Status.closing_gracefully for w in self._known.values())
        offering = self._scheduler.resources.get(needs[0][0], ())
        workers = (self._scheduler.workers[address] for address in offering)
        return any(
            supplies(w.resources, needs) and w.status != Status.closing_gracefully for w in workers
        )

    def _pinned(self) -> Iterator[PinnedTask]:
        """A task may name a worker that is about to start, so it first gets a moment."""
        pinned, now = self._runnable.pinned, time.monotonic()
        for task, since in list(pinned.items()):
            names = tuple(
                sorted({*(task.worker_restrictions or ()), *(task.host_restrictions or ())})
            )
            if task.state != "no-worker" or not names:
                del pinned[task]
            elif is_held(task) or task.loose_restrictions or any(map(self._is_there, names)):
                continue
            elif all(map(self._has_left, names)):
                yield PinnedTask(task.key, names, have_left=True)
            elif not self._offered(needs_of(task)):
                pinned[task] = now
            elif now - since >= 2 * GRACE:
                del pinned[task]
                self._runnable.set_aside(task)
                yield PinnedTask(task.key, names, have_left=False)

    def _has_left(self, name: str) -> bool:
        return (
            name in self._drains.leaving or name in self._removed or self._departures.has_left(name)
        )

    def _is_there(self, name: str) -> bool:
        scheduler = self._scheduler
        return name in scheduler.workers or name in scheduler.aliases or name in scheduler.host_info

    def _note_tasks(self, worker: WorkerState, keys: Collection[Key]) -> None:
        lived = time.monotonic() - self._joined_at.get(worker.address, 0)
        self._quarantine.left(worker, keys, lived)

    def _nudge(self) -> None:
        """Wake the pool, but once for a burst of submissions."""

        def wake() -> None:
            self._nudged = False
            self._wake()

        if not self._nudged:
            self._nudged = True
            asyncio.get_running_loop().call_later(_NUDGE_SECONDS, wake)

    async def _remove(self, workers: Iterable[WorkerState]) -> None:
        for worker in workers:
            await self._scheduler.remove_worker(
                worker.address, stimulus_id=f"{_CLOSED}-{worker.server_id}", expected=True
            )
            await asyncio.sleep(0)

    async def _do_chores(self) -> None:
        asked: defaultdict[str, Asked] = defaultdict(set)
        while True:
            await asyncio.sleep(_CHORE_SECONDS * (1 + len(self._known) / 1000))
            try:
                for tasks, error in self._history.repeating(self._drains.not_saved):
                    for task in tasks:
                        self._holds.fail_soon(task, error)
                self._holds.fail_due()
                others_run = bool(self._runnable.processing)
                self._quarantine.advance(lambda task: self._offered(needs_of(task)), others_run)
                for text in self._departures.losses():
                    self._post(DataLost(text))
                for name in list(self._kinds) if self._scheduler.idle else ():
                    workers, refuses = self._by_kind[name], self._refusals.refuses_any
                    steal_within_kind(self._scheduler, workers, asked[name], refuses)
                    await asyncio.sleep(0)
            except Exception as error:
                self._post(unexpected(error, "the scheduler's plugin"))
