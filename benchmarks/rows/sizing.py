"""Tasks whose memory differs widely, on nodes where memory is what runs out first."""

import contextlib
import random
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from tests.docker_slurm import as_root

from .. import rig
from ..clusters import NODE_CPUS, Make, best, opened
from ..row import POOL, Contender, Gain, Limit, Measure, Row, Values

LARGEST = "jobqueue, sized for the largest task"

_MB = 10**6
_NODE_MIB = 8000
_SECONDS = 5
# The largest task, a worker's own memory, and the 5% at which Dask kills it, go into this thrice.
_WORKERS_IF_LARGEST = 3


def _needs() -> list[int]:
    megabytes = [200] * 190 + [380 + 180 * step for step in range(10)]
    random.Random(0).shuffle(megabytes)
    return megabytes


def memory(make: Make, workers: int, in_subprocess: bool) -> Values:
    """200 tasks, of which 190 need 200 MB and the rest from 380 MB to 2 GB, in a shuffled order.

    Each task fills its memory and sleeps for 5 s. Jobs take a whole node, of which they may have
    8,000 MiB. The pool is told `memory="300MB"` and runs 16 workers, one for each core; it may
    take more nodes if it needs them. dask-jobqueue at its best has three workers of
    2.6 GiB, since four would be too small for the largest task. The clock runs from `scale` to
    the last result. Node-seconds are from `sacct`.
    """

    def task(megabytes: int) -> int:
        if in_subprocess:
            program = f"import time; held = b'x' * {megabytes * _MB}; time.sleep({_SECONDS})"
            subprocess.run([sys.executable, "-Sc", program], check=True)
        else:
            import numpy

            held = numpy.ones(megabytes * _MB, "u1")
            time.sleep(_SECONDS)
            del held
        return megabytes

    def logged(number: int, megabytes: int) -> int:
        with log.open("a") as file:
            print(number, file=file)
        return task(megabytes)

    needs, log = _needs(), Path("runs").resolve()
    with _small_nodes() as partition, opened(make(partition)) as (cluster, client):
        start = time.perf_counter()
        cluster.scale(workers)
        if client.gather(client.map(logged, range(len(needs)), needs)) != needs:
            raise RuntimeError("The tasks gave wrong results.")
        yield "done", time.perf_counter() - start
    yield "cost", rig.node_seconds()
    runs = Counter(map(int, log.read_text().split()))
    yield "again", sum(times > 1 for times in runs.values())
    yield "innocent", sum(times > 1 and needs[number] == 200 for number, times in runs.items())


@contextlib.contextmanager
def _small_nodes() -> Iterator[str]:
    name = "smallmemory"
    options = f"Nodes=node0[1-3] OverSubscribe=EXCLUSIVE MaxMemPerNode={_NODE_MIB}"
    delete = f"scontrol delete PartitionName={name}"
    as_root("controller", f"{delete}; scontrol create PartitionName={name} {options}")
    try:
        yield name
    finally:
        rig.wait_for_empty_queue()
        as_root("controller", delete)


def _pool(partition: str) -> Any:
    from dask_slurmpool import SlurmCluster

    return SlurmCluster(cores=1, memory="300MB", queue=partition)


def _for_the_largest(partition: str) -> Any:
    return best(
        processes=_WORKERS_IF_LARGEST,
        queue=partition,
        job_mem=f"{_NODE_MIB}M",
        worker_extra_args=[f"--memory-limit={_NODE_MIB // _WORKERS_IF_LARGEST}MiB"],
    )


def _row(in_subprocess: bool, method: str | None, where: str) -> Row:
    run = partial(memory, in_subprocess=in_subprocess)
    return Row(
        method,
        {
            POOL: Contender(partial(run, _pool, NODE_CPUS)),
            LARGEST: Contender(partial(run, _for_the_largest, _WORKERS_IF_LARGEST), slow=True),
        },
        {
            "done": Measure(f"Uneven memory{where}: until the last result"),
            "cost": Measure(f"Uneven memory{where}: node-seconds", "node-s"),
            "again": Measure("Tasks that ran more than once", "tasks"),
            "innocent": Measure(f"Uneven memory{where}: killed within their limit", "tasks"),
        },
        (Gain("cost", (LARGEST,), 3), Gain("done", (LARGEST,), 1, True), Limit("innocent", 0)),
        timeout=900,
    )


MEMORY = _row(False, memory.__doc__, "")
IN_SUBPROCESSES = _row(
    True,
    "The same as `memory`, but each task's memory is in a program that it runs.",
    " in programs",
)
