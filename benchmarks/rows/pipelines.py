"""Stages that need different sizes. Tasks sleep: the nodes share too few real cores for more."""

import contextlib
import itertools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from .. import rig
from ..clusters import NODE_CPUS, best, naps, opened, pool
from ..row import POOL, Contender, Gain, Measure, Row, Run, Values

LARGE = "jobqueue, one large size"
STAGED = "jobqueue, a cluster per stage"

_STAGE_CORES = (1, 8, 4)
_STAGE_SECONDS = 4
_KINDS = {f"c{n}": {"cores": n, "threads": 1, "memory": f"{n}GiB"} for n in _STAGE_CORES}
_ONE_THREAD = ["--nthreads", "1"]
# A stream's batches: the tasks of each stage, by their cores; how many; seconds between them.
_BATCH = dict(zip(_STAGE_CORES, (4, 1, 1), strict=True))
_BATCHES = 8
_BEAT = 2


def pipeline() -> Values:
    """Three stages that need different worker sizes, on one whole node at a time.

    Sixteen tasks of one core feed two of eight cores, which feed four of four cores. Each task
    needs a worker process to itself, as pure-Python code does, and sleeps for 4 s, since four
    nodes on two cores could not really compute at once. The pool has three kinds, `adapt()` and
    `max_nodes=1`. dask-jobqueue, tuned as in `start`, has either two eight-core workers
    throughout, or a cluster for each stage with exactly the workers that it needs. Those
    clusters are made before the clock starts, and each is scaled up as its stage begins and
    down as it ends; scaling it earlier would trade node-seconds for time. The pool starts each
    stage's agent during the one before. Node-seconds are from `sacct`, until the last cluster is
    closed.
    """
    with opened(pool(kinds=_KINDS, max_nodes=1, queue="whole")) as (cluster, client):
        start = time.perf_counter()
        cluster.adapt()
        yield from _one_graph(client, start, routed=True)
    yield "cost", rig.node_seconds()


def _one_large_size() -> Values:
    with opened(_node_of(max(_STAGE_CORES))) as (cluster, client):
        start = time.perf_counter()
        cluster.scale(jobs=1)
        yield from _one_graph(client, start, routed=False)
    yield "cost", rig.node_seconds()


def _cluster_per_stage() -> Values:
    with contextlib.ExitStack() as stack:
        stages = [stack.enter_context(opened(_node_of(cores))) for cores in _STAGE_CORES]
        results: list[None] = []
        start = time.perf_counter()
        for cores, (cluster, client) in zip(_STAGE_CORES, stages, strict=True):
            cluster.scale(jobs=1)
            # Or the first to arrive would be sent two tasks.
            rig.wait_until(partial(_has, cluster, NODE_CPUS // cores), 0.02, 120, "workers")
            results = client.gather(naps(client, NODE_CPUS // cores, _STAGE_SECONDS, results))
            seconds = time.perf_counter() - start
            cluster.scale(0)
        yield "done", seconds
    yield "cost", rig.node_seconds()


def _has(cluster: Any, workers: int) -> bool:
    return len(cluster.scheduler_info["workers"]) >= workers


def _node_of(cores: int, workers: int | None = None) -> Any:
    return best(cores, workers or NODE_CPUS // cores, worker_extra_args=_ONE_THREAD)


def _submit(client: Any, tasks: dict[int, int], seconds: float, routed: bool) -> list[Any]:
    """The last stage's futures. `tasks` is the number of each stage's, by their cores."""
    futures: list[Any] = []
    for cores, number in tasks.items():
        needs = {f"c{cores}": 1} if routed else None
        futures = naps(client, number, seconds, futures, resources=needs)
    return futures


def _one_graph(client: Any, start: float, routed: bool) -> Values:
    tasks = {cores: NODE_CPUS // cores for cores in _STAGE_CORES}
    client.gather(_submit(client, tasks, _STAGE_SECONDS, routed))
    yield "done", time.perf_counter() - start


def stream() -> Values:
    """The same three sizes, on batches that keep coming and whose results are wanted as they come.

    Eight batches come 2 s apart. In each, four tasks of one core feed one of eight cores, which
    feeds one of four, and every task sleeps for 2 s. So all stages run at once, and together fill
    one node: this is the best case for packing, as `pipeline` is the worst. The pool has three
    kinds and a bare `adapt()`. dask-jobqueue has either the six eight-core workers that keep up,
    or a cluster for each stage, from that stage's first batch to its last. The partition gives out
    whole nodes, so each of those is billed for one; where nodes are shared, they would not be.
    """
    with opened(pool(kinds=_KINDS, queue="whole")) as (cluster, client):
        cluster.adapt()
        yield from _feed(lambda _: client.gather(_submit(client, _BATCH, _BEAT, routed=True)))
    yield "cost", rig.node_seconds()


def _stream_one_large_size() -> Values:
    with opened(_node_of(max(_STAGE_CORES))) as (cluster, client):
        cluster.scale(sum(_BATCH.values()))
        yield from _feed(lambda _: client.gather(_submit(client, _BATCH, _BEAT, routed=False)))
    yield "cost", rig.node_seconds()


def _stream_cluster_per_stage() -> Values:
    def process(batch: int) -> None:
        for (cores, tasks), (cluster, client) in zip(_BATCH.items(), stages, strict=True):
            if batch == 0:
                cluster.scale(jobs=1)
            rig.wait_until(partial(_has, cluster, tasks), 0.02, 120, "workers")
            client.gather(naps(client, tasks, _BEAT))
            if next(finished[cores]) == _BATCHES:
                cluster.scale(0)

    finished = {cores: itertools.count(1) for cores in _BATCH}
    with contextlib.ExitStack() as stack:
        stages = [stack.enter_context(opened(_node_of(*stage))) for stage in _BATCH.items()]
        yield from _feed(process)
    yield "cost", rig.node_seconds()


def _feed(process: Callable[[int], object]) -> Values:
    def on_time(batch: int) -> None:
        time.sleep(batch * _BEAT)
        process(batch)

    start = time.perf_counter()
    with ThreadPoolExecutor(_BATCHES) as threads:
        list(threads.map(on_time, range(_BATCHES)))
    yield "done", time.perf_counter() - start


def _row(name: str, ours: Run, staged: Run, large: Run) -> Row:
    return Row(
        ours.__doc__,
        {
            POOL: Contender(ours),
            STAGED: Contender(staged),
            LARGE: Contender(large, slow=True),
        },
        {
            "done": Measure(f"{name}: until the last result"),
            "cost": Measure(f"{name}: node-seconds", "node-s"),
        },
        (Gain("cost", (STAGED, LARGE), 2), Gain("done", (STAGED, LARGE), 1, strictly=True)),
        timeout=180,
    )


PIPELINE = _row("Pipeline", pipeline, _cluster_per_stage, _one_large_size)
STREAM = _row("Stream", stream, _stream_cluster_per_stage, _stream_one_large_size)
