"""Work whose needs change. Its tasks sleep: the nodes share too few real cores for more."""

import statistics
import time
from functools import partial
from typing import Any

from .. import rig
from ..clusters import Make, best, naps, opened, pool
from ..row import POOL, Contender, Gain, Measure, Row, Values

EAGER = "jobqueue, default adapt()"
PATIENT = "jobqueue, wait_count=60"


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
    yield "cost", rig.node_seconds()
    records = rig.records()
    yield "jobs", len(records)
    yield "waited", statistics.mean(record.waited for record in records)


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
    (
        Gain("done", (EAGER,), 2),
        Gain("done", (PATIENT,)),
        *(Gain("cost", (peer,)) for peer in (EAGER, PATIENT)),
    ),
    timeout=240,
)
