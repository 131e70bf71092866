"""The pool's dealings with Slurm: one call at a time, the most pressing first.

Being alone, the clerk always knows which jobs are the pool's when a query returns. Any other job
with the pool's name is a stray, left by a submission that got no answer, and is cancelled.
"""

import asyncio
import contextlib
import logging
import math
import random
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

from ..errors import JobRefusedError, LaunchError
from ..model import tunables
from ..model.events import Ended, Granted, NodeLost, NodesReady, Post, Queued, Refused, Retimed
from ..model.failures import Fault
from ..model.jobs import JobStatus, Progress, never_starts, phase_of
from ..model.ledger import NodeKey, Request
from ..node.lease import NO_ROUTE
from ..planning.failures import backoff
from ..slurm.refusals import refusal
from ..slurm.site import Site, Unavailable, Unconfirmed
from .leases import NO_PYTHON, Lease, LeaseServer

logger = logging.getLogger(__name__)

# Slurm counts time in whole seconds, and a query takes a while.
_SAME_END_SECONDS = 5


@dataclass
class _Job:
    allocation: int
    request: Request | None
    lease: Lease | None  # the user's own job has none
    id: str | None = None
    status: JobStatus | None = None
    running_since: float | None = None
    heeded: Progress = "unknown"
    grant: Granted | None = None
    nodes: set[str] = field(default_factory=set)  # once the loop has been told of its grant
    ends_at: float = math.inf
    trouble: str = ""  # why it could not be described

    @property
    def started(self) -> bool:
        return self.lease.taken.is_set() if self.lease else self.running_since is not None


@dataclass
class Backoff:
    """When something is next due, later each time."""

    soonest: float
    slowest: float
    due: float = 0
    attempts: int = 0

    def put_off(self, now: float) -> None:
        self.due = now + backoff(self.attempts, self.soonest, self.slowest, random.random())
        self.attempts += 1

    def hasten(self, due: float) -> None:
        self.due, self.attempts = min(self.due, due), 0


class JobManager:
    def __init__(
        self,
        site: Site,
        leases: LeaseServer,
        post: Post,
        start_timeout: float,
        vacated: Callable[[], Awaitable[None]] = lambda: asyncio.sleep(0),
    ) -> None:
        """`vacated` returns once nothing is left to run on the nodes that are being released."""
        self._site, self._leases, self._post = site, leases, post
        self._start_timeout, self._vacated = start_timeout, vacated
        self._jobs: dict[int, _Job] = {}
        self._unsent: dict[int, _Job] = {}
        self._waiting: dict[int, _Job] = {}  # submitted, and not yet in the loop's hands
        self._unconfirmed: _Job | None = None
        self._to_cancel: dict[str, Lease | None] = {}
        self._borrowed: str | None = None
        self._expect_strays = False
        self._failed_starts = 0  # jobs in a row that got nodes and ended without a lease
        self._queries = Backoff(tunables.QUERY_SOONEST, tunables.QUERY_SLOWEST, math.inf)
        self._queried_at = math.inf
        self._submissions = Backoff(tunables.RETRY_SOONEST, tunables.RETRY_SLOWEST)
        self._other_calls = Backoff(tunables.QUERY_SOONEST, tunables.QUERY_SLOWEST)
        self._woken = asyncio.Event()

    def submit(self, allocation: int, request: Request) -> None:
        lease = self._leases.grant(partial(self._on_lease_dropped, allocation), self._woken.set)
        self._jobs[allocation] = self._unsent[allocation] = _Job(allocation, request, lease)
        self._woken.set()

    def borrow(self, allocation: int, job_id: str) -> None:
        self._jobs[allocation] = self._waiting[allocation] = _Job(allocation, None, None, job_id)
        self._borrowed = job_id
        self.query_soon(0)

    def release(self, allocation: int) -> None:
        self._unsent.pop(allocation, None)
        self._waiting.pop(allocation, None)
        if (job := self._jobs.pop(allocation, None)) and job.lease:
            if job.id:
                self._to_cancel[job.id] = job.lease
                self._other_calls.hasten(self._now())
                self._submissions.hasten(self._now())  # a job limit may now allow another
            else:
                job.lease.close()
        self._woken.set()

    def query_soon(self, seconds: float = tunables.QUERY_SOONEST) -> None:
        self._queries.hasten(self._now() + seconds)
        self._woken.set()

    def keep_fresh(self) -> None:
        if self._queries.due > (due := self._queried_at + tunables.QUERY_WHILE_BUSY):
            self._queries.due = due
            self._woken.set()

    async def give_back_all(self) -> None:
        await asyncio.gather(*(job.lease.give_back() for job in self._jobs.values() if job.lease))

    async def run(self) -> None:
        while True:
            self._woken.clear()
            # Of calls that are due, the first in the list goes first.
            agenda, now = self._agenda(), self._now()
            if call := next((call for due, call in agenda if due <= now), None):
                await call()
                continue
            soonest = min((due for due, _ in agenda), default=math.inf)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout_at(None if math.isinf(soonest) else soonest):
                    await self._woken.wait()

    def _agenda(self) -> list[tuple[float, Callable[[], Awaitable[None]]]]:
        agenda: list[tuple[float, Callable[[], Awaitable[None]]]] = []
        if self._to_cancel:
            agenda.append((self._other_calls.due, self._cancel))
        if started := next((job for job in self._waiting.values() if job.started), None):
            agenda.append((self._other_calls.due, partial(self._hand_over, started)))
        if self._jobs or self._expect_strays:
            agenda.append((self._queries.due, self._query))
        if self._unsent and not self._expect_strays and len(self._waiting) < tunables.MOST_QUEUED:
            agenda.append((self._submissions.due, self._submit_next))
        if moved := next(filter(self._has_moved, self._waiting.values()), None):
            agenda.append((self._other_calls.due, partial(self._look_ahead, moved)))
        return agenda

    async def _submit_next(self) -> None:
        job = next(iter(self._unsent.values()))
        assert job.request
        assert job.lease
        try:
            job_id = await self._site.submit(job.request, job.lease.script())
        except JobRefusedError as error:
            self._forget(job, Refused(job.allocation, error))
            await asyncio.sleep(tunables.TICK)  # for the loop to withdraw the kind's others
        except Unavailable as error:
            self._unconfirmed = job if isinstance(error, Unconfirmed) else None
            self._expect_strays = True
            self._submissions.put_off(self._now())
            self._queries.due = self._submissions.due
            self._post(Queued(job.allocation, None, _one_line(error)))
        else:
            self._submissions.hasten(0)
            self._enter(job, job_id)

    def _enter(self, job: _Job, job_id: str) -> None:
        if self._unsent.pop(job.allocation, None) is None:  # released while it was being sent
            self._to_cancel[job_id] = None
            return
        job.id = job_id
        self._waiting[job.allocation] = job
        self._post(Queued(job.allocation, job_id))
        self.query_soon()

    async def _cancel(self) -> None:
        jobs = dict(self._to_cancel)
        await self._vacated()
        await asyncio.gather(*(lease.give_back() for lease in jobs.values() if lease))
        try:
            await self._site.cancel(list(jobs))
        except Unavailable as error:
            logger.info("Could not cancel jobs yet: %s", error)
            self._other_calls.put_off(self._now())
        else:
            self._other_calls.hasten(0)
            for job_id in jobs:
                del self._to_cancel[job_id]
        for lease in filter(None, jobs.values()):
            lease.close()  # if Slurm did not hear us, the job now ends itself

    def _has_moved(self, job: _Job) -> bool:
        return job.id is not None and self._site.progress(job.id) != job.heeded

    async def _look_ahead(self, job: _Job) -> None:
        """Put the wait for a job's lease to use."""
        assert job.id
        job.heeded = self._site.progress(job.id)
        with contextlib.suppress(Unavailable):  # its nodes may still be booting
            grant = await self._describe(job)
            if job.heeded == "ready":
                self._post(NodesReady(grant))

    async def _describe(self, job: _Job) -> Granted:
        assert job.id
        if job.grant is None:
            asked_at, grant = self._now(), await self._site.describe(job.id)
            ends_at = asked_at + grant.time_left
            job.grant = Granted(job.allocation, job.id, grant.nodes, grant.walltime, ends_at)
        return job.grant

    async def _hand_over(self, job: _Job) -> None:
        assert job.id
        try:
            grant = await self._describe(job)
        except Unavailable as error:
            job.trouble = _one_line(error)
            self._post(Queued(job.allocation, job.id, job.trouble))
            self._other_calls.put_off(self._now())
            return
        self._other_calls.hasten(0)
        self._failed_starts = 0
        if self._waiting.pop(job.allocation, None):
            job.nodes, job.ends_at = {node.name for node in grant.nodes}, grant.ends_at
            self._post(grant)
        if not self._waiting and not self._unsent:
            # All is known, and from here on leases tell of most changes.
            self._queries.attempts, self._queried_at = 30, self._now()
            self._queries.put_off(self._now())
        await self._site.protect_lease(job.id)

    async def _query(self) -> None:
        asked_at = self._queried_at = self._now()
        self._queries.put_off(asked_at)
        known = {job.id: job for job in self._jobs.values() if job.id}
        try:
            statuses = await self._site.query()
        except Unavailable as error:
            logger.info("Slurm's view is unknown: %s", error)
            return
        self._sort_out_strays({i: s for i, s in statuses.items() if i not in known})
        for job_id, job in known.items():
            if job.allocation in self._jobs:
                self._compare(job, statuses.get(job_id), asked_at)

    def _sort_out_strays(self, statuses: Mapping[str, JobStatus]) -> None:
        for job_id, status in statuses.items():
            ended = phase_of(status.state) == "ended"
            if ended or job_id in self._to_cancel or job_id == self._borrowed:
                continue
            if job := self._unconfirmed:
                self._unconfirmed = None
                self._enter(job, job_id)
            else:
                self._to_cancel[job_id] = None
        self._unconfirmed, self._expect_strays = None, False

    def _compare(self, job: _Job, status: JobStatus | None, asked_at: float) -> None:
        """Tell the loop how Slurm's view of a job differs from ours."""
        if status is None:
            return self._end(job, job.status, "Slurm no longer knows it")
        phase, before, job.status = phase_of(status.state), job.status, status
        if phase in ("ended", "halted") or (phase == "pending" and job.nodes):
            self._end(job, status, f"it is {status.state}")
        elif phase == "pending" and never_starts(status.reason) and job.request:
            error = refusal(f"it would wait for ever, for the reason {status.reason}.")
            self._forget(job, Refused(job.allocation, error))
        elif phase == "pending" and status != before:
            self._post(Queued(job.allocation, job.id, status.reason, status.expected_start))
        elif phase == "running" and not job.nodes:
            job.running_since = job.running_since or asked_at
            if asked_at - job.running_since > self._start_timeout:
                self._give_up(job, status)
        elif phase == "running":
            self._follow(job, status, asked_at)
        return None

    def _follow(self, job: _Job, status: JobStatus, asked_at: float) -> None:
        for name in job.nodes - status.nodes if status.nodes else ():
            job.nodes.remove(name)
            self._post(NodeLost(NodeKey(job.allocation, name), "Slurm took it out of the job"))
        ends_at = job.ends_at if status.time_left is None else asked_at + status.time_left
        if ends_at != job.ends_at and abs(ends_at - job.ends_at) > _SAME_END_SECONDS:
            job.ends_at = ends_at
            self._post(Retimed(job.allocation, ends_at))

    def _give_up(self, job: _Job, status: JobStatus) -> None:
        """The job has been running, and paid for, for `start_timeout`, to no use."""
        if job.started:
            error = LaunchError(f"What job {job.id} was granted cannot be read: {job.trouble}")
            self._forget(job, Ended(job.allocation, job.trouble, Fault(error)))
        else:
            self._end(job, status, "its lease did not start in time", failed=True)

    def _end(self, job: _Job, status: JobStatus | None, why: str, failed: bool = False) -> None:
        assert job.id
        fault, nodes = None, tuple(sorted(status.nodes)) if status else ()
        if status and nodes and job.lease and not job.lease.taken.is_set():
            words = self._site.failed_before_start(job.id).strip()
            self._failed_starts += 1
            failed |= status.state == "FAILED" or self._failed_starts >= tunables.LAUNCH_TRIES
            if failed or NO_ROUTE in words or NO_PYTHON in words:
                message = f"Job {job.id} never reached the driver, and {why}. {self._leases.advice}"
                for option, file in job.request.kind.source if job.request else ():
                    if option in ("output", "error"):
                        message += f" It also fails if the node cannot write --{option}={file}."
                fault = Fault(LaunchError(f"{message}\n{words}".strip()), lasting=True)
        self._forget(job, Ended(job.allocation, why, fault, nodes))

    def _forget(self, job: _Job, event: Ended | Refused) -> None:
        self.release(job.allocation)
        self._post(event)

    def _on_lease_dropped(self, allocation: int, node: str, silent: bool) -> None:
        if job := self._jobs.get(allocation):
            why = "it stopped answering" if silent else "its job was ended"
            if job.nodes:
                self._post(NodeLost(NodeKey(allocation, node), why))
            else:
                self._forget(job, Ended(allocation, why))
            self.query_soon()

    @staticmethod
    def _now() -> float:
        return asyncio.get_running_loop().time()


def _one_line(error: Exception) -> str:
    return "; ".join(line.strip() for line in str(error).splitlines() if line.strip())
