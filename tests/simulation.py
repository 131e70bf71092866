"""The real reconciler, planner, job manager and shutdown, around a simulated site and scheduler."""

import asyncio
import inspect
import itertools
import math
import selectors
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from types import SimpleNamespace

from dask_slurmpool import LaunchError
from dask_slurmpool.model import events
from dask_slurmpool.model.failures import Fault
from dask_slurmpool.model.jobs import Grant, JobStatus, TimeLimits
from dask_slurmpool.model.kinds import kind_name
from dask_slurmpool.model.ledger import Node, NodeKey
from dask_slurmpool.model.offers import NodeClass
from dask_slurmpool.model.sizes import Size
from dask_slurmpool.model.targets import Batch, Demand, Load, Observation
from dask_slurmpool.model.tunables import COMMAND_TIMEOUT, OWN_MEMORY
from dask_slurmpool.server.backends import Backends
from dask_slurmpool.server.inbox import Inbox
from dask_slurmpool.server.jobs import JobManager
from dask_slurmpool.server.preflight import Preflight
from dask_slurmpool.server.reconciler import Reconciler
from dask_slurmpool.server.server import pool_config
from dask_slurmpool.settings.cluster import Settings
from dask_slurmpool.shell.local import LocalShell
from dask_slurmpool.slurm.refusals import failed_submission
from dask_slurmpool.slurm.site import Site, Unavailable, Unconfirmed

GIB = 2**30
KINDS = {
    "small": {"cores": 1, "memory": "2GiB"},
    "large": {"cores": 8, "memory": "40GiB", "imports": ["json"]},
}
WITH_GPUS = {**KINDS, "gpu": {"cores": 4, "memory": "8GiB", "gpus": 1, "queue": "gpu"}}

# The calls that cross from the pool's own code to a backend, or back.
EDGES = [
    (backend, method)
    for backend, methods in {
        "slurm": "survey vacancies submit query progress describe time_limits protect_lease "
        "failed_before_start cancel cancel_all close",
        "leases": "grant silences",
        "agents": "prepare start_agent stop_agent start_workers stop_worker retime leave "
        "leave_all have_left close",
        "work": "observe load state_of drain remove_workers remove_leftovers blame fail",
        "jobs": "submit release allocations query_soon keep_fresh",
    }.items()
    for method in methods.split()
]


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


def later(seconds, action, *arguments):
    asyncio.get_running_loop().call_later(seconds, action, *arguments)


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


class Agents:
    """`workers` are the processes that exist, whatever the ledger says."""

    def __init__(self, post, work):
        self.post, self.work = post, work
        self.workers = defaultdict(dict)  # by node; each name with its kind
        self.job_of = {}
        self.broken = set()  # nodes
        self.stuck, self.unstoppable = set(), set()  # workers
        self.launches, self.started_early, self.stopped_agents = [], [], []
        self.leaving_takes = 0

    async def prepare(self, kind):
        pass

    def start_agent(self, held, node, kind, early=False):
        self.started_early.append((node.name, kind.name))
        self.workers[node.key] |= {}

    def stop_agent(self, key, kind):
        self.stopped_agents.append((key.name, kind.name))
        here = self.workers.get(key, {})
        self._end(key, [name for name, its in here.items() if its.software == kind.software])
        return "the agent's output"

    def start_workers(self, held, node, kind, workers):
        names = tuple(worker.name for worker in workers)
        self.launches.append(node.name)
        self.job_of[node.key] = held.job_id
        self.workers[node.key] |= dict.fromkeys(names, kind)
        later(1, self._started, node.key, names)

    def _started(self, key, names):
        if key.name in self.broken and key in self.workers:
            self.kill(key, Fault(LaunchError(f"{key.name} is broken")))
        for name in names:
            if name in self.workers.get(key, ()) and name not in self.stuck:
                self.work.join(name)

    def kill(self, key, fault=None):
        names = tuple(self.workers.get(key, ()))
        self._end(key, names)
        self.workers.pop(key, None)
        self.post(events.AgentEnded(key, names, fault))

    def job_ended(self, job_id):
        for key in [key for key, its in self.job_of.items() if its == job_id]:
            del self.job_of[key]
            if key in self.workers:
                self.kill(key)

    def stop_worker(self, key, name):
        if name not in self.unstoppable:
            self._end(key, [name])
            self.post(events.WorkerRemoved(name))

    def _end(self, key, names):
        for name in names:
            self.workers.get(key, {}).pop(name, None)
            self.work.disconnect(name)

    def retime(self, nodes, ends_at):
        pass

    def leave(self, key):
        self._end(key, list(self.workers.get(key, ())))
        self.workers.pop(key, None)
        self.job_of.pop(key, None)

    async def leave_all(self):
        for key in list(self.workers):
            self._end(key, list(self.workers.pop(key)))

    async def have_left(self):
        await asyncio.sleep(self.leaving_takes)

    async def close(self):
        pass


class Work:
    """The scheduler. Tasks stay as they are set, unless `finishing` is on."""

    def __init__(self, post):
        self.post = post
        self.demand = defaultdict(Demand)
        self.workers, self.drains = set(), {}
        self.per_kind = Counter()
        self.loads, self.failed, self.blamed = {}, {}, []
        self.drain_takes, self.failing_drains, self.missed_events = 0, 0, 0
        self.finishing, self.longest_task = False, 0

    async def observe(self, kinds, adaptive):
        ran = [name for name in kinds if self.demand[name].tasks and self.per_kind[name]]
        for name in ran if self.finishing else ():
            self.set_tasks(name, max(0, self.demand[name].tasks - self.per_kind[name]))
        demand = {name: self.demand[name] for name in kinds}
        return Observation(demand, ran=bool(ran), longest_task=self.longest_task)

    def set_tasks(self, kind, tasks, duration=None):
        batches = [Batch(tasks, duration)] * bool(tasks)
        self.demand[kind] = replace(self.demand[kind], batches=batches)

    def join(self, name):
        self.workers.add(name)
        self.per_kind[kind_name(name)] += 1
        self._tell(events.WorkerJoined(name))

    def disconnect(self, name):
        if name in self.workers:
            self.workers.remove(name)
            self.per_kind[kind_name(name)] -= 1
            self._tell(events.WorkerDisconnected(name))

    def _tell(self, event):
        if self.missed_events:
            self.missed_events -= 1
        else:
            self.post(event)

    def load(self, name):
        return self.loads.get(name, Load())

    def state_of(self, name):
        return (
            "draining" if name in self.drains else "running" if name in self.workers else "absent"
        )

    def drain(self, name, at_once, deadline):
        self.drains[name] = turn = object()
        later(0 if at_once else self.drain_takes, self._drained, name, turn)

    def _drained(self, name, turn):
        if self.drains.get(name) is not turn:
            return
        del self.drains[name]
        if self.failing_drains:
            self.failing_drains -= 1
            self.post(events.DrainFailed(name, "The drain broke"))
        else:
            self.disconnect(name)
            self._tell(events.WorkerDrained(name))

    def remove_workers(self, names, cause, at_walltime=False, suspect=False):
        for name in names:
            self.disconnect(name)

    def remove_leftovers(self):
        pass

    def keep_connections(self, seconds):
        pass

    def blame(self, names, what):
        self.blamed.append(what)

    def fail(self, kind, error, spare_general):
        self.failed[kind] = error
        if self.finishing:
            self.set_tasks(kind, 0)


class Files:
    limit, claimed = math.inf, 0

    @property
    def available(self):
        return self.limit

    def claim(self, files):
        self.claimed = files


class Simulation:
    def __init__(
        self,
        kinds,
        nodes=8,
        size=(16, 64 * GIB, 0),
        walltime=math.inf,
        loop=None,
        shared=False,
        **more,
    ):
        self.loop = loop or VirtualLoop()
        settings = Settings.read({"site": "ssh://simulated", "kinds": kinds, **more})
        self.inbox, self.leases, self.files = Inbox(), Leases(), Files()
        post = self.post = self.inbox.post
        self.slurm = Slurm(
            self.leases, nodes, Size(*size).plus(Size(memory=OWN_MEMORY)), walltime, shared
        )
        self.work = Work(post)
        self.agents = Agents(post, self.work)
        self.slurm.on_end = self.agents.job_ended
        # Through lambdas, so that `spoil` reaches these too.
        self.jobs = JobManager(
            self.slurm, self.leases, post, settings.start_timeout, lambda: self.agents.have_left()
        )
        preflight = Preflight(self.slurm, lambda kind: self.agents.prepare(kind), post)
        context = SimpleNamespace(settings=settings)
        self.backends = Backends(
            context,
            self.leases,
            self.slurm,
            LocalShell(),
            self.jobs,
            self.agents,
            preflight,
            self.files,
        )
        self.reconciler = Reconciler(pool_config(settings), self.inbox, self.backends, self.work)
        for kind in settings.first_kinds():
            self.inbox.add_kind(kind)
        self._task = self.loop.create_task(self._serve())

    async def _serve(self):
        self.backends.tasks.start(self.jobs.run())
        try:
            await self.reconciler.run()
        finally:
            await self.backends.close()

    @property
    def ledger(self):
        return self.reconciler.snapshot

    @property
    def closed(self):
        return self._task.done()

    def target(self, kind, workers):
        """With None, for every kind."""
        self.inbox.set_target(kind, workers)

    def do(self, action, *arguments):
        """Call something that needs the running loop."""
        self.loop.call_soon(action, *arguments)

    def spoil(self, backend, method, times=1):
        """Its next calls raise an error that no code expects."""
        owner = getattr(self, backend)
        real, left = getattr(owner, method), itertools.count(times, -1)

        def spoilt(*arguments, **keywords):
            if next(left) > 0:
                raise ZeroDivisionError(f"{backend}.{method}")
            return real(*arguments, **keywords)

        async def awaited(*arguments, **keywords):
            return await spoilt(*arguments, **keywords)

        setattr(owner, method, awaited if inspect.iscoroutinefunction(real) else spoilt)

    def run(self, seconds):
        self.loop.run_until_complete(asyncio.sleep(seconds))
        if self.closed and not self._task.cancelled():
            self._task.result()

    def running(self):
        return {name: kind.running for name, kind in self.ledger.kinds.items()}

    def calls(self, name=None, since=0):
        """When Slurm was called."""
        return [at for at, what in self.slurm.calls if at > since and name in (None, what)]

    def close_pool(self):
        self._task.cancel()
        self.loop.run_until_complete(asyncio.wait([self._task]))

    def close(self):
        self.close_pool()
        for task in (tasks := asyncio.all_tasks(self.loop)):
            task.cancel()
        if tasks:
            self.loop.run_until_complete(asyncio.wait(tasks))
        self.loop.close()
