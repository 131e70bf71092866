"""Simulated agents, and a scheduler for their workers."""

import asyncio
import math
from collections import Counter, defaultdict
from dataclasses import replace

from dask_slurmpool import LaunchError
from dask_slurmpool.model import events
from dask_slurmpool.model.failures import Fault
from dask_slurmpool.model.kinds import kind_name
from dask_slurmpool.model.routes import ALONE, SIZES
from dask_slurmpool.model.targets import Batch, Demand, Load, Observation

from .clock import later


class Agents:
    """`workers` are the processes that exist, whatever the ledger says."""

    def __init__(self, post, work):
        self.post, self.work = post, work
        self.workers = defaultdict(dict)  # by node; each name with its kind
        self.job_of = {}
        self.broken = set()  # nodes
        self.stuck, self.unstoppable = set(), set()  # workers
        self.launches, self.started_early, self.stopped_agents = [], [], []
        self.leaving_takes, self.answers = 0, []

    async def prepare(self, kind):
        pass

    def start_agent(self, held, node, kind, workers, early=False):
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

    def lend(self, key, name, loan, hand_over):
        self.answers.append((name, loan, hand_over))

    async def refresh(self, driver):
        return []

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


class Router:
    """Sizes are asked for in `asked`, and their kinds' tasks are then set by the test."""

    sizes = (*SIZES, ALONE)

    def __init__(self):
        self.rerouting = self.reruns = self
        self.asked, self.resolved, self.routes = [], {}, None

    def connect(self, next_round, refresh, plan_rerun):
        self.plan = plan_rerun

    def set_routes(self, routes):
        self.routes = routes

    def unresolved(self):
        return list(self.asked)

    async def resolve(self, needs, outcome, pause):
        self.asked.remove(needs)
        self.resolved[needs] = outcome

    def take_from(self, name, keys, stuck):
        return bool(keys)


class Work:
    """The scheduler. Tasks stay as they are set, unless `finishing` is on."""

    def __init__(self, post):
        self.post, self.router = post, Router()
        self.demand = defaultdict(Demand)
        self.workers, self.drains = set(), {}
        self.per_kind = Counter()
        self.loads, self.failed, self.blamed = {}, {}, []
        self.drain_takes, self.failing_drains, self.missed_events = 0, 0, 0
        self.finishing, self.longest_task = False, 0
        self.durations, self.refused = {}, {}
        self.can_park, self.parking_takes = True, 0

    async def observe(self, kinds, adaptive):
        ran = [name for name in kinds if self.demand[name].tasks and self.per_kind[name]]
        for name in ran if self.finishing else ():
            self.set_tasks(name, max(0, self.demand[name].tasks - self.per_kind[name]))
        demand = {name: self.demand[name] for name in kinds}
        return Observation(
            demand,
            ran=bool(ran),
            longest_task=self.longest_task,
            durations=self.durations,
            can_park=self.can_park,
            parking_takes=self.parking_takes,
        )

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

    def explain(self, names, cause):
        pass

    def refuse(self, names, functions):
        self.refused |= dict.fromkeys(names, functions)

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
