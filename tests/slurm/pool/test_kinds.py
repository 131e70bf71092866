"""Several kinds in one pool: packing, isolation and routing."""

import os
import time

import dask
import dask.array as da
import dask.bag as db
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import KilledWorker, get_worker, wait
from support import IMAGES, eventually, live_jobs, nodes, running

from dask_slurmpool import NoRoomError, SettingsError, SlurmCluster, WorkerKind

SMALL = WorkerKind(cores=1, memory="1GiB")


def my_kind(*_):
    return get_worker().name.rpartition("-")[0]


def test_the_second_example_of_the_manual(make):
    cluster, client = make(
        account="proj",
        walltime="2:00:00",
        max_nodes=8,
        kinds={
            "etl": WorkerKind(cores=2, memory="3GiB", image=f"{IMAGES}/worker.sif", binds=["/src"]),
            "train": WorkerKind(
                cores=8, threads=1, memory="9GiB", gpus=1, image=f"{IMAGES}/other.sif", queue="gpu"
            ),
        },
    )
    cluster.scale(4, kind="etl")
    cluster.adapt(kind="train", maximum=4)
    cluster.wait_for_workers(4, kind="etl")

    def version():
        return my_kind(), __import__("humanize").__version__

    seen = dict(
        client.submit(version, resources={k: 1}, pure=False).result() for k in ("etl", "train")
    )
    assert list(seen) == ["etl", "train"]
    assert seen["etl"] != seen["train"]
    with cluster.on("etl"):
        assert da.ones(8, chunks=2).map_blocks(np.negative).sum().compute() == -8


def test_kinds_that_can_share_a_node_do_and_keep_their_own_variables(make):
    cluster, client = make(
        env={"BOTH": "yes"},
        kinds={"small": {"cores": 1, "memory": "1GiB", "env": {"OWN": "small"}}},
    )
    cluster.add_kind("large", WorkerKind(cores=8, memory="8GiB"))
    cluster.scale(8)
    cluster.scale(1, kind="large")
    cluster.wait_for_workers(9)
    assert len(live_jobs()) == 1
    seen = client.run(
        lambda dask_worker: (dask_worker.name[:5], os.getenv("OWN"), os.getenv("BOTH"))
    )
    assert set(seen.values()) == {("small", "small", "yes"), ("large", None, "yes")}


def test_four_cores_and_one_thread_run_one_task_with_four_openmp_threads(make):
    with dask.config.set({"array.chunk-size": "3MiB", "my.setting": [1, 2]}):
        cluster, client = make(kinds={"wide": WorkerKind(cores=4, threads=1, memory="1GiB")})
    cluster.scale(1)

    def look(_):
        began = time.time()
        time.sleep(0.1)
        settings = dask.config.get("array.chunk-size"), dask.config.get("my.setting")
        return began, time.time(), os.environ["OMP_NUM_THREADS"], settings

    spans = sorted(client.gather(client.map(look, range(3), resources={"wide": 1})))
    assert all(a[1] <= b[0] for a, b in zip(spans, spans[1:], strict=False))  # noqa: RUF007
    assert spans[0][2:] == ("4", ("3MiB", [1, 2]))
    # The test cluster's mask is smaller than Slurm's count, so every worker gets all of it.
    assert client.submit(os.sched_getaffinity, 0).result() == os.sched_getaffinity(0)


@pytest.mark.parametrize("launcher", ["ssh", "srun"])
def test_each_worker_sees_only_its_own_gpus_inside_its_container(make, launcher):
    kinds = {"gpu": WorkerKind(cores=1, memory="1GiB", gpus=1), "cpu": SMALL}
    cluster, client = make(kinds=kinds, image=f"{IMAGES}/worker.sif", launcher=launcher)
    cluster.scale(2, kind="gpu")
    cluster.wait_for_workers(2)
    cluster.scale(1, kind="cpu")
    cluster.wait_for_workers(3)
    assert len(nodes(cluster)) == 1
    assert sorted(client.run(os.getenv, "CUDA_VISIBLE_DEVICES").values()) == ["", "0", "1"]


def test_a_worker_past_its_memory_is_replaced_while_its_neighbours_carry_on(make):
    with dask.config.set({"distributed.scheduler.allowed-failures": 1}):
        hog = {"cores": 1, "memory": "400MiB", "max_memory": "400MiB"}
        cluster, client = make(kinds={"hog": hog, "calm": SMALL})
    cluster.scale(1, kind="hog")
    cluster.scale(1, kind="calm")
    cluster.wait_for_workers(2)
    neighbour = client.submit(os.getpid, resources={"calm": 1}, pure=False).result()
    hog = client.submit(lambda: [b"x" * 2**29, time.sleep(60)], resources={"hog": 1})
    with pytest.raises(KilledWorker):
        hog.result()
    assert client.submit(my_kind, resources={"hog": 1}).result() == "hog"
    assert client.submit(os.getpid, resources={"calm": 1}, pure=False).result() == neighbour
    assert any("exceeded 95% memory budget" in log for log in cluster.get_logs().values())


def test_unknown_kinds_and_tasks_that_no_kind_can_run_get_the_list_of_kinds(make):
    cluster, client = make(kinds={"etl": SMALL, "train": SMALL})
    cluster.adapt()
    for call in (cluster.on("trian").__enter__, lambda: cluster.scale(1, kind="trian")):
        with pytest.raises(SettingsError, match=r"'etl', 'train'\. Did you mean 'train'"):
            call()
    for resources in ({"GPU": 1}, {"etl": 1, "train": 1}, {"etl": 2}):
        with pytest.raises(NoRoomError, match=r"'etl' offers .* 'train' offers"):
            client.submit(abs, 1, resources=resources, pure=False).result(timeout=10)
    assert cluster.ledger.allocations == ()


def test_workers_that_arrive_late_take_their_share_of_their_kinds_backlog(make):
    cluster, client = make(kinds={"a": SMALL, "b": SMALL})
    cluster.scale(1, kind="a")
    cluster.scale(1, kind="b")
    cluster.wait_for_workers(2)

    def nap(_, seconds):
        time.sleep(seconds)
        return get_worker().name

    elsewhere = client.map(nap, range(500), seconds=5, resources={"b": 1}, key="far-longer")
    backlog = client.map(nap, range(30), seconds=0.3, resources={"a": 1})
    wait(backlog, return_when="FIRST_COMPLETED")
    cluster.scale(3, kind="a")
    ran_on = client.gather(backlog)
    assert set(ran_on) == running(cluster, "a")
    assert min(map(ran_on.count, ran_on)) >= 5
    assert not all(future.done() for future in elsewhere)


class TestRouting:
    @pytest.fixture(autouse=True)
    def _nothing_leaks(self):
        """These share one cluster."""

    @pytest.fixture(scope="class")
    @staticmethod
    def shared():
        kinds = {"a": WorkerKind(cores=2, memory="1GiB"), "b": SMALL}
        with SlurmCluster(kinds=kinds) as cluster, cluster.get_client() as client:
            cluster.scale(2, kind="a")
            cluster.scale(2, kind="b")
            cluster.wait_for_workers(4)
            yield cluster, client

    def test_a_worker_runs_as_many_tasks_of_its_kind_as_it_has_threads(self, shared):
        from distributed import Event

        _, client = shared
        go = Event()
        tasks = client.map(lambda _: go.wait(), range(9), resources={"a": 1})
        count = lambda dask_worker: len(dask_worker.state.executing)  # noqa: E731
        eventually(lambda: sorted(client.run(count).values()) == [0, 0, 2, 2])
        go.set()
        wait(tasks)

    def test_futures_and_delayed_values_keep_the_kind_they_were_made_under(self, shared):
        cluster, client = shared
        with cluster.on("a"):
            first = [dask.delayed(my_kind)(i) for i in range(8)]
            with cluster.on("b"):
                inner = client.map(my_kind, range(8), pure=False)
        with cluster.on("b"):
            second = [dask.delayed(lambda x: x + my_kind())(x) for x in first]
        assert set(dask.compute(*second)) == {"ab"}
        assert set(client.gather(inner)) == {"b"}

    def test_arrays_keep_their_kinds_through_optimisation(self, shared):
        cluster, _ = shared
        stamp = lambda block: block * 10 + " ab".index(my_kind())  # noqa: E731
        with cluster.on("a"):
            first = (da.zeros(16, chunks=1) + da.zeros(16, chunks=1)).map_blocks(stamp, dtype=float)
        with cluster.on("b"):
            second = first[::-1].map_blocks(stamp, dtype=float).map_blocks(stamp, dtype=float)
        assert set(second.compute()) == {122}

    def test_arrays_annotated_with_a_resource_keep_it(self, shared):
        with dask.annotate(resources={"b": 1}):
            array = da.zeros(16, chunks=1).map_blocks(lambda x: x + (my_kind() == "b"), dtype=float)
        assert (array + 1).sum().compute() == 32

    def test_bags_keep_their_kinds(self, shared):
        cluster, _ = shared
        with cluster.on("a"):
            first = db.range(16, npartitions=16).map(my_kind)
        with cluster.on("b"):
            second = first.map(lambda x: x + my_kind())
        assert set(second.compute()) == {"ab"}

    def test_dataframes_shuffle_within_a_kind_and_cross_kinds_by_persist(self, shared):
        cluster, _ = shared
        frame = dd.from_pandas(pd.DataFrame({"x": range(100)}), npartitions=10)

        def stamp(frame, column):
            meta = frame._meta.assign(**{column: ""})
            return frame.map_partitions(lambda part: part.assign(**{column: my_kind()}), meta=meta)

        with cluster.on("a"):
            first = stamp(frame.shuffle("x", shuffle_method="p2p"), "first").persist()
        with cluster.on("b"):
            result = stamp(first.shuffle("x", 7, shuffle_method="p2p"), "second").compute()
        assert sorted(result.x) == list(range(100))
        assert set(result["first"] + result["second"]) == {"ab"}

    def test_a_p2p_rechunk_stays_within_its_kind(self, shared):
        cluster, _ = shared
        with cluster.on("b"):
            array = da.ones((20, 20), chunks=(1, 20)).rechunk((20, 1), method="p2p")
            array = array.map_blocks(lambda x: x * (my_kind() == "b"), dtype=float)
        assert array.sum().compute() == 400

    def test_other_work_in_the_process_is_optimised_as_before(self, shared):
        cluster, _ = shared
        with cluster.on("a"):
            pass
        array = (da.ones(8, chunks=2) + 1)[::2].sum()
        usual = da.optimization.optimize(array.dask, array.__dask_keys__())
        assert array.__dask_optimize__(array.dask, array.__dask_keys__()).keys() == usual.keys()
        assert array.compute(scheduler="sync") == 8

    def test_an_executor_runs_on_its_kind(self, shared):
        cluster, _ = shared
        for kind in "ab":
            with cluster.get_executor(kind) as executor:
                assert set(executor.map(my_kind, range(8))) == {kind}
