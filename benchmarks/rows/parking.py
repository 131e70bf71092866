"""Results on their way to disk and back."""

import asyncio
import contextlib
import os
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from .. import rig
from ..clusters import grow, opened, pool
from ..row import POOL, Contender, Gain, Limit, Measure, Row, Values

PLAIN = "one process, one file"
WORKERS = 4


def parking(results: int, size: int) -> Values:
    """Results are parked by `scale(0)`, and then loaded by tasks on new workers.

    Four workers hold 2,000 arrays of 1 MB, or 100,000 numbers. Parking is timed until the last
    worker has left the scheduler. Loading is timed from the submission of 100 tasks that together
    take every result; the same tasks with the results in memory are timed too, and subtracted. The
    peer writes as many bytes to one file in the same folder, syncs it, and reads it into new
    memory. The longest hold is the most CPU time that the scheduler's loop took between two turns
    of a timer while it parked, full garbage collections left out.
    """
    import numpy as np
    from distributed import wait

    def make(number: int) -> Any:
        return np.random.default_rng(number).random(size // 8) if size > 8 else number

    def use() -> float:
        start, step = time.perf_counter(), results // 100
        parts = [
            client.submit(len, futures[i : i + step], pure=False) for i in range(0, results, step)
        ]
        assert sum(client.gather(parts)) == results
        return time.perf_counter() - start

    with opened(pool(memory="2GiB")) as (cluster, client):
        grow(cluster, client, WORKERS)
        futures = client.map(make, range(results), batch_size=5000)
        wait(futures)
        with _holds(cluster) as holds:
            start = time.perf_counter()
            cluster.scale(0)
            rig.wait_until(lambda: not cluster.scheduler.workers, 0.005, 120, "parking")
            park = time.perf_counter() - start
        rig.wait_until(lambda: not cluster.ledger.allocations, 0.1, 60, "the release")
        assert cluster.ledger.parked.results == results
        yield "park", park
        yield "hold", 1000 * max(holds)
        yield "files", len(list(Path(cluster.ledger.parked.folder).iterdir()))
        grow(cluster, client, WORKERS)
        load = use() - use()
        yield "load", load
        yield "both", park + load


def plain(results: int, size: int) -> Values:
    pieces = [os.urandom(size) for _ in range(results)]
    with tempfile.TemporaryFile(dir=Path.home()) as file:
        start = time.perf_counter()
        file.writelines(pieces)
        file.flush()
        os.fsync(file)
        yield "park", (write := time.perf_counter() - start)
        start = time.perf_counter()
        file.seek(0)
        back = [file.read(size) for _ in range(results)]
        yield "load", (read := time.perf_counter() - start)
    assert back == pieces
    yield "both", write + read


@contextlib.contextmanager
def _holds(cluster: Any) -> Iterator[list[float]]:
    import gc

    holds: list[float] = []

    async def watch() -> None:
        while True:
            before = time.thread_time()
            await asyncio.sleep(0.001)
            holds.append(time.thread_time() - before)

    gc.collect()
    gc.freeze()
    watching = asyncio.run_coroutine_threadsafe(watch(), cluster.loop.asyncio_loop)
    yield holds
    watching.cancel()
    gc.unfreeze()


_MEASURES = {
    "park": Measure("Parking"),
    "load": Measure("Loading"),
    "both": Measure("Both"),
    "files": Measure("Files", "files"),
    "hold": Measure("The longest hold of the scheduler's loop", "ms"),
}

LARGE = Row(
    parking.__doc__,
    {POOL: Contender(partial(parking, 2000, 10**6)), PLAIN: Contender(partial(plain, 2000, 10**6))},
    _MEASURES,
    (*(Gain(name, (PLAIN,), 0.5) for name in ("park", "load", "both")), Limit("hold", 50)),
)

SMALL = Row(
    "The same with 100,000 small results.",
    {POOL: Contender(partial(parking, 100_000, 8))},
    _MEASURES,
    (Limit("both", 30), Limit("hold", 50)),
    timeout=600,
)
