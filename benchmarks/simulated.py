"""The real recovery loop and task counting, around a simulated site of 100 and 1,000 nodes.

Each size runs in a fresh process, on the real clock. Five kinds are scaled to fill 64-core nodes,
with 100 waiting tasks a node; then they adapt to those tasks for five seconds; then they are scaled
to half, and to zero. Time is the process's CPU time, the simulation's own included.
Memory is traced in one run of its own. Dask's scheduler is not part of it.
"""

import asyncio
import gc
import json
import subprocess
import sys
import time
import tracemalloc
from statistics import median
from types import SimpleNamespace

import click
from distributed.scheduler import TaskPrefix

from dask_slurmpool.dask_internals.demand import RunnableTasks, kind_for
from dask_slurmpool.model.targets import UNLIMITED, Adapt, Demand, Observation
from tests.simulation import GIB, Simulation

SIZES = (100, 1000)
REPEATS = 5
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


def measure(nodes, trace_memory):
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
    held = len(sim.ledger.nodes)
    sim.target(None, Adapt(maximum=UNLIMITED._replace(workers=5 * each)))
    sim.run(5)
    scale(each // 2)
    scale(0)
    while sim.slurm.jobs:
        sim.run(0.25)
    sim.close()
    if trace_memory:
        return {"peak memory (MiB)": tracemalloc.get_traced_memory()[1] / 2**20}
    return {
        "nodes held": held,
        "workers": 5 * each,
        "CPU seconds": time.process_time() - began,
        "longest stretch of ours (ms)": 1000 * stretches.ours,
        "longest garbage collection (ms)": 1000 * stretches.collection,
    }


def in_fresh_process(*arguments):
    command = [sys.executable, "-m", "benchmarks.simulated", "--nodes", *map(str, arguments)]
    return json.loads(subprocess.check_output(command))


def compare():
    runs = {size: [] for size in SIZES}
    memory = {size: in_fresh_process(size, "--memory") for size in SIZES}
    for _ in range(REPEATS):
        for size in SIZES:
            runs[size].append(in_fresh_process(size) | memory[size])
    print("| Simulated | 100 nodes | 1,000 nodes | Ratio |\n|---|---|---|---|")
    for name in runs[SIZES[0]][0]:
        small, large = ([run[name] for run in runs[size]] for size in SIZES)
        cells = (f"{median(v):,.1f} ({min(v):,.1f} to {max(v):,.1f})" for v in (small, large))
        print(f"| {name} | {' | '.join(cells)} | {median(large) / median(small):.1f} |")


@click.command(help=__doc__)
@click.option("--nodes", type=click.IntRange(1), help="Make one run of this size.")
@click.option("--memory", is_flag=True, help="Trace that run's memory instead of its time.")
def main(nodes, memory):
    if nodes:
        print(json.dumps(measure(nodes, memory)))
    else:
        compare()


if __name__ == "__main__":
    main()
