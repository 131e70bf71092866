"""What a pool costs its driver's host, on the Docker Slurm and at sizes that it cannot have."""

import asyncio
import gc
import time
import tracemalloc
from functools import partial
from types import SimpleNamespace

import psutil

from ..clusters import pool
from ..row import Contender, Measure, Row, Values

KINDS = {f"kind{n}": {"cores": 1, "memory": f"{n}GiB"} for n in range(1, 6)}


class Stretches:
    """The longest callback of the event loop, and apart from it the longest garbage collection."""

    def __init__(self):
        self.ours = self.collection = self._collecting = 0.0
        run = asyncio.Handle._run

        def timed(handle):
            began = time.thread_time() - self._collecting
            run(handle)
            self.ours = max(self.ours, time.thread_time() - self._collecting - began)

        asyncio.Handle._run = timed
        gc.callbacks.append(self._on_collection)

    def _on_collection(self, phase, info):
        if phase == "start":
            self._began = time.thread_time()
        else:
            took = time.thread_time() - self._began
            self._collecting += took
            self.collection = max(self.collection, took)


def simulated(nodes: int) -> Values:
    """The real recovery loop and task counting, around a simulated site.

    Five kinds are scaled to fill 64-core nodes, with 100 waiting tasks a node. Then they adapt to
    those tasks for five seconds, and are scaled to half, and to zero. Time is the process's CPU
    time, the simulation's own included. Memory is traced in a second pass. Dask's scheduler is not
    part of it.
    """
    yield from _simulate(nodes, trace_memory=False).items()
    yield from _simulate(nodes, trace_memory=True).items()


def _simulate(nodes, trace_memory):
    from distributed.scheduler import TaskPrefix

    from dask_slurmpool.dask_internals.demand import RunnableTasks, kind_for
    from dask_slurmpool.model.targets import UNLIMITED, Adapt, Demand, Observation
    from tests.simulation import GIB, Simulation

    sim = Simulation(KINDS, nodes + nodes // 10, (64, 256 * GIB, 0), loop=asyncio.new_event_loop())
    prefix, names = TaskPrefix("task"), list(KINDS)
    tasks = {
        key: SimpleNamespace(
            prefix=prefix,
            worker_restrictions=None,
            host_restrictions=None,
            resource_restrictions={names[key % 5]: 1},
        )
        for key in range(100 * nodes)
    }
    gc.freeze()  # so that collections take as long as the pool's objects make them, not Dask's
    stretches = Stretches()
    if trace_memory:
        tracemalloc.start()
    began = time.process_time()
    runnable = RunnableTasks(SimpleNamespace(tasks=tasks), lambda: None)
    for key in tasks:
        runnable.transition(key, "waiting", "no-worker")

    async def observe(kinds, adaptive):
        owners = ((kind_for(b.needs, list(kinds.values())), b) for b in runnable.buckets())
        return Observation({k.name: Demand([b.batch_for(k)]) for k, b in owners}, ran=True)

    def scale(each):
        for name in KINDS:
            sim.target(name, each)
        while (
            sum(sim.ledger.census.values()) != 5 * each or sum(sim.running().values()) != 5 * each
        ):
            sim.run(0.25)

    sim.work.observe = observe
    each = nodes * 64 // 5
    scale(each)
    sim.target(None, Adapt(maximum=UNLIMITED._replace(workers=5 * each)))
    sim.run(5)
    scale(each // 2)
    scale(0)
    while sim.slurm.jobs:
        sim.run(0.25)
    sim.close()
    if trace_memory:
        return {"memory": tracemalloc.get_traced_memory()[1] / 2**20}
    return {
        "workers": 5 * each,
        "cpu": time.process_time() - began,
        "hold": 1000 * stretches.ours,
        "collection": 1000 * stretches.collection,
    }


def footprint(submit: str) -> Values:
    """What the driver holds on its host, for one node and for four, with four-core workers."""
    me = psutil.Process()
    with pool(cores=4, submit=submit) as cluster:
        for nodes in _NODES:
            cluster.scale(4 * nodes)
            cluster.wait_for_workers(4 * nodes)
            alive = [one for one in me.children(recursive=True) if one.status() != "zombie"]
            theirs = sum(child.num_threads() for child in alive)
            counts = me.num_fds(), me.num_threads(), len(alive), theirs
            yield from zip((f"{what} {nodes}" for what in _HELD), counts, strict=True)


_NODES = {1: "One node", 4: "Four nodes"}
_HELD = ("descriptors", "threads", "child processes", "children's threads")

SIMULATED = Row(
    simulated.__doc__,
    {f"{nodes:,} nodes": Contender(partial(simulated, nodes)) for nodes in (100, 1000)},
    {
        "workers": Measure("Workers", ""),
        "cpu": Measure("CPU time"),
        "memory": Measure("Peak memory", "MiB"),
        "hold": Measure("Longest hold on the event loop", "ms"),
        "collection": Measure("Longest garbage collection, counted apart", "ms"),
    },
)
FOOTPRINT = Row(
    footprint.__doc__,
    {submit: Contender(partial(footprint, submit)) for submit in ("salloc", "sbatch")},
    {
        f"{what} {nodes}": Measure(f"{size}: {what}", "")
        for nodes, size in _NODES.items()
        for what in _HELD
    },
)
