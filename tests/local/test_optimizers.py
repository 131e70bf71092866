"""The user's own `array_optimize` and `bag_optimize`, on work that names a kind."""

import functools
import pickle
import subprocess
import sys

import dask
import dask.array as da
import dask.bag as db
import pytest
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from distributed import get_worker

from dask_slurmpool import SlurmCluster
from dask_slurmpool.client import routing


@pytest.fixture(scope="module")
def pool():
    kinds = {name: {"cores": 1, "memory": "512MiB"} for name in "ab"}
    options = {"dashboard_address": None}
    # Dask's silencing would also silence caplog, which shares a handler with its logger.
    with (
        SlurmCluster(
            site="local", kinds=kinds, scheduler_options=options, silence_logs=False
        ) as cluster,
        cluster.get_client(),
    ):
        for kind in kinds:
            cluster.scale(1, kind=kind)
        cluster.wait_for_workers(2)
        yield cluster


def visit(number):
    """Appends a digit that says where it ran: 1 on kind a, 2 on kind b."""
    return 10 * number + "_ab".index(get_worker().name[0])


def build(cluster, collection, kinds="aabbab"):
    """Eight chains of tasks, and what each comes to if every task runs on its kind."""
    if collection == "array":
        result = da.zeros(8, chunks=1, dtype=int)
    else:
        result = db.from_sequence([0] * 8, npartitions=8)
    for kind in kinds:
        with cluster.on(kind):
            result = (
                result.map_blocks(visit, meta=result._meta)
                if collection == "array"
                else result.map(visit)
            )
    return result, [int(kinds.replace("a", "1").replace("b", "2"))] * 8


def strip_in_place(graph, keys):
    for layer in graph.layers.values():
        layer.annotations = None
    return graph


OPTIMIZERS = {
    "array's": da.optimization.optimize,
    "bag's": db.core.optimize,
    "unchanged": lambda graph, keys: graph,
    "plain dict": lambda graph, keys: dict(graph),
    "stripped in place": strip_in_place,
}


@pytest.mark.parametrize("collection", ["array", "bag"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_it_is_called_and_tasks_still_run_on_their_kind(pool, tmp_path, caplog, collection, name):
    @functools.wraps(OPTIMIZERS[name])
    def optimize(graph, keys, inner=OPTIMIZERS[name]):
        (tmp_path / "called").touch()
        return inner(graph, keys)

    work, expected = build(pool, collection)
    with dask.config.set({f"{collection}_optimize": optimize}):
        assert list(work.compute()) == expected
        assert list(work.persist().compute()) == expected
    assert (tmp_path / "called").exists()
    assert "is not used" not in caplog.text


@pytest.mark.parametrize("collection", ["array", "bag"])
@pytest.mark.parametrize("setting", [None, False])
def test_a_falsey_setting_turns_optimisation_off(pool, collection, setting):
    with dask.config.set({f"{collection}_optimize": setting}):
        work, expected = build(pool, collection)
        assert dict(work.__dask_optimize__(work.dask, work.__dask_keys__())).keys() == set(
            work.dask
        )
        assert list(work.compute()) == expected


def test_its_result_is_what_runs_even_if_it_is_set_inside_the_block(pool):
    def optimize(graph, keys):
        return {**graph, (work.name, 0): (visit, "new"), "new": (visit, 7)}

    with pool.on("b"), dask.config.set(array_optimize=optimize):
        work = da.ones(1, dtype=int) + 1
        assert work.compute() == 722


def test_futures_and_shuffles_survive_it(pool):
    persisted = build(pool, "array", "ab")[0].persist()
    with pool.on("b"), dask.config.set(array_optimize=lambda *a: da.optimization.optimize(*a)):
        square = (persisted[:, None] * da.ones(8, dtype=int)).rechunk((8, 1), method="p2p")
        assert square.map_blocks(visit, meta=square._meta).sum().compute() == 122 * 64


def test_annotations_that_it_adds_are_kept(pool):
    def optimize(graph, keys):
        layer = MaterializedLayer(dict(graph), annotations={"retries": 3})
        return HighLevelGraph({"all": layer}, {"all": set()})

    work, _ = build(pool, "array", "a")
    with dask.config.set(array_optimize=optimize):
        graph = work.__dask_optimize__(work.dask, work.__dask_keys__())
    (last,) = (layer for layer in graph.layers.values() if (work.name, 0) in layer)
    assert last.annotations == {"resources": {"a": 1}, "retries": 3}


def test_one_that_merges_kinds_is_overruled_with_a_warning(pool, caplog):
    work, expected = build(pool, "bag")
    work = work.repartition(1)
    with dask.config.set(bag_optimize=lambda graph, keys: db.core.optimize(graph, keys[:1])):
        assert work.compute() == expected
    assert "merges tasks of different kinds" in caplog.text


def test_a_scheduler_without_this_package_gets_the_plain_optimiser(pool):
    with pool.on("a"):
        pickled = pickle.dumps(db.Bag.__dask_optimize__)
    assert pickle.loads(pickled) == db.Bag.__dask_optimize__ != db.core.optimize
    program = (
        "import pickle, sys; sys.modules['dask_slurmpool'] = None; import dask.bag\n"
        "assert pickle.load(sys.stdin.buffer) is dask.bag.core.optimize"
    )
    subprocess.run([sys.executable, "-c", program], input=pickled, check=True)


def test_dask_is_left_as_it_was():
    routing.protect(["a"])
    routing.restore()
    assert da.Array.__dask_optimize__ is da.optimization.optimize
