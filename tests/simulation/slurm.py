"""A simulated Slurm, and its jobs' leases."""

import asyncio
import itertools
import math
from dataclasses import dataclass

from dask_slurmpool.model.jobs import Grant, JobStatus, TimeLimits
from dask_slurmpool.model.ledger import Node, NodeKey
from dask_slurmpool.model.offers import NodeClass
from dask_slurmpool.model.sizes import Size
from dask_slurmpool.model.tunables import COMMAND_TIMEOUT
from dask_slurmpool.slurm.refusals import failed_submission
from dask_slurmpool.slurm.site import Site, Unavailable, Unconfirmed

from .clock import later, now


class Leases:
    advice = "Fix the route."

    def __init__(self):
        self.open = {}
        self.silent_since = {}  # by node
        self._tokens = itertools.count()

    def grant(self, on_drop, on_take, place):
        lease = Lease(self, str(next(self._tokens)), on_drop, on_take, place)
        self.open[lease.token] = lease
        return lease

    async def silences(self):
        return {
            NodeKey(lease.place, lease.job.node): now()
            - self.silent_since.get(lease.job.node, now())
            for lease in self.open.values()
            if lease.job and lease.job.id in self.slurm.jobs
        }

    async def close(self):
        for lease in list(self.open.values()):
            lease.close()


class Lease:
    has_notice = False

    def __init__(self, leases, token, on_drop, on_take, place):
        self.leases, self.token, self.on_drop, self.on_take = leases, token, on_drop, on_take
        self.place, self.job, self.taken = place, None, asyncio.Event()

    def script(self):
        return self.token

    async def give_back(self):
        pass

    def close(self):
        """The job notices, and ends itself."""
        if self.leases.open.pop(self.token, None) and self.job:
            later(self.leases.slurm.self_cancel_takes, self.leases.slurm.end, self.job.id, False)


@dataclass
class Job:
    id: str
    token: str
    partition: str
    exclude: frozenset
    size: Size
    whole: bool
    node: str | None = None
    began: float = 0
    ends_at: float = math.inf
    renamed: bool = False


class Slurm(Site):
    """Two partitions, and one node a job. `jobs` are those that are pending or running."""

    def __init__(self, leases, nodes, size, walltime, shared):
        self.leases, self.walltime, leases.slurm = leases, walltime, self
        self.shared = self.says_shared = shared
        self.most_cores, self.cpu_seconds = math.inf, 0  # of one job; billed for ended ones
        self.sizes = {"main": size, "gpu": size._replace(gpus=2)}
        self.names = frozenset(f"n{number:04}" for number in range(nodes))
        self.nodes = {"main": self.names, "gpu": frozenset(["g0", "g1"])}
        self.free = {
            name: dict.fromkeys(sorted(nodes), self.sizes[name])
            for name, nodes in self.nodes.items()
        }
        self.jobs, self.queue, self.final, self.calls = {}, {}, {}, []
        self.full = {}  # what is left of nodes that have no core free
        self.closed = set()  # partitions that start no job
        self.failing, self.hanging = set(), set()  # calls, by name
        self.refusing = {}  # a partition, and what is said to each submission there
        self.submissions = []  # what the next ones get: Slurm's words, or "unconfirmed"
        self.state = None  # a word to report for every job
        self.reason, self.limits = "Priority", TimeLimits()
        self.lease_takes, self.self_cancel_takes = 0.05, 5
        self.tells_progress = False
        self._ids = itertools.count(1)

    @property
    def down(self):
        return bool(self.failing)

    @down.setter
    def down(self, value):
        self.failing = {"submit", "query", "describe", "cancel", "limits"} if value else set()

    async def _call(self, name):
        self.calls.append((now(), name))
        await asyncio.sleep(COMMAND_TIMEOUT if name in self.hanging else 0.001)
        if name in self.failing | self.hanging:
            raise Unavailable("Unable to contact slurm controller")

    async def survey(self, kind):
        name = partition_of(kind)
        return (NodeClass(self.nodes[name], self.sizes[name], shareable=self.says_shared),)

    async def vacancies(self, kind, names):
        await self._call("vacancies")
        return list(self.free[partition_of(kind)].values())

    def occupy(self, cores):
        """Other people's jobs hold this many cores of every node; a negative number frees them."""
        for name in self.names:
            self._change("main", name, Size(-cores))
        self.schedule()

    def _change(self, partition, node, by):
        free = self.free[partition]
        free[node] = free.get(node, self.full.get(node, Size())).plus(by)
        if not free[node].cores:
            self.full[node] = free.pop(node)

    async def submit(self, request, lease):
        await self._call("submit")
        partition = partition_of(request.kind)
        words = self.submissions.pop(0) if self.submissions else self.refusing.get(partition)
        if request.exclude >= self.nodes[partition]:
            words = "Requested node configuration is not available"
        whole, size = request.whole or not self.shared, self.sizes[partition]
        if not whole:
            size = request.expected.plus(Size(memory=request.own_memory))
        if size.cores > self.most_cores:
            words = "QOSMaxCpuPerJobLimit"
        if words not in (None, "unconfirmed"):
            raise failed_submission(words)
        job = Job(str(next(self._ids)), lease, partition, request.exclude, size, whole)
        self.jobs[job.id] = self.queue[job.id] = job
        self.schedule()
        if words:
            raise Unconfirmed("Socket timed out")
        return job.id

    def schedule(self):
        for job in list(self.queue.values()):
            free = {} if job.partition in self.closed else self.free[job.partition]
            fitting = (name for name, size in free.items() if size.holds(job.size))
            if node := next((name for name in fitting if name not in job.exclude), None):
                del self.queue[job.id]
                self._change(job.partition, node, Size().minus(job.size))
                job.node, job.began, job.ends_at = node, now(), now() + self.walltime
                later(self.lease_takes, self._take_lease, job)
                if self.walltime < math.inf:
                    later(self.walltime + 5, self.end, job.id, True, "TIMEOUT")

    def _take_lease(self, job):
        if (lease := self.leases.open.get(job.token)) is None:
            self.end(job.id)
        elif job.id in self.jobs:
            lease.job = job
            lease.taken.set()
            lease.on_take()

    def end(self, job_id, noticed=True, state=None):
        """With no final `state`, the job is forgotten at once."""
        self.queue.pop(job_id, None)
        if (job := self.jobs.pop(job_id, None)) and job.node:
            self._change(job.partition, job.node, job.size)
            self.cpu_seconds += job.size.cores * (now() - job.began)
            if state:
                self.final[job_id] = state
            if noticed and (lease := self.leases.open.get(job.token)) and lease.taken.is_set():
                lease.on_drop(job.node, False)
            self.on_end(job_id)
            self.schedule()

    async def query(self, job_ids):
        await self._call("query")
        return {job_id: JobStatus(state) for job_id, state in self.final.items()} | {
            job.id: JobStatus(self.state or "RUNNING", job.ends_at - now(), frozenset([job.node]))
            if job.node
            else JobStatus("PENDING", reason=self.reason)
            for job in self.jobs.values()
            if not job.renamed or job.id in job_ids
        }

    def progress(self, job_id):
        has_node = job_id in self.jobs and self.jobs[job_id].node
        return self.tells_progress if has_node and self.tells_progress else "unknown"

    async def describe(self, job_id):
        await self._call("describe")
        if (job := self.jobs.get(job_id)) is None:
            raise Unavailable("Invalid job id specified")
        node = Node(job.node, job.size, portion=job.size.cores / self.sizes[job.partition].cores)
        return Grant((node,), self.walltime, job.ends_at - now())

    async def time_limits(self, job_id):
        await self._call("limits")
        return self.limits

    def failed_before_start(self, job_id):
        return ""

    async def cancel(self, job_ids):
        await self._call("cancel")
        for job_id in job_ids:
            self.end(job_id, noticed=False)

    async def cancel_all(self, job_ids):
        await self.cancel([*job_ids, *(job.id for job in self.jobs.values() if not job.renamed)])

    async def close(self):
        pass


def partition_of(kind):
    return dict(kind.source).get("partition", "main")
