"""How soon workers come, and what they cost."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from tests.docker_slurm import NODES, slow_files

from .. import rig
from ..clusters import BATCH_SCHED_DELAY, Make, best, grow, opened, pool, usual
from ..row import (
    BEST,
    POOL,
    USUAL,
    Contender,
    Gain,
    Limit,
    Measure,
    Row,
    Share,
    Target,
    Values,
)


def science_task() -> Callable[[], int]:
    def task() -> int:
        import scipy.stats
        import xarray
        from sklearn.linear_model import LinearRegression

        values = xarray.DataArray([1.0, 2.0, 3.0], dims="x")
        fit = LinearRegression().fit(values.values[:, None], scipy.stats.rankdata(values))
        return round(fit.predict([[6.0]])[0])

    task()  # a driver has imported what its tasks use
    return task


def start(make: Make, task: Callable[[], int] | None = None) -> Values:
    """32 one-core workers that use only pandas.

    The clock runs from `scale(32)` until each worker has run a task that imports pandas. Memory
    is then the PSS of all the user's processes on the nodes, divided by 32.
    """
    with opened(make()) as (cluster, client):
        yield "start", grow(cluster, client, 32, task)
        yield "memory", rig.pss() / 32 / 2**20


def science(make: Make) -> Values:
    """32 workers that use xarray, SciPy and scikit-learn.

    As `start`, but the driver has imported all three, and each worker's task uses them.
    """
    return start(make, science_task())


def unused(make: Make) -> Values:
    """32 workers that use none of what the driver has imported.

    As `start`, but the driver has imported xarray, SciPy and scikit-learn. Whatever the pool
    imports for their sake is wasted.
    """
    science_task()
    return start(make)


def pytorch(make: Make) -> Values:
    """32 workers that use PyTorch.

    As `science`, with PyTorch for CPUs in place of those three.
    """

    def task() -> int:
        import torch

        return int(torch.tensor([1, 2, 3]).sum())

    task()
    return start(make, task)


def sif(make: Make) -> Values:
    """As `science`, in an Apptainer image.

    dask-jobqueue gets `python="apptainer exec IMAGE python"`.
    """
    return science(partial(make, image=rig.IMAGE))


def slow(make: Make) -> Values:
    """As `science`, with Python on a slow shared file system.

    On the nodes, each stat, open or listing under Python's prefix waits a millisecond, however many
    wait at once. No answer is cached, but files' contents are. Those calls are counted until the
    last task has run, and divided by the two nodes.
    """
    task = science_task()
    with slow_files(*NODES) as calls, opened(make()) as (cluster, client):
        yield "start", grow(cluster, client, 32, task)
        yield "calls", calls() / 2


def close(make: Make) -> Values:
    """64 one-core workers, their Slurm RPCs, and `close()`.

    The first clock is that of `start`. The second stops when Slurm's queue is empty. RPCs are
    those that `sdiag` puts down to the user, from the constructor to the empty queue.
    dask-jobqueue makes two for each job, so 128 with a worker per job.
    """
    before = rig.rpcs()
    with opened(make()) as (cluster, client):
        yield "start", grow(cluster, client, 64)
        client.close()
        closing = time.perf_counter()
        cluster.close()
        rig.wait_for_empty_queue()
        yield "close", time.perf_counter() - closing
    yield "rpcs", rig.rpcs() - before


def one(make: Make) -> Values:
    """One worker from nothing, then one more.

    Each clock runs from `scale` until the new worker has run a pandas task. The pool makes the
    second from the spare process on the node that it holds; dask-jobqueue submits another job.
    Slurm is left alone for 3 s before each, so that it starts a batch job as soon as it can. At
    its best, dask-jobqueue forks the job's one worker from its Nanny, with no dashboard.
    """
    with opened(make()) as (cluster, client):
        yield "first", (first := grow(cluster, client, 1))
        time.sleep(max(1, BATCH_SCHED_DELAY + 1 - first))
        yield "next", grow(cluster, client, 2)


def _row(run: Callable[[Make], Values], label: str, *targets: Target, **more: Any) -> Row:
    """The pool chooses for itself how much of a node to take."""
    contenders = {
        POOL: Contender(partial(run, partial(pool, queue=None))),
        BEST: Contender(partial(run, best), slow=run not in (start, unused)),
    }
    if run is start:
        contenders[USUAL] = Contender(partial(run, usual), slow=True)
    measures = {"start": Measure(f"32 workers {label}")}
    if run is slow:
        measures["calls"] = Measure("File-system calls a node, for that", "calls")
    else:
        measures["memory"] = Measure(f"Memory of a worker, once 32 {label}", "MiB")
    return Row(run.__doc__, contenders, measures, targets, **more)


def _sooner(times: float) -> Gain:
    return Gain("start", (BEST,), times)


_STACK = "have used xarray, SciPy and scikit-learn"
START = _row(start, "have used pandas", _sooner(2.5))
SCIENCE = _row(science, _STACK, _sooner(5), Share("memory", (BEST,), 0.35))
UNUSED = _row(unused, "have used none of the driver's libraries", _sooner(1))
PYTORCH = _row(pytorch, "have used PyTorch", _sooner(5), python=rig.TORCH_PYTHON)
SIF = _row(sif, f"{_STACK}, in an image", _sooner(5))
SLOW = _row(slow, f"{_STACK}, on a slow file system", _sooner(8), Gain("calls", (BEST,), 15))

CLOSE = Row(
    close.__doc__,
    {
        POOL: Contender(partial(close, pool)),
        BEST: Contender(partial(close, best)),
    },
    {
        "start": Measure("64 workers have used pandas"),
        "close": Measure("`close()` of 64 workers until the queue is empty"),
        "rpcs": Measure("Slurm RPCs for 64 workers", "RPCs"),
    },
    (Gain("close", (BEST,), 1), Limit("rpcs", 128)),
)

ONE = Row(
    one.__doc__,
    {
        POOL: Contender(partial(one, pool)),
        BEST: Contender(partial(one, partial(best, processes=1))),
        USUAL: Contender(partial(one, usual)),
    },
    {"first": Measure("One worker from nothing"), "next": Measure("One more worker")},
    (Gain("first", (BEST, USUAL), 1), Gain("next", (BEST, USUAL), 30)),
    timeout=90,
)
