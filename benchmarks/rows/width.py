"""Every call, through every interface."""

import asyncio
import importlib
import inspect
import subprocess
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from tests.docker_slurm import REST_URL

from .. import rig
from ..clusters import naps, pool
from ..row import Contender, Measure, Row, Values

_SIZES = ("small", "large")


def width(sizes: tuple[int, int] = (3, 41), **settings: Any) -> Values:
    """Each call that users make, through each launcher, site and way of submitting.

    One cluster grows to 3 workers (small) and then to 41 (large); on the local site, to 1 and 2.
    At each size, every call is timed once. `on` and `get_executor` are timed until a task has
    come back. Then the cluster is scaled to zero, adapts to run one task from nothing, and is
    closed. The import includes Dask's. Clusters are synchronous unless named otherwise.
    """
    values: list[tuple[str, float]] = []
    try:
        asyncio.run(_calls(values, sizes, settings))
    finally:
        yield from values


async def _calls(values: list[tuple[str, float]], sizes: tuple[int, int], settings: Any) -> None:
    async def done(result: Any) -> Any:
        is_pending = settings.get("asynchronous") and inspect.isawaitable(result)
        return await result if is_pending else result

    async def timed(measure: str, call: Callable[[], Any]) -> Any:
        start = time.perf_counter()
        result = await done(call())
        values.append((measure, 1000 * (time.perf_counter() - start)))
        return result

    def routed() -> Any:
        with cluster.on("default"):
            return client.gather(naps(client, 1, 0))

    def executed() -> Any:
        return cluster.get_executor().submit(abs, -1).result()

    await timed("import", partial(importlib.import_module, "dask_slurmpool"))
    cluster = await timed("constructor", partial(pool, **settings))
    try:
        client = await timed("get_client", cluster.get_client)
        await timed("add_kind", partial(cluster.add_kind, "more", {"cores": 1, "memory": "1GiB"}))
        for size, workers in zip(_SIZES, sizes, strict=True):
            await timed(f"scale {size}", partial(cluster.scale, workers))
            await timed(f"wait_for_workers {size}", partial(cluster.wait_for_workers, workers))
            await timed(f"ledger {size}", lambda: cluster.ledger)
            await timed(f"get_logs {size}", cluster.get_logs)
            await timed(f"on {size}", routed)
            if not cluster.asynchronous:  # an executor's calls block
                await timed(f"get_executor {size}", executed)
        start = time.perf_counter()
        await done(cluster.scale(0))
        await asyncio.to_thread(_wait_for_release, cluster)
        values.append(("release", 1000 * (time.perf_counter() - start)))
        await timed("adapt", cluster.adapt)
        await timed("first task", lambda: client.gather(naps(client, 1, 0)))
        await done(client.close())
    finally:
        await timed("close", cluster.close)


def _wait_for_release(cluster: Any) -> None:
    rig.wait_until(lambda: not cluster.ledger.nodes, 0.01, 60, "an empty ledger")
    rig.wait_for_empty_queue()


def _through_rest() -> Values:
    reply = subprocess.run(["scontrol", "token"], check=True, capture_output=True, text=True)
    return width(site=REST_URL, token=reply.stdout.strip().removeprefix("SLURM_JWT="))


_SIZED_CALLS = ("scale", "wait_for_workers", "ledger", "get_logs", "on", "get_executor")
_LABELS = {
    **{call: call for call in ("import", "constructor", "get_client", "add_kind")},
    **{f"{call} {size}": f"{call}, {size}" for call in _SIZED_CALLS for size in _SIZES},
    "release": "scale(0) until the queue is empty",
    "adapt": "adapt",
    "first task": "A first task, adaptive",
    "close": "close",
}

WIDTH = Row(
    width.__doc__,
    {
        "default": Contender(width),
        "async": Contender(partial(width, asynchronous=True)),
        "srun": Contender(partial(width, launcher="srun")),
        "sbatch": Contender(partial(width, submit="sbatch")),
        "local site": Contender(partial(width, (1, 2), site="local")),
        "ssh site": Contender(partial(width, site=f"ssh://{rig.USER}@login")),
        "REST site": Contender(_through_rest),
    },
    {key: Measure(label, "ms") for key, label in _LABELS.items()},
    timeout=120,
)
