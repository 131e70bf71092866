"""Work whose needs change. Its tasks sleep: the nodes share too few real cores for more."""

import contextlib
import statistics
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

from .. import rig
from ..clusters import NODE_CPUS, Make, best, naps, opened, pool
from ..row import BEST, POOL, Contender, Gain, Limit, Measure, Row, Values

LARGE = "jobqueue, one large size"
STAGED = "jobqueue, a cluster per stage"
EAGER = "jobqueue, default adapt()"
PATIENT = "jobqueue, wait_count=60"

_STAGE_CORES = (1, 8, 4)
_STAGE_SECONDS = 4
_ONE_THREAD = ["--nthreads", "1"]


def pipeline() -> Values:
    """Three stages that need different worker sizes, on one whole node at a time.

    Sixteen tasks of one core feed two of eight cores, which feed four of four cores. Each task
    needs a worker process to itself, as pure-Python code does, and sleeps for 4 s, since four
    nodes on two cores could not really compute at once. The pool has three kinds, `adapt()` and
    `max_nodes=1`. dask-jobqueue, tuned as in `start`, has either two eight-core workers
    throughout, or a cluster for each stage with exactly the workers that it needs. Those
    clusters are made before the clock starts, and each is scaled up as its stage begins and
    down as it ends. Node-seconds are from `sacct`, until the last cluster is closed.
    """
    kinds = {f"c{n}": {"cores": n, "threads": 1, "memory": f"{n}GiB"} for n in _STAGE_CORES}
    with opened(pool(kinds=kinds, max_nodes=1, queue="whole")) as (cluster, client):
        start = time.perf_counter()
        cluster.adapt()
        yield from _one_graph(client, start, routed=True)
    yield _node_seconds()


def _one_large_size() -> Values:
    with opened(_node_of(max(_STAGE_CORES))) as (cluster, client):
        start = time.perf_counter()
        cluster.scale(jobs=1)
        yield from _one_graph(client, start, routed=False)
    yield _node_seconds()


def _cluster_per_stage() -> Values:
    with contextlib.ExitStack() as stack:
        stages = [stack.enter_context(opened(_node_of(cores))) for cores in _STAGE_CORES]
        results: list[None] = []
        start, ends = time.perf_counter(), []
        for cores, (cluster, client) in zip(_STAGE_CORES, stages, strict=True):
            cluster.scale(jobs=1)
            # Or the first to arrive would be sent two tasks.
            rig.wait_until(partial(_has, cluster, NODE_CPUS // cores), 0.02, 120, "workers")
            results = client.gather(naps(client, NODE_CPUS // cores, _STAGE_SECONDS, results))
            ends.append(time.perf_counter() - start)
            cluster.scale(0)
        yield from zip(("two", "three"), ends[1:], strict=True)
    yield _node_seconds()


def _has(cluster: Any, workers: int) -> bool:
    return len(cluster.scheduler_info["workers"]) >= workers


def _node_of(cores: int) -> Any:
    return best(cores, NODE_CPUS // cores, worker_extra_args=_ONE_THREAD)


def _one_graph(client: Any, start: float, routed: bool) -> Values:
    stages: list[list[Any]] = [[]]
    for cores in _STAGE_CORES:
        needs = {f"c{cores}": 1} if routed else None
        stages.append(naps(client, NODE_CPUS // cores, _STAGE_SECONDS, stages[-1], resources=needs))
    for measure, futures in zip(("two", "three"), stages[2:], strict=True):
        client.gather(futures)
        yield measure, time.perf_counter() - start


def _node_seconds() -> tuple[str, float]:
    return "cost", sum(record.node_seconds for record in rig.records())


def bursts(make: Make, **adapt: Any) -> Values:
    """Three bursts of work with pauses, adaptive, where each job waits 20 s in the queue.

    A burst is four tasks that sleep for 2 s, which one four-core worker can run at once, and a
    pause is 6 s. The clock runs from the first submission to the last result, pauses included.
    Jobs take whole nodes and have `--begin=now+20`; Slurm is prompted to schedule each when its
    time comes, and the waits that it recorded are shown. dask-jobqueue, tuned as in `one`, runs
    with its default `adapt()`, and with a `wait_count` as long as the pool's `idle_timeout`. By
    default it queues again for each burst, and may cancel and resubmit a job that is waiting, so
    the gap grows with the number of bursts.
    Node-seconds are from `sacct`, until the cluster is closed after the last result.
    """
    with (
        rig.queue_wait(20) as directive,
        opened(make(cores=4, job_extra_directives=[directive])) as (cluster, client),
    ):
        cluster.adapt(maximum=1, **adapt)
        start = time.perf_counter()
        for pause in (0, 6, 6):
            time.sleep(pause)
            client.gather(naps(client, 4, 2))
        yield "done", time.perf_counter() - start
    yield _node_seconds()
    records = rig.records()
    yield "jobs", len(records)
    yield "waited", statistics.mean(record.waited for record in records)


def empty() -> Values:
    """Eight 15 s tasks sent to an empty adaptive pool.

    The tasks sleep, on one-core workers. The pool has `idle_timeout="2s"` here, and a second
    clock runs from the last result until its node is released. dask-jobqueue, tuned as in
    `start`, has exactly eight workers in a job, and `wait_count=60` so that it keeps that job
    while they start.
    """
    with _eight_tasks(pool(idle_timeout="2s")) as seconds:
        yield "done", seconds
        start = time.perf_counter()
        rig.wait_for_empty_queue()
        yield "released", time.perf_counter() - start


def _empty_peer() -> Values:
    with _eight_tasks(best(processes=8), maximum=8, wait_count=60) as seconds:
        yield "done", seconds


@contextlib.contextmanager
def _eight_tasks(unopened: Any, **adapt: Any) -> Iterator[float]:
    with opened(unopened) as (cluster, client):
        cluster.adapt(**adapt)
        start = time.perf_counter()
        client.gather(naps(client, 8, 15))
        yield time.perf_counter() - start


PIPELINE = Row(
    pipeline.__doc__,
    {
        POOL: Contender(pipeline),
        STAGED: Contender(_cluster_per_stage),
        LARGE: Contender(_one_large_size, slow=True),
    },
    {
        "two": Measure("Pipeline: the first two stages"),
        "three": Measure("Pipeline: all three stages"),
        "cost": Measure("Pipeline: node-seconds", "node-s"),
    },
    (
        Gain("cost", (STAGED, LARGE), 2),
        Gain("three", (STAGED, LARGE), 1, strictly=True),
        Limit("two", 18),
    ),
    timeout=180,
)

_one_per_job = partial(best, processes=1)
BURSTS = Row(
    bursts.__doc__,
    {
        POOL: Contender(partial(bursts, pool)),
        EAGER: Contender(partial(bursts, _one_per_job), slow=True),
        PATIENT: Contender(partial(bursts, _one_per_job, wait_count=60), slow=True),
    },
    {
        "done": Measure("Bursts: until the last result"),
        "cost": Measure("Bursts: node-seconds", "node-s"),
        "jobs": Measure("Jobs that started", "jobs"),
        "waited": Measure("A job's mean wait in the queue"),
    },
    (Gain("done", (EAGER,), 2), Gain("done", (PATIENT,)), Gain("cost", (EAGER,))),
    timeout=240,
)

EMPTY = Row(
    empty.__doc__,
    {POOL: Contender(empty), BEST: Contender(_empty_peer)},
    {
        "done": Measure("Eight 15 s tasks, from no workers"),
        "released": Measure("From the last result until the node is released"),
    },
    (Limit("done", 21), Gain("done", (BEST,))),
    timeout=180,
)
