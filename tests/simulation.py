"""The real loop, planner and clerk, around a simulated Slurm, nodes and scheduler."""

import asyncio
import itertools
import math
import selectors
from collections import defaultdict
from dataclasses import dataclass, replace

from dask_slurmpool.errors import LaunchError
from dask_slurmpool.model import events
from dask_slurmpool.model.failures import Fault
from dask_slurmpool.model.jobs import Grant, JobStatus
from dask_slurmpool.model.ledger import Node
from dask_slurmpool.model.offers import NodeClass
from dask_slurmpool.model.sizes import Size
from dask_slurmpool.model.targets import Batch, Demand, Load, Observation
from dask_slurmpool.model.tunables import OWN_MEMORY
from dask_slurmpool.server.jobs import JobManager
from dask_slurmpool.server.preflight import Preflight
from dask_slurmpool.server.reconciler import Inbox, Reconciler
from dask_slurmpool.server.state import Backends
from dask_slurmpool.settings.cluster import Settings
from dask_slurmpool.slurm.site import Site, Unavailable, Unconfirmed

GIB = 2**30
KINDS = {
    "small": {"cores": 1, "memory": "2GiB"},
    "large": {"cores": 8, "memory": "40GiB", "imports": ["json"]},
}


class VirtualLoop(asyncio.SelectorEventLoop):
    """Jumps to the next timer instead of waiting for it."""

    def __init__(self):
        self.now = 1000.0
        selector = selectors.SelectSelector()
        selector.select = self._jump
        super().__init__(selector)

    def time(self):
        return self.now

    def _jump(self, timeout):
        self.now += timeout
        return []


def now():
    return asyncio.get_running_loop().time()


class Leases:
    advice = "Mend the route."

    def __init__(self):
        self.open = {}
        self._tokens = itertools.count()

    def grant(self, on_drop, on_take):
        lease = Lease(self, str(next(self._tokens)), on_drop, on_take)
        self.open[lease.token] = lease
        return lease


class Lease:
    def __init__(self, leases, token, on_drop, on_take):
        self.leases, self.token, self.on_drop, self.on_take = leases, token, on_drop, on_take
        self.taken = asyncio.Event()

    def script(self):
        return self.token

    async def give_back(self):
        pass

    def close(self):
        self.leases.open.pop(self.token, None)


@dataclass
class Job:
    id: str
    token: str
    exclude: frozenset
    node: str | None = None
    ends_at: float = math.inf


class Slurm(Site):
    """One node a job. `jobs` are those that are pending or running."""

    def __init__(self, leases, nodes, size, walltime):
        self.leases, self.size, self.walltime = leases, size, walltime
        self.names = frozenset(f"n{number:04}" for number in range(nodes))
        self.free = dict.fromkeys(sorted(self.names))
        self.jobs, self.queue, self.calls = {}, {}, []
        self.down = self.closed = False  # the controller; the queue
        self.submissions = []  # what the next ones do: an exception, or "unconfirmed"
        self.secretive = False  # whether it refuses to describe jobs
        self.state = None  # a word to report for every job
        self.lease_takes = 0.05
        self.tells_progress = False
        self._ids = itertools.count(1)

    async def _call(self, name):
        self.calls.append((now(), name))
        await asyncio.sleep(0.001)
        if self.down:
            raise Unavailable("Unable to contact slurm controller")

    async def survey(self, kind):
        return (NodeClass(self.names, self.size, shareable=False),)

    async def submit(self, request, lease):
        await self._call("submit")
        outcome = self.submissions.pop(0) if self.submissions else None
        if isinstance(outcome, Exception):
            raise outcome
        job = Job(str(next(self._ids)), lease, request.exclude)
        self.jobs[job.id] = self.queue[job.id] = job
        self.schedule()
        if outcome == "unconfirmed":
            raise Unconfirmed("Socket timed out")
        return job.id

    def schedule(self):
        for job in list(self.queue.values()) if self.free and not self.closed else ():
            if node := next((name for name in self.free if name not in job.exclude), None):
                del self.free[node], self.queue[job.id]
                job.node, job.ends_at = node, now() + self.walltime
                asyncio.get_running_loop().call_later(self.lease_takes, self._take_lease, job)

    def _take_lease(self, job):
        if (lease := self.leases.open.get(job.token)) is None:
            self.end(job.id)
        elif job.id in self.jobs:
            lease.taken.set()
            lease.on_take()

    def end(self, job_id, noticed=True):
        self.queue.pop(job_id, None)
        if (job := self.jobs.pop(job_id, None)) and job.node:
            self.free[job.node] = None
            if noticed and (lease := self.leases.open.get(job.token)) and lease.taken.is_set():
                lease.on_drop(job.node, False)
            self.schedule()

    async def query(self):
        await self._call("query")
        return {
            job.id: JobStatus(self.state or "RUNNING", job.ends_at - now(), frozenset([job.node]))
            if job.node
            else JobStatus("PENDING", reason="Priority")
            for job in self.jobs.values()
        }

    def progress(self, job_id):
        has_node = job_id in self.jobs and self.jobs[job_id].node
        return "ready" if has_node and self.tells_progress else "unknown"

    async def describe(self, job_id):
        await self._call("describe")
        if (job := self.jobs.get(job_id)) is None or self.secretive:
            raise Unavailable("Invalid job id specified")
        return Grant((Node(job.node, self.size),), self.walltime, job.ends_at - now())

    def failed_before_start(self, job_id):
        return ""

    async def cancel(self, job_ids):
        await self._call("cancel")
        for job_id in job_ids:
            self.end(job_id, noticed=False)


class Agents:
    def __init__(self, post):
        self.post = post
        self.workers = defaultdict(set)
        self.broken = set()  # nodes
        self.launches, self.warmed, self.cooled = [], [], []
        self.leaving_takes = 0

    async def prepare(self, kind):
        pass

    def warm(self, held, node, kind, too_soon=False):
        self.warmed.append((node.name, kind.name))
        self.workers[node.key] |= set()

    def cool(self, key, kind):
        self.cooled.append((key.name, kind.name))

    def start(self, held, node, kind, workers):
        names = tuple(worker.name for worker in workers)
        self.launches.append(node.name)
        self.workers[node.key].update(names)
        asyncio.get_running_loop().call_later(1, self._started, node.key, names)

    def _started(self, key, names):
        if key.name in self.broken and key in self.workers:
            self.kill(key, Fault(LaunchError(f"{key.name} is broken")))
        for name in names:
            if name in self.workers.get(key, ()):
                self.post(events.WorkerJoined(name))

    def kill(self, key, fault=None):
        self.post(
            events.WorkerRemoved(tuple(sorted(self.workers.pop(key))), fault, with_agent=True)
        )

    def stop(self, key, name):
        if name in self.workers.get(key, ()):
            self.workers[key].remove(name)
            self.post(events.WorkerRemoved((name,)))

    def retime(self, nodes, ends_at):
        pass

    def leave(self, key):
        self.workers.pop(key, None)

    async def have_left(self):
        await asyncio.sleep(self.leaving_takes)


class Work:
    def __init__(self, post):
        self.post = post
        self.demand = defaultdict(Demand)
        self.loads, self.failed = {}, {}

    async def observe(self, kinds, adaptive):
        demand = {name: self.demand[name] for name in kinds}
        return Observation(demand, busy=any(one.tasks for one in demand.values()))

    def set_tasks(self, kind, tasks, duration=None):
        self.demand[kind] = replace(
            self.demand[kind], batches=[Batch(tasks, duration)] * bool(tasks)
        )

    def load(self, name):
        return self.loads.get(name, Load())

    def drain(self, name, at_once, deadline):
        self.post(events.WorkerDrained(name))

    def forget(self, names, at_walltime=False):
        pass

    def fail(self, kind, error, spare_general=False):
        self.failed[kind] = error


class Files:
    limit, claimed = math.inf, 0

    @property
    def most(self):
        return self.limit

    def claim(self, files):
        self.claimed = files


class Simulation:
    def __init__(
        self, kinds, nodes=8, size=(16, 64 * GIB, 0), walltime=math.inf, loop=None, **more
    ):
        self.loop = loop or VirtualLoop()
        # Read as for the local site, which needs no Slurm, and then given a real site's limits.
        read = Settings.read({"site": "local", "kinds": kinds, **more})
        settings = replace(read, site=None, max_nodes=more.get("max_nodes"))
        inbox, leases = Inbox(), Leases()
        self.post = inbox.post
        self.slurm = Slurm(leases, nodes, Size(*size).plus(Size(memory=OWN_MEMORY)), walltime)
        self.agents, self.work, self.files = Agents(self.post), Work(self.post), Files()
        clerk = JobManager(
            self.slurm, leases, self.post, settings.start_timeout, self.agents.have_left
        )
        surveys = Preflight(self.slurm, self.agents.prepare, self.post)
        self.pool = Reconciler(
            settings, inbox, Backends(clerk, surveys, self.agents, self.work, self.files)
        )
        for kind in settings.first_kinds():
            self.post(events.KindAdded(kind))
        self._tasks = [self.loop.create_task(work) for work in (self.pool.run(), clerk.run())]

    @property
    def ledger(self):
        return self.pool.snapshot

    def wish(self, kind, wish):
        self.post(events.TargetSet((kind,) if isinstance(kind, str) else kind, wish))

    def do(self, action, *arguments):
        """Call something that needs the running loop."""
        self.loop.call_soon(action, *arguments)

    def run(self, seconds):
        waiting = asyncio.wait(self._tasks, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        for ended in self.loop.run_until_complete(waiting)[0]:
            ended.result()

    def running(self):
        return {name: kind.running for name, kind in self.ledger.kinds.items()}

    def calls(self, name=None, since=0):
        """When Slurm was called."""
        return [at for at, what in self.slurm.calls if at > since and name in (None, what)]

    def close(self):
        for task in (tasks := asyncio.all_tasks(self.loop)):
            task.cancel()
        if tasks:
            self.loop.run_until_complete(asyncio.wait(tasks))
        self.loop.close()
