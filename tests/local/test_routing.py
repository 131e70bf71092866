"""Reserved kinds, conversions, queuing, `scatter` and joblib."""

import os
import time

import dask
import dask.array as da
import dask.bag as db
import dask.dataframe as dd
import joblib
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from dask.delayed import Delayed
from dask.task_spec import Task
from distributed import Client, Event, LocalCluster, futures_of, get_worker, wait
from support import eventually, running

from dask_slurmpool import LaunchError, NoRoomError, SlurmCluster, SlurmPoolError
from dask_slurmpool.slurm import local

SMALL = {"cores": 1, "memory": "512MiB"}
KINDS = {"cpu": SMALL, "gpu": {**SMALL, "env": {"WHERE": "2"}}}


def where(*_):
    return get_worker().name.rpartition("-")[0]


def visit(number):
    """Appends a digit that says where it ran: 1 on "cpu", 2 on "gpu"."""
    return 10 * number + int(os.getenv("WHERE", "1"))


def holders(cluster, client, futures):
    names = {address: its.name for address, its in cluster.scheduler.workers.items()}
    found = client.who_has(futures).values()
    return {names[address].rpartition("-")[0] for addresses in found for address in addresses}


def through_zarr(array, folder):
    array.to_zarr(folder, compute=False).compute()
    return zarr.open_array(folder)[:]


def through_xarray(array, folder):
    xr.Dataset({"v": ("x", array)}).to_zarr(folder, compute=False, consolidated=False).compute()
    return xr.open_zarr(folder, chunks=None, consolidated=False).v.values


def and_back(array):
    return da.concatenate([da.from_delayed(part, (1,), int) for part in array.to_delayed()])


OF_ARRAYS = {
    "to_delayed": lambda x, _: np.concatenate(dask.compute(*x.to_delayed())),
    "and back": lambda x, _: (and_back(x) + 0).compute(),
    "to_zarr": through_zarr,
    "xarray": through_xarray,
    "an argument": lambda x, _: dask.delayed(np.copy)(x).compute(),
    "in a list": lambda x, _: dask.delayed(np.concatenate)([x[:3], x[3:]]).compute(),
    "delayed": lambda x, _: dask.delayed(x).compute(),
    "optimize": lambda x, _: dask.optimize(x)[0].compute(),
    "a DataFrame": lambda x, _: dd.from_dask_array(x).compute(),
    "there and back": lambda x, _: x.to_dask_dataframe().to_dask_array().compute(),
}
OF_BAGS = {
    "to_delayed": lambda bag: [n for part in dask.compute(*bag.to_delayed()) for n in part],
    "and back": lambda bag: db.from_delayed(bag.to_delayed()).map(int).compute(),
    "to_dataframe": lambda bag: bag.map(lambda n: [n]).to_dataframe({"n": int}).n.compute(),
    "unoptimised": lambda bag: (
        bag.map(lambda n: [n]).to_dataframe({"n": int}, optimize_graph=False).n.compute()
    ),
    "a reduction": lambda bag: (
        bag.reduction(list, lambda parts: [n for part in parts for n in part])
        .to_delayed()
        .compute()
    ),
    "an argument": lambda bag: dask.delayed(list)(bag).compute(),
}
OF_DELAYED = {
    "a DataFrame": lambda parts: dd.from_delayed(
        [dask.delayed(pd.Series)([part]) for part in parts], meta=(None, int)
    ).compute(),
    "an array": lambda parts: da.stack(
        [da.from_delayed(dask.delayed(np.array)(p), (), int) for p in parts]
    ).compute(),
    "a bag": lambda parts: db.from_delayed([dask.delayed(list)([p]) for p in parts]).compute(),
    "a list": lambda parts: dask.delayed(list)(parts).compute(),
    "optimize": lambda parts: dask.compute(*dask.optimize(*parts)),
}


class TestWithWorkersOfBothKinds:
    @pytest.fixture(scope="class")
    @classmethod
    def pool(cls):
        options = {"dashboard_address": None}
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(local, "CPU_COUNT", 4)
            with (
                SlurmCluster(site="local", kinds=KINDS, scheduler_options=options) as cluster,
                cluster.get_client() as client,
            ):
                for kind in KINDS:
                    cluster.scale(2, kind=kind)
                cluster.wait_for_workers(4)
                yield cluster, client

    @pytest.mark.parametrize("name", OF_ARRAYS)
    def test_an_array_keeps_its_kind(self, pool, tmp_path, name):
        with pool[0].on("gpu"):
            array = da.zeros(8, chunks=1, dtype=int).map_blocks(visit, dtype=int)
        assert list(OF_ARRAYS[name](array, tmp_path)) == [2] * 8

    @pytest.mark.parametrize("name", OF_BAGS)
    def test_a_bag_keeps_its_kinds(self, pool, name):
        bag = db.from_sequence([0] * 8, npartitions=8)
        for kind in ("gpu", "cpu", "gpu"):
            with pool[0].on(kind):
                bag = bag.map(visit)
        assert list(OF_BAGS[name](bag)) == [212] * 8

    @pytest.mark.parametrize("name", OF_DELAYED)
    def test_delayed_values_keep_their_kinds(self, pool, name):
        parts = [0] * 8
        for kind in ("gpu", "cpu", "gpu"):
            with pool[0].on(kind):
                parts = [dask.delayed(visit)(part) for part in parts]
        assert list(OF_DELAYED[name](parts)) == [212] * 8

    def test_steps_of_two_kinds_are_not_fused_and_if_the_user_fuses_them_they_raise(self, pool):
        array = da.zeros(8, chunks=1, dtype=int)
        for kind in ("gpu", "cpu"):
            with pool[0].on(kind):
                array = array.map_blocks(visit, dtype=int)
        assert list((and_back(array) + 0).compute()) == [21] * 8
        assert list(dd.from_dask_array(array).compute()) == [21] * 8
        part = array.to_delayed()[0]
        tasks = [task for task in part.dask.values() if task.key[1] == 0]
        with pytest.raises(SlurmPoolError, match=r"have been fused .* persist\(\)"):
            Delayed("fused", {"fused": Task.fuse(*tasks, key="fused")}).compute()

    def test_a_converted_graph_still_runs_without_the_pool_and_marks_no_other(self, pool):
        def build():
            return da.zeros(2, chunks=1, dtype=int).map_blocks(visit, dtype=int).to_delayed()

        with pool[0].on("gpu"):
            converted = build()
        assert converted[0].compute(scheduler="sync") == 1
        assert build()[0].compute() == 1

    def test_tasks_that_name_no_kind_stay_off_a_reserved_one(self, pool):
        _, client = pool
        step = client.submit(where, resources={"gpu": 1})
        for arguments in (range(300), [step] * 300, [step]):
            assert set(client.gather(client.map(where, arguments, pure=False))) == {"cpu"}
        name = next(iter(running(pool[0], "gpu")))
        assert client.submit(where, workers=name, pure=False).result() == "gpu"

    def test_so_does_a_shuffle(self, pool):
        square = da.zeros((8, 8), chunks=(1, 8), dtype=int).rechunk((8, 1), method="p2p")
        wait(kept := square.persist())
        assert holders(*pool, futures_of(kept)) == {"cpu"}

    def test_routed_tasks_queue_as_others_do(self, pool):
        cluster, client = pool
        event = Event()
        with cluster.on("gpu"):
            blocked = client.map(lambda _: event.wait() and where(), range(50))
        eventually(lambda: len(cluster.scheduler.queued) == 46)
        assert client.gather(client.map(where, range(50))) == ["cpu"] * 50
        event.set()
        assert client.gather(blocked) == ["gpu"] * 50

    def test_a_routed_reduction_holds_no_more_chunks_than_it_otherwise_would(self, pool):
        cluster, _ = pool

        def most_held():
            u, v = (da.random.random((120, 100), chunks=(1, 100)) for _ in "uv")
            cluster.scheduler.transition_log.clear()
            ((u[1:] - u[:-1]) * v[1:]).mean().compute()
            held = most = 0
            for key, start, finish, *_ in list(cluster.scheduler.transition_log):
                if key[0] in (u.name, v.name):
                    held += (finish == "memory") - (start == "memory")
                    most = max(most, held)
            return most

        with cluster.on("gpu"):
            assert 0 < most_held() < 40

    @pytest.mark.parametrize("direct", [False, True])
    def test_scatter_follows_the_block(self, pool, direct):
        cluster, client = pool

        def scatter(**options):
            futures = client.scatter(list(range(8)), direct=direct, hash=False, **options)
            return holders(cluster, client, futures)

        for kind in KINDS:
            with cluster.on(kind):
                assert scatter() == scatter(broadcast=True) == {kind}
        assert scatter() == {"cpu"}
        assert scatter(broadcast=True) == ({"cpu"} if direct else {"cpu", "gpu"})

    def test_joblib_follows_the_block(self, pool):
        large = np.ones(10_000)  # which joblib scatters
        with joblib.parallel_config("dask"), pool[0].on("gpu"):
            kinds = joblib.Parallel()(joblib.delayed(where)(large) for _ in range(60))
        assert set(kinds) == {"gpu"}

    def test_an_input_that_only_its_own_kind_can_unpickle_is_used_there(self, pool):
        def only_there():
            class Tensor:
                def __reduce__(self):
                    return (lambda: os.environ["WHERE"] and Tensor()), ()

            return Tensor()

        _, client = pool
        tensor = client.submit(only_there, resources={"gpu": 1})
        assert client.gather(client.map(where, [tensor] * 5, pure=False)) == ["gpu"] * 5
        with pytest.raises(SlurmPoolError, match=r"Worker cpu-\d+ cannot unpickle .*KeyError"):
            client.submit(where, tensor, resources={"cpu": 1}).result(timeout=20)

    def test_a_client_of_another_cluster_is_left_alone(self, pool):
        options = {"processes": False, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
        with (
            LocalCluster(n_workers=1, threads_per_worker=3, protocol="tcp", **options) as other,
            Client(other, set_as_default=False) as client,
            pool[0].on("gpu"),
            joblib.parallel_config("dask", client=client),
        ):
            assert (client.scatter(7).result(), joblib.effective_n_jobs()) == (7, 3)

    @pytest.mark.parametrize(
        ("resources", "words"),
        [
            ({"gpu": 2}, "amount, 2, is too large: it counts the threads .* 'gpu' has 1"),
            ({"gpu": 1, "cpu": 1}, "only one kind"),
            ({"gpuu": 1}, "Did you mean 'gpu'"),
            ({"core": 2}, "Did you mean 'cores'"),
        ],
    )
    def test_wrong_resources_say_what_is_wrong(self, pool, resources, words):
        with pytest.raises(NoRoomError, match=words):
            pool[1].submit(abs, 1, resources=resources, pure=False).result()


def test_a_short_step_on_an_adaptive_reserved_kind_does_not_keep_it(make):
    cluster, client = make(site="local", kinds=KINDS)
    cluster.adapt(interval=0.1)
    assert client.submit(where, resources={"gpu": 1}).result() == "gpu"
    assert set(client.gather(client.map(where, range(300)))) == {"cpu"}
    eventually(lambda: not cluster.ledger.live("gpu"))


@pytest.mark.parametrize("how", ["scale", "adapt", "reserved=False", "no room", "scaled down"])
def test_a_reserved_kind_takes_any_task_when_no_other_can(make, machine, how):
    machine(1 if how == "no room" else 2, 2048)
    gpu = {**KINDS["gpu"], "reserved": False if how == "reserved=False" else None}
    cluster, client = make(site="local", kinds={"cpu": SMALL, "gpu": gpu})
    cluster.adapt(kind="gpu") if how == "adapt" else cluster.scale(1, kind="gpu")
    if how != "adapt":
        cluster.wait_for_workers(1)
    if how == "no room":
        cluster.adapt(kind="cpu")
    elif how in ("reserved=False", "scaled down"):
        cluster.scale(1, kind="cpu")
        cluster.wait_for_workers(2)
        client.submit(time.sleep, 60, resources={"cpu": 1}).add_done_callback(id)
    futures = client.map(where, range(30))
    if how == "scaled down":
        cluster.scale(0, kind="cpu")
    wait(futures, timeout=20, return_when="FIRST_COMPLETED")
    assert "gpu" in {future.result() for future in futures if future.done()}


@pytest.mark.parametrize("kind", [None, "gpu"])
def test_scatter_starts_a_worker_in_an_empty_adaptive_pool(make, kind):
    cluster, client = make(site="local", kinds=KINDS)
    cluster.adapt()
    if kind:
        with cluster.on(kind):
            data = client.scatter(7)
    else:
        data = client.scatter(7, direct=True)
    assert (data.result(), holders(cluster, client, [data])) == (7, {kind or "cpu"})


def test_scatter_says_why_no_worker_comes(make):
    cluster, client = make(site="local", imports=["no_such_module"])
    with pytest.raises(TimeoutError, match="No worker of kind 'default'"):
        client.scatter(7, timeout=0.2)
    cluster.adapt()
    with pytest.raises(LaunchError, match="no_such_module"):
        client.scatter(7)


@pytest.mark.parametrize("maximum", [1, None])
def test_joblib_runs_on_an_empty_adaptive_pool_of_one_thread_workers(make, maximum):
    cluster, _ = make(site="local")
    cluster.adapt(maximum=maximum)
    with joblib.parallel_config("dask"):
        pids = joblib.Parallel()(joblib.delayed(os.getpid)() for _ in range(8))
    assert os.getpid() not in pids
