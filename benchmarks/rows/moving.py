"""How fast data moves between workers."""

import statistics
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

from ..clusters import Make, best, best_with_tls, grow, opened, pool
from ..row import POOL, TCP, TLS, Contender, Gain, Measure, Row, Values

MIB = 2**20


def transfer(make: Make) -> Values:
    """One array moves from one worker to another.

    Four eight-core workers are on two nodes. The clock runs from the submission of a task that
    takes the array until its result. Each run takes the median of eleven transfers of 256 MiB,
    and of three of 32 MiB while a thread of each worker runs pure Python, which holds the GIL.
    """
    import numpy
    from distributed import wait

    def speed(source: str, destination: str, mebibytes: int = 256, times: int = 11) -> float:
        def once() -> float:
            array = client.submit(numpy.ones, mebibytes * MIB, "u1", workers=[source], pure=False)
            wait(array)
            start = time.perf_counter()
            assert client.submit(len, array, workers=[destination]).result() == mebibytes * MIB
            return mebibytes / (time.perf_counter() - start)

        return statistics.median(once() for _ in range(times))

    def spin(dask_worker: Any) -> None:
        def run() -> None:
            while dask_worker.status.name == "running":
                sum(range(100))

        threading.Thread(target=run, daemon=True).start()

    with opened(make()) as (cluster, client):
        grow(cluster, client, 4)
        hosts = defaultdict(list)
        for address, about in cluster.scheduler_info["workers"].items():
            hosts[about["host"]].append(address)
        (first, neighbour), (far, _) = hosts.values()
        yield "within", speed(first, neighbour)
        yield "between", speed(first, far)
        client.run(spin, workers=[first, far])
        yield "busy", speed(first, far, 32, 3)


def exchange(make: Make) -> Values:
    """Every worker of one node sends to every other.

    Four one-core workers of 4 GiB hold 2 GB, in 32 pieces. An array is rechunked from rows to
    columns and summed, and a DataFrame is shuffled by a column and counted. Both use Dask's P2P
    method. Each run takes the median of three.
    """
    import dask.array
    import dask.dataframe
    from distributed import wait

    def timed(collection: Any, compute: Callable[[Any], float], expected: int) -> float:
        def once() -> float:
            start = time.perf_counter()
            assert compute(held) == expected
            return time.perf_counter() - start

        wait(held := collection.persist())
        return statistics.median(once() for _ in range(3))

    def rechunk(side: int) -> float:
        rows = dask.array.ones((side, side), chunks=(side // 32, -1)) * 1.0
        columns = (-1, side // 32)
        return timed(
            rows, lambda held: held.rechunk(columns, method="p2p").sum().compute(), side**2
        )

    def shuffle(rows: int) -> float:
        values = dask.array.random.default_rng(0).random((rows, 16), chunks=(rows // 32, -1))
        frame = dask.dataframe.from_dask_array(values, columns=list("abcdefghijklmnop"))
        # Not `len(frame)`, for which the optimizer would skip the shuffle.
        return timed(
            frame, lambda held: held.shuffle("a").map_partitions(len).compute().sum(), rows
        )

    with opened(make()) as (cluster, client):
        grow(cluster, client, 4)
        yield "rechunk", rechunk(16_000)
        yield "shuffle", shuffle(16_000_000)


_speed = partial(Measure, unit="MiB/s", more_is_better=True)

TRANSFER = Row(
    transfer.__doc__,
    {
        POOL: Contender(partial(transfer, partial(pool, 8))),
        TCP: Contender(partial(transfer, partial(best, 8, 2))),
        TLS: Contender(partial(transfer, partial(best_with_tls, cores=8, processes=2))),
    },
    {
        "within": _speed("256 MiB within a node"),
        "between": _speed("256 MiB between nodes"),
        "busy": _speed("32 MiB between nodes, beside pure Python"),
    },
    (Gain("within", (TCP,), 1), Gain("between", (TCP,), 0.65), Gain("between", (TLS,), 1.3)),
)

EXCHANGE = Row(
    exchange.__doc__,
    {
        POOL: Contender(partial(exchange, partial(pool, memory="4GiB"))),
        TCP: Contender(partial(exchange, partial(best, processes=4, memory="16GiB"))),
    },
    {"rechunk": Measure("A 2 GB rechunk"), "shuffle": Measure("A 2 GB shuffle")},
    (Gain("rechunk", (TCP,), 1), Gain("shuffle", (TCP,), 1)),
)
