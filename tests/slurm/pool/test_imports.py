"""Agents import the libraries that the work will use, and forked workers are no worse for it."""

import importlib
import os
import sys

import psutil
import pytest
from docker_slurm import slow_files
from support import IMAGES, eventually, told

from dask_slurmpool.planning.imports import LIBRARIES, to_preload

GIB = 2**30


def uses(folder):
    """For each library, its modules and a function that uses it and returns a random number."""

    def xarray():
        import numpy as np
        import xarray as xr

        return float(xr.DataArray(np.random.random(9), dims="x").rolling(x=2).mean().sum())

    def zarr():
        import numpy as np
        import zarr

        zarr.save_array(path := f"{folder}/{os.getpid()}.zarr", np.random.random(99))
        return float(zarr.load(path).sum())

    def pyarrow():
        import pyarrow as pa
        import pyarrow.compute as pc
        import pyarrow.parquet as pq

        pq.write_table(pa.table({"x": pc.random(99)}), path := f"{folder}/{os.getpid()}.parquet")
        return pc.sum(pq.read_table(path)["x"]).as_py()

    def joblib():
        import random

        import joblib

        return sum(joblib.Parallel(2, "threading")(joblib.delayed(random.random)() for _ in "ab"))

    def scipy():
        import scipy.linalg
        import scipy.stats

        return float(scipy.linalg.det(scipy.stats.norm.rvs(size=(30, 30))))

    def sklearn():
        from sklearn.cluster import KMeans
        from sklearn.datasets import make_blobs

        return float(KMeans(3).fit(make_blobs(300)[0]).inertia_)

    def torch():
        import torch

        model = torch.nn.Linear(200, 200)
        model(torch.rand(200, 200)).sum().backward()
        return float(model.weight.grad.sum())

    def matplotlib():
        import numpy as np
        from matplotlib.figure import Figure

        figure = Figure()
        (line,) = figure.subplots().plot(np.random.random(9))
        figure.savefig(f"{folder}/{os.getpid()}.png")
        return float(line.get_ydata().sum())

    return {
        use.__name__: use
        for use in (xarray, zarr, pyarrow, joblib, scipy, sklearn, torch, matplotlib)
    }


def loaded(client):
    """The listed libraries that every worker has, beyond the one that pandas imports."""
    found = client.run(lambda: {name for name in LIBRARIES if name in sys.modules})
    return set.intersection(*found.values()) - {"pyarrow"}


@pytest.mark.parametrize(
    "libraries",
    [LIBRARIES.keys() - {"torch"}, pytest.param({"torch"}, marks=pytest.mark.long)],
    ids=["most", "torch"],
)
def test_what_workers_import_is_preloaded_for_later_ones_and_is_safe_across_a_fork(
    make, folder, libraries
):
    functions = [use for name, use in uses(str(folder)).items() if name in libraries]
    python = "/opt/sw/torch/bin/python" if "torch" in libraries else None
    cluster, client = make(
        cores=2, processes=1, threads=1, memory="2GiB", n_workers=1, python=python
    )
    client.gather([client.submit(use) for use in functions])
    (agent,) = client.run(os.getppid).values()
    cluster.scale(0)
    eventually(lambda: not cluster.ledger.allocations)
    cluster.scale(2)
    cluster.wait_for_workers(2)
    assert loaded(client) >= libraries - {"pyarrow"}

    def fork_server():
        parent = psutil.Process().parent()
        files = [file.path for file in parent.open_files() if not file.path.endswith("lock")]
        return parent.pid == agent, parent.num_threads(), files

    assert list(client.run(fork_server).values()) == [(False, 1, [])] * 2
    for use in functions:
        first, second = client.gather(
            [client.submit(use, workers=w, pure=False) for w in client.nthreads()]
        )
        assert first != second, use.__name__


def test_many_workers_get_the_drivers_libraries_and_a_lone_one_does_not_wait_for_them(make):
    importlib.import_module("sklearn.linear_model")
    cluster, client = make(n_workers=1, exclusive=True)
    cluster.wait_for_workers(1)
    assert "sklearn" not in loaded(client)
    cluster, client = make(n_workers=16)
    cluster.wait_for_workers(16)
    assert loaded(client) >= {"scipy", "sklearn"}
    assert all(client.run(lambda: "sklearn.linear_model" in sys.modules).values())


def test_a_library_that_the_image_lacks_or_that_is_the_users_own_is_left_out(
    make, folder, monkeypatch
):
    importlib.import_module("sklearn")
    importlib.import_module("xarray")
    (folder / "xarray.py").write_text("open('imported', 'w')")
    monkeypatch.chdir(folder)
    cluster, client = make(n_workers=12, image=f"{IMAGES}/worker.sif")
    cluster.wait_for_workers(12)
    assert not any(client.run(lambda: "sklearn" in __import__("sys").modules).values())
    assert not (folder / "imported").exists()


def test_a_slow_file_system_gets_few_calls_for_each_module_and_workers_are_still_forked(make):
    importlib.import_module("sklearn.linear_model")
    with slow_files("node01") as calls:
        cluster, client = make(n_workers=16, job_extra_directives=["--nodelist=node01"])
        cluster.wait_for_workers(16)
        made = calls()
        assert "sklearn" in loaded(client)

        def files_and_threads():
            files = {getattr(module, "__file__", None) for module in list(sys.modules.values())}
            return len(files), psutil.Process().parent().num_threads()

        (files, threads), *_ = client.run(files_and_threads).values()
        assert 1000 < made < 3.5 * files  # Python alone makes five or six
        assert threads == 1
        assert not told(cluster, "thread")
        client.close()
        cluster.close()


@pytest.mark.parametrize(
    ("workers", "memory", "expected"),
    [
        (1, GIB, ["torch"]),
        (4, GIB, ["xarray", "torch"]),
        (16, GIB, ["xarray", "scipy", "scipy.stats", "sklearn", "torch"]),
        (128, GIB // 4, ["xarray"]),
    ],
)
def test_guesses_stay_within_the_time_that_forking_saves_and_a_part_of_the_memory(
    workers, memory, expected
):
    in_driver = ["sklearn", "scipy.stats", "scipy", "matplotlib", "xarray"]
    assert to_preload(in_driver, ["torch"], workers, memory) == expected
