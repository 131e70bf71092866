"""Drive the pool's Slurm jobs through their states. `planning/jobs.py` decides each step."""

import asyncio
import contextlib
import itertools
import math
import random
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Hashable, Iterable
from dataclasses import replace
from functools import partial

from ..debug import debug
from ..model import tunables
from ..model.events import JobQueued, JobRefused, Notice, Post
from ..model.jobs import (
    Cancelling,
    Ending,
    Grant,
    Job,
    JobState,
    Queued,
    Running,
    Starting,
    Submitting,
    TimeLimits,
    Unanswered,
    Unsent,
)
from ..model.kinds import Kind
from ..model.ledger import Request
from ..planning import jobs as steps
from ..planning.jobs import FailedStart, Step
from ..slurm.site import NotSubmitted, Site, Unavailable, Unconfirmed
from ..tasks import unexpected
from .calls import Backoff, Calls
from .leases import Lease, LeaseServer
from .orphans import Orphans
from .partitions import Partition


class JobManager:
    """Submits, follows and cancels the pool's jobs. Only `run` and `close` wait."""

    def __init__(
        self,
        site: Site,
        leases: LeaseServer,
        post: Post,
        start_timeout: float,
        vacated: Callable[[], Awaitable[None]],
    ) -> None:
        """`vacated` returns once nothing is left to run on the nodes that are being released."""
        self.heard_at = -math.inf  # when the last query that Slurm answered was sent
        self._site, self._lease_server, self._post = site, leases, post
        self._start_timeout, self._vacated = start_timeout, vacated
        self._jobs: dict[int, Job] = {}
        self._by_state: defaultdict[type, dict[int, Job]] = defaultdict(dict)  # an index of them
        self._leases: dict[int, Lease] = {}
        self._partitions: defaultdict[Hashable, Partition] = defaultdict(Partition)
        self._existing_id: str | None = None
        self._orphan_numbers = itertools.count(-1, -1)
        self._orphans = Orphans()
        self._queries, self._cancels = Backoff(math.inf), Backoff()
        self._queried_at = math.inf
        self._answering = True  # whether Slurm answered the last query
        self._calls = Calls(post)
        self._describing = asyncio.Semaphore(tunables.MOST_DESCRIBED)

    def submit(self, allocation: int, request: Request) -> None:
        self._apply(Job(allocation, request, Unsent()), Step(Unsent()))

    def add_existing(self, allocation: int, job_id: str) -> None:
        self._existing_id = job_id
        self._apply(Job(allocation, None, Queued(job_id)), Step(Queued(job_id)))
        self.query_soon(0)

    def release(self, allocation: int) -> None:
        if job := self._jobs.get(allocation):
            self._apply(job, steps.released(job, _now()))

    def allocations(self) -> list[int]:
        """Those that are neither released nor ended."""
        return [
            n for n, job in self._jobs.items() if not isinstance(job.state, Cancelling | Ending)
        ]

    def query_soon(self, seconds: float = tunables.QUERY_SOONEST) -> None:
        self._queries.reset(_now() + seconds)
        self._calls.woken.set()

    def keep_fresh(self) -> None:
        if self._queries.due > (due := self._queried_at + tunables.QUERY_WHILE_BUSY):
            self._queries.due = due
            self._calls.woken.set()

    async def run(self) -> None:
        while True:
            for step in (self._advance, self._settle_orphans, self._start_submissions, self._poll):
                try:
                    step(_now())
                except Exception as error:
                    self._post(unexpected(error, "following Slurm's jobs"))
                    self._calls.wake_by(_now() + tunables.TICK)
            await self._calls.wait()

    async def close(self) -> None:
        """Cancel every job, known or not. `run` must have ended."""
        await self._calls.stop()
        ours = {
            n: job.id for n, job in self._jobs.items() if job.id and job.id != self._existing_id
        }
        try:
            await self._end_leases(ours)
        finally:
            await self._site.cancel_all(list(ours.values()))

    # Changing a job's state.

    def _apply(self, job: Job, step: Step | FailedStart) -> None:
        if isinstance(step, FailedStart):
            step = self._failed_start(job, step)
        number, before = job.allocation, self._jobs.get(job.allocation)
        if before is None or step.state != before.state:
            if before is None or type(step.state) is not type(before.state):
                debug("Allocation %d: %s", number, step.state or "forgotten")
                self._calls.woken.set()
            self._jobs.pop(number, None)
            self._by_state[type(job.state)].pop(number, None)
            if step.state:
                changed = replace(job, state=step.state)
                self._jobs[number] = self._by_state[type(step.state)][number] = changed
            if type(step.state) is not type(job.state):
                self._on_new_state(job, step.state)
        for event in step.events:
            self._post(event)

    def _on_new_state(self, job: Job, state: JobState | None) -> None:
        match state:
            case None | Unsent() | Ending():
                self._close_lease(job.allocation)  # a job that has it ends itself now
            case Queued():
                self._post(JobQueued(job.allocation, state.id))
                self.query_soon()
            case Running():
                self._on_running(job, state)
            case Cancelling():
                self._cancels.reset()

    def _on_running(self, job: Job, state: Running) -> None:
        if job.request and isinstance(job.state, Starting) and job.state.grant:
            self._partition(job).record_grant(job.request, job.state.grant)
        if len(self._by_state[Running]) == len(self._jobs):
            # All is known, and from here on leases tell of most changes.
            self._queries.attempts, self._queried_at = 30, _now()
            self._queries.put_off(_now())
        self._calls.start(("protect", state.id), 0, partial(self._site.protect_lease, state.id))

    def _failed_start(self, job: Job, failure: FailedStart) -> Step:
        assert job.id
        partition, output = self._partition(job), self._site.failed_before_start(job.id).strip()
        partition.failed_starts += 1
        advice = self._lease_server.advice
        return steps.after_failed_start(
            job, failure, output, partition.failed_starts, advice, _now()
        )

    def _on_lease_dropped(self, allocation: int, node: str, silent: bool) -> None:
        if job := self._jobs.get(allocation):
            self._apply(job, steps.after_lease_dropped(job, node, silent, _now()))
            self.query_soon()

    # What each pass of `run` does.

    def _advance(self, now: float) -> None:
        for job in self._in(Queued, Starting):
            assert job.id
            leased = job.allocation in self._leases and self._leases[job.allocation].taken.is_set()
            leased |= job.request is None and isinstance(job.state, Starting)
            self._apply(job, steps.after_progress(job, self._site.progress(job.id), leased, now))
        for job in self._in(Unanswered, Starting, Cancelling, Ending):
            self._apply(job, steps.after_time(job, self._start_timeout, self._answering, now))
            self._calls.wake_by(now + tunables.TICK)
        for job in self._in(Queued, Starting):
            match job.state:
                case Starting(grant=None) if job.state.leased or job.state.progress != "unknown":
                    describe = partial(self._describe, job)
                    self._calls.start(("describe", job.id), job.state.describe_at, describe)
                case Queued(blocked_since=float(), limits=None) if job.request:
                    self._calls.start(
                        ("limits", job.request.kind), 0, partial(self._read_limits, job)
                    )
                case Queued(blocked_since=float()) if job.request:
                    granted = self._partition(job).has_granted(job.request)
                    if error := steps.never_starts(job, granted, self.heard_at):
                        self._apply(
                            job, steps.released(job, now, JobRefused(job.allocation, error))
                        )

    def _settle_orphans(self, now: float) -> None:
        """An orphan goes to the unanswered submission that made it, or else is cancelled."""
        if not self._orphans.unknown and not self._by_state[Unanswered]:
            return
        sending = (job.state for job in self._in(Submitting))
        sent_at = min((s.since for s in sending if isinstance(s, Submitting)), default=math.inf)
        known = {job.id for job in self._jobs.values()} | {self._existing_id}
        if (orphans := self._orphans.take(known, sent_at)) is None:
            return
        for job in self._in(Unanswered):
            if isinstance(job.state, Unanswered) and job.state.since <= self.heard_at:
                # Of several candidates, nothing tells which has this job's lease.
                found = len(orphans) == 1 and self._orphans.have_one_cause
                self._apply(job, Step(Queued(orphans.pop()) if found else Unsent()))
        for job_id in orphans:
            state = Cancelling(job_id, now)
            self._apply(Job(next(self._orphan_numbers), None, state), Step(state))

    def _start_submissions(self, now: float) -> None:
        """Each partition submits one job at a time, up to its own cap."""
        busy = {_partition_key(job) for job in self._in(Submitting, Unanswered)}
        # Slurm would make new jobs wait behind a queued one that is just being withdrawn.
        for job in self._in(Cancelling):
            recent = isinstance(job.state, Cancelling) and now - job.state.since < tunables.TICK
            if recent and (lease := self._leases.get(job.allocation)) and not lease.taken.is_set():
                busy.add(_partition_key(job))
        in_queue = [job.request.kind for job in self._in(Queued) if job.request]
        queued = Counter(kind.partition for kind in in_queue)
        firsts: dict[Kind, Job] = {}
        for number in sorted(self._by_state[Unsent], reverse=True):
            if (job := self._jobs[number]).request:
                firsts[job.request.kind] = job
        for kind in sorted(firsts, key=lambda k: self._partitions[k.partition].failed_at.get(k, 0)):
            key = kind.partition
            if key not in busy and (queued[key] < tunables.MOST_QUEUED or kind not in in_queue):
                busy.add(key)
                due = self._partitions[key].backoff.due
                self._calls.start(
                    ("submit", key), due, partial(self._submit, firsts[kind].allocation)
                )

    def _poll(self, now: float) -> None:
        if times := self._cancel_times():
            self._calls.start("cancel", max(self._cancels.due, min(times.values())), self._cancel)
        if self._jobs or self._orphans.need_a_query(self.heard_at):
            self._calls.start("query", self._queries.due, self._query)
        if not self._orphans.unknown and not self._by_state[Unanswered]:
            self._orphans.forget_causes(self.heard_at)

    # Calls to the site.

    async def _submit(self, allocation: int) -> None:
        job = self._jobs.get(allocation)
        if not (job and job.request and isinstance(job.state, Unsent)):
            return
        request, partition = job.request, self._partition(job)
        self._apply(job, Step(Submitting(_now(), job.state)))
        try:
            job_id = await self._calls.ask(self._send(allocation, request))
        except (Unavailable, NotSubmitted) as error:
            self._submission_failed(allocation, request, error)
            return
        partition.backoff.reset()
        if job := self._jobs.get(allocation):
            self._apply(job, Step(Queued(job_id)))
        else:  # released meanwhile
            self._orphans.unknown[job_id] = -math.inf

    async def _send(self, allocation: int, request: Request) -> str:
        on_drop = partial(self._on_lease_dropped, allocation)
        lease = self._lease_server.grant(on_drop, self._calls.woken.set, allocation)
        self._leases[allocation] = lease
        return await self._site.submit(request, lease.script())

    def _submission_failed(
        self, allocation: int, request: Request, error: Unavailable | NotSubmitted
    ) -> None:
        now, partition = _now(), self._partitions[request.kind.partition]
        ends = (job.state.ends_at for job in self._in(Running) if isinstance(job.state, Running))
        retry, next_end = partition.backoff, min(ends, default=math.inf)
        retry.due = now + steps.retry_delay(retry.attempts, next_end, now, random.random())
        retry.attempts += 1
        partition.failed_at[request.kind] = now
        self._orphans.suspect(request.kind.partition, now)
        self._queries.due = min(self._queries.due, retry.due)
        if (job := self._jobs.get(allocation)) is None:
            return
        if isinstance(error, Unconfirmed):
            reason = JobQueued(allocation, None, steps.one_line(str(error)))
            self._apply(job, Step(Unanswered(now), [reason]))
            return
        granted = partition.has_granted(request)
        step = steps.after_failed_submission(job, error.prognosis, str(error), granted, now)
        self._apply(job, step)
        if step.state is None:
            retry.due, retry.attempts = now + tunables.TICK, 0  # its kind's others are withdrawn

    async def _query(self) -> None:
        asked_at = self._queried_at = _now()
        self._queries.put_off(asked_at)
        known = {job.id: job.allocation for job in self._jobs.values() if job.id}
        try:
            statuses = await self._calls.ask(self._site.query(list(known)))
        except Unavailable:
            self._answering = False  # which says nothing of any job
            return
        self._answering = True
        if asked_at < self.heard_at:
            return
        self.heard_at = asked_at
        for job_id, status in statuses.items():
            if job_id not in known and status.phase != "ended":
                self._orphans.unknown.setdefault(job_id, _now())
        for job_id, allocation in known.items():
            if (job := self._jobs.get(allocation)) and not self._is_saving(job):
                self._apply(job, steps.after_query(job, statuses.get(job_id), asked_at))

    async def _describe(self, job: Job) -> None:
        assert job.id
        async with self._describing:
            asked_at, before = _now(), self._jobs.get(job.allocation)
            try:
                result: Grant | str = await self._calls.ask(self._site.describe(job.id))
            except Unavailable as error:
                result = str(error)
        current = self._jobs.get(job.allocation)
        # A job that has moved on meanwhile is simply asked about again.
        if current and (current is before or isinstance(result, Grant)):
            self._apply(current, steps.after_describe(current, result, asked_at, _now()))

    async def _read_limits(self, job: Job) -> None:
        assert job.id
        limits = TimeLimits()  # some sites keep them private
        with contextlib.suppress(Unavailable):
            limits = await self._calls.ask(self._site.time_limits(job.id))
        if (current := self._jobs.get(job.allocation)) and isinstance(current.state, Queued):
            self._apply(current, Step(replace(current.state, limits=limits)))
            self.query_soon(tunables.NEVER_CONFIRMED)

    async def _cancel(self) -> None:
        due = (self._jobs[n] for n, at in self._cancel_times().items() if at <= _now())
        if not (jobs := {job.allocation: job.id for job in due if job.id}):
            return
        self._cancels.put_off(_now())
        try:
            await self._end_leases(jobs)
            await self._calls.ask(self._site.cancel(list(jobs.values())))
        except Unavailable as error:
            # If the pool gives up on these, a query must find them as orphans.
            self._orphans.suspect("cancel", _now() + tunables.CANCEL_TIMEOUT)
            text = "Slurm did not cancel a job, and the pool will try again"
            self._post(Notice(f"{text}: {steps.one_line(str(error))}", "cancel failed"))
            return
        finally:
            for allocation in jobs:
                self._close_lease(allocation)  # if Slurm did not hear us, the job ends itself
        self._cancels.reset()
        for partition in self._partitions.values():
            partition.backoff.reset(_now())  # a job limit may now allow another
        for job in filter(None, map(self._jobs.get, jobs)):
            if isinstance(state := job.state, Cancelling):
                self._apply(job, Step(Ending(state.id, _now()) if state.lost else None))
                if state.lost:
                    self.query_soon()

    async def _end_leases(self, allocations: Iterable[int]) -> None:
        """Let the jobs end by themselves, which frees their nodes seconds sooner than scancel.

        Only if Slurm can hear of it from here. Otherwise they need their leases to end themselves.
        """
        leases = [n for n in map(self._leases.get, allocations) if n and n.taken.is_set()]
        if not leases:
            return
        began = _now()
        query = self._calls.start(("query", began), 0, self._query)
        assert query
        await asyncio.gather(self._vacated(), asyncio.wait([query], timeout=tunables.AGENTS_END))
        if self.heard_at >= began:
            await asyncio.gather(*(lease.give_back() for lease in leases))

    def _cancel_times(self) -> dict[int, float]:
        states = ((job.allocation, job.state) for job in self._in(Cancelling))
        return {n: steps.cancel_at(state) for n, state in states if isinstance(state, Cancelling)}

    def _is_saving(self, job: Job) -> bool:
        """Slurm may call a job ended while its workers use the notice. Its lease tells the end."""
        lease, state = self._leases.get(job.allocation), job.state
        return bool(lease and lease.has_notice and isinstance(state, Running) and not state.lost)

    def _close_lease(self, allocation: int) -> None:
        if lease := self._leases.pop(allocation, None):
            lease.close()

    def _in(self, *states: type) -> list[Job]:
        return [job for state in states for job in self._by_state[state].values()]

    def _partition(self, job: Job) -> Partition:
        return self._partitions[_partition_key(job)]


def _partition_key(job: Job) -> Hashable:
    return job.request and job.request.kind.partition


def _now() -> float:
    return asyncio.get_running_loop().time()
