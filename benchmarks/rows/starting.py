"""How soon workers come, and what they cost."""

import time
from functools import partial

from .. import rig
from ..clusters import BATCH_SCHED_DELAY, Make, best, grow, opened, pool, usual
from ..row import (
    BEST,
    FORKSERVER,
    POOL,
    USUAL,
    Contender,
    Gain,
    Measure,
    Row,
    Share,
    Target,
    Values,
)


def start(make: Make) -> Values:
    """32 one-core workers, and their memory.

    The clock runs from `scale(32)` until each worker has run a task that imports pandas. Memory
    is then the PSS of all the user's processes on the nodes, divided by 32. At its best,
    dask-jobqueue has 16 workers in each job, a forkserver and no worker dashboards. It uses plain
    TCP, and the pool TLS.
    """
    with opened(make()) as (cluster, client):
        yield "start", grow(cluster, client, 32)
        yield "memory", rig.pss() / 32 / 2**20


def science(make: Make, used: bool) -> Values:
    """32 workers, from a driver that has imported xarray, SciPy and scikit-learn.

    As `start`, but the clock runs until each worker has used all three. In the second row, each
    runs only the pandas task, so that whatever the pool has imported for them is wasted.
    """

    def task() -> int:
        import scipy.stats
        import xarray
        from sklearn.linear_model import LinearRegression

        values = xarray.DataArray([1.0, 2.0, 3.0], dims="x")
        fit = LinearRegression().fit(values.values[:, None], scipy.stats.rankdata(values))
        return round(fit.predict([[6.0]])[0])

    task()
    with opened(make()) as (cluster, client):
        yield "start", grow(cluster, client, 32, *[task] * used)
        yield "memory", rig.pss() / 32 / 2**20


def sif(make: Make) -> Values:
    """32 one-core workers in a SIF.

    As `start`. dask-jobqueue gets `python="apptainer exec IMAGE python"`. The image has no bokeh,
    so no worker has a dashboard.
    """
    return start(partial(make, image=rig.IMAGE))


def close(make: Make) -> Values:
    """64 one-core workers, their Slurm RPCs, and `close()`.

    The first clock is that of `start`. The second stops when Slurm's queue is empty. RPCs are
    those that `sdiag` puts down to the user, from the constructor to the empty queue. With a
    worker per job, dask-jobqueue is tuned here as in `one`, which does not change its RPCs.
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


START = Row(
    start.__doc__,
    {
        POOL: Contender(partial(start, partial(pool, queue=None))),
        BEST: Contender(partial(start, best)),
        FORKSERVER: Contender(partial(start, partial(best, dashboards=True))),
        USUAL: Contender(partial(start, usual), slow=True),
    },
    {
        "start": Measure("scale(32) until each has run a pandas task"),
        "memory": Measure("Memory (PSS) per worker", "MiB"),
    },
    (
        *(Gain("start", (peer,), 6) for peer in (BEST, FORKSERVER)),
        Gain("start", (USUAL,)),
        *(Share("memory", (peer,), 0.5) for peer in (BEST, FORKSERVER)),
    ),
)


def _science(used: bool, label: str, *targets: Target) -> Row:
    makers = {POOL: partial(pool, queue=None), BEST: best}
    return Row(
        science.__doc__,
        {name: Contender(partial(science, make, used)) for name, make in makers.items()},
        {"start": Measure(label), "memory": Measure("Memory (PSS) per worker then", "MiB")},
        targets,
    )


SCIENCE = _science(
    True,
    "scale(32) until each has used xarray, SciPy and scikit-learn",
    Gain("start", (BEST,), 5),
    Share("memory", (BEST,), 0.35),
)
UNUSED = _science(False, "scale(32) with those imported and not used", Gain("start", (BEST,), 1))

SIF = Row(
    sif.__doc__,
    {
        POOL: Contender(partial(sif, pool)),
        BEST: Contender(partial(sif, best)),
        USUAL: Contender(partial(sif, usual), slow=True),
    },
    {
        "start": Measure("scale(32) in a SIF"),
        "memory": Measure("Memory (PSS) per worker in a SIF", "MiB"),
    },
    (Gain("start", (BEST,), 4), Gain("start", (USUAL,))),
)

CLOSE = Row(
    close.__doc__,
    {
        POOL: Contender(partial(close, pool)),
        BEST: Contender(partial(close, best)),
        USUAL: Contender(partial(close, partial(best, processes=1, queue="shared")), slow=True),
    },
    {
        "start": Measure("scale(64) until each has run a pandas task"),
        "close": Measure("close() of 64 workers until the queue is empty"),
        "rpcs": Measure("Slurm RPCs for 64 workers", "RPCs"),
    },
    (Gain("close", (BEST, USUAL), 1), Gain("rpcs", (USUAL,), 1, strictly=True)),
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
