"""Time a start on one machine with many cores, a GPU, PyTorch, JAX and CuPy, and no Slurm.

`python -m benchmarks.gpu_machine` starts a worker for each core. The peer is Dask's LocalCluster
with a forkserver and no dashboards, which is what dask-jobqueue at its best runs in one job.
"""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from typing import Any

import dask
import psutil
from dask.system import CPU_COUNT

from .clusters import Make, grow, pool
from .rows.starting import science_task
from .summary import spread, with_range

_REPEATS = 3
_WORK = ("pandas", "science", "torch", "jax", "cupy")


def _gpu_task(library: str) -> Callable[[], int]:
    def task() -> int:
        if library == "torch":
            return int(import_module(library).arange(4, device="cuda").sum())
        arrays = import_module("jax.numpy" if library == "jax" else library)
        values = arrays.arange(4)
        assert "cuda" in str(values.device).lower()
        return int(values.sum())

    import_module(library)  # a driver has imported what its tasks use
    return task


def _pool(gpus: float) -> Any:
    return pool(site="local", queue=None, memory="4GiB", gpus=gpus)


def _local_cluster(gpus: float) -> Any:
    from distributed import LocalCluster

    dask.config.set({"distributed.worker.multiprocessing-method": "forkserver"})
    env = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}  # or else JAX's first worker takes the GPU
    return LocalCluster(n_workers=0, threads_per_worker=1, memory_limit="4GiB", env=env)


_CONTENDERS = {"pool": _pool, "LocalCluster": _local_cluster}


def _measure(make: Make, work: str) -> dict[str, float]:
    """Seconds until each worker has run a task, and then the MiB of PSS for each."""
    on_gpu = work not in ("pandas", "science")
    task = _gpu_task(work) if on_gpu else science_task() if work == "science" else None
    with make(on_gpu / CPU_COUNT) as cluster, cluster.get_client() as client:
        seconds = grow(cluster, client, CPU_COUNT, task)
        children = psutil.Process().children(recursive=True)
        pss = sum(child.memory_full_info().pss for child in children)
        return {"s": seconds, "MiB": pss / CPU_COUNT / 2**20}


def main() -> None:
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as drivers:
        for work in _WORK:
            runs = [
                {"contender": name, "values": drivers.submit(_measure, make, work).result()}
                for name, make in [*_CONTENDERS.items()] * _REPEATS
            ]
            for name in _CONTENDERS:
                seconds, memory = (with_range(spread(runs, name, key)) for key in ("s", "MiB"))
                print(f"{CPU_COUNT} workers, {work}, {name}: {seconds} s, {memory} MiB", flush=True)


if __name__ == "__main__":
    main()
