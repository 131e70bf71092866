"""The contenders' clusters, and the steps that rows share.

Packages are imported late, so that a driver holds only its own contender's.
"""

import contextlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil

from . import rig

Make = Callable[..., Any]

NODE_CPUS = 16
# Slurm starts a batch job at once only if its last scheduling pass was this long ago.
BATCH_SCHED_DELAY = 3


def pool(cores: int = 1, **settings: Any) -> Any:
    """Default settings, and workers of this many cores with a GiB for each.

    Like `best`, it is in the partition that gives whole nodes, unless `queue` is None.
    """
    from dask_slurmpool import SlurmCluster

    settings.setdefault("queue", "whole")
    if "kinds" not in settings:
        settings = {"cores": cores, "processes": 1, "memory": f"{cores}GiB", **settings}
    return SlurmCluster(**settings)


def usual(cores: int = 1, processes: int = 1, image: str | None = None, **settings: Any) -> Any:
    """dask-jobqueue as it comes: `processes` workers in a job, each of `cores` cores."""
    from dask_jobqueue import SLURMCluster

    if image:
        settings["python"] = f"apptainer exec {image} python"
    settings.setdefault("memory", f"{cores * processes}GiB")
    return SLURMCluster(
        cores=cores * processes,
        processes=processes,
        log_directory=str(Path.cwd()),
        shared_temp_directory=str(Path.cwd()),
        death_timeout=600,  # on a crowded host, its workers would give up before they had started
        **settings,
    )


def best(
    cores: int = 1, processes: int = NODE_CPUS, dashboards: bool = False, **settings: Any
) -> Any:
    """dask-jobqueue tuned: a whole node for each job, no worker dashboards, shared imports.

    Nannies stay, as in the pool. A lone worker is forked from its Nanny, since a forkserver would
    import everything a second time; several use a forkserver, since plain forks can hang.
    """
    method = "forkserver" if processes > 1 else "fork"
    return usual(
        cores,
        processes,
        queue=settings.pop("queue", "whole"),
        job_script_prologue=[f"export DASK_DISTRIBUTED__WORKER__MULTIPROCESSING_METHOD={method}"],
        worker_extra_args=[
            *["--no-dashboard"] * (not dashboards),
            *settings.pop("worker_extra_args", []),
        ],
        **settings,
    )


def best_with_tls(**settings: Any) -> Any:
    """Its scheduler borrows the pool's guard against a fault in Python's `ssl` module."""
    from distributed.security import Security

    from dask_slurmpool.node.keys import hardened

    return best(security=hardened(Security.temporary()), **settings)


@contextlib.contextmanager
def opened(cluster: Any) -> Iterator[tuple[Any, Any]]:
    """The cluster and a client, once the last driver's jobs can no longer delay this one's."""
    with cluster, cluster.get_client() as client:
        age = time.time() - psutil.Process().create_time()
        time.sleep(max(0, BATCH_SCHED_DELAY - age))
        yield cluster, client


def grow(cluster: Any, client: Any, workers: int, task: Callable[[], int] | None = None) -> float:
    """Seconds from `scale` until each new worker has run a task, sent as it arrives.

    The task returns 6. By default it uses pandas.
    """

    def with_pandas() -> int:
        import pandas

        return int(pandas.Series([1, 2, 3]).sum())

    def present() -> set[str]:
        return set(cluster.scheduler_info["workers"])  # pushed to the cluster: no call is made

    def all_sent() -> bool:
        for address in present() - old - futures.keys():
            futures[address] = client.submit(task or with_pandas, workers=[address], pure=False)
        return len(old) + len(futures) >= workers

    old = present()
    futures: dict[str, Any] = {}
    start = time.perf_counter()
    cluster.scale(workers)
    # Looking often would take CPU from a large start; looking seldom would blur a small one.
    every = 0.002 if workers - len(old) == 1 else 0.02
    rig.wait_until(all_sent, every, 400, f"{workers} workers")
    results = client.gather(list(futures.values()))
    seconds = time.perf_counter() - start
    if results != [6] * (workers - len(old)) or len(present()) != workers:
        raise RuntimeError(f"Asked for {workers} workers; {len(present())} gave {results}.")
    return seconds


def naps(client: Any, number: int, seconds: float, after: Any = (), **options: Any) -> list[Any]:
    """Futures of tasks that sleep, once the futures in `after` have finished."""

    def nap(_: Any) -> None:
        time.sleep(seconds)

    return [client.submit(nap, after, pure=False, **options) for _ in range(number)]
