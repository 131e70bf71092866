"""What a cluster costs once it runs."""

import time
from functools import partial

from .. import rig
from ..clusters import Make, best, best_with_tls, grow, opened, pool
from ..row import POOL, TCP, TLS, Contender, Gain, Limit, Measure, Row, Values


def idle() -> Values:
    """The Slurm RPCs of an idle pool of 64 workers.

    They are those that `sdiag` puts down to the user, in the minute that begins 20 s after the
    last worker has come. An idle dask-jobqueue asks Slurm nothing, and is not run.
    """
    with opened(pool()) as (cluster, client):
        grow(cluster, client, 64)
        time.sleep(20)
        before = rig.rpcs()
        time.sleep(60)
        yield "rpcs", rig.rpcs() - before


def throughput(make: Make) -> Values:
    """Tiny tasks, on four one-core workers of one node.

    The workers are few so that they do not crowd the host's cores. After a small round to warm up,
    3,000 tasks that add one to a number are mapped and gathered.
    """

    def tasks(number: int) -> float:
        start = time.perf_counter()
        results = client.gather(client.map(lambda x: x + 1, range(number), pure=False))
        seconds = time.perf_counter() - start
        assert results == list(range(1, number + 1))
        return number / seconds

    with opened(make()) as (cluster, client):
        grow(cluster, client, 4)
        tasks(100)
        yield "tasks", tasks(3000)


IDLE = Row(
    idle.__doc__,
    {POOL: Contender(idle)},
    {"rpcs": Measure("Slurm RPCs in an idle minute", "RPCs")},
    (Limit("rpcs", 2),),
    timeout=240,
)

THROUGHPUT = Row(
    throughput.__doc__,
    {
        POOL: Contender(partial(throughput, pool)),
        TLS: Contender(partial(throughput, partial(best_with_tls, processes=4))),
        TCP: Contender(partial(throughput, partial(best, processes=4))),
    },
    {"tasks": Measure("Tiny tasks", "tasks/s", more_is_better=True)},
    (Gain("tasks", (TLS,), 0.95), Gain("tasks", (TCP,))),
    timeout=75,
)
