"""Results wait on disk while there is no worker. `scale(0)` stands in for the end of a walltime."""

import asyncio
import os
import stat
import sys
import threading
import time
from urllib.request import urlopen

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from distributed import Client, Event, wait, worker_client
from support import empty, eventually, parked_files, told

from dask_slurmpool import SlurmPoolError
from dask_slurmpool.dask_internals.draining import WorkerDrain
from dask_slurmpool.dask_internals.parking import datasets

MIB = 2**20


def test_futures_collections_and_datasets_stay_valid_and_need_no_worker(pool, park, counted):
    cluster, client = pool(2)
    results = client.map(counted, "abc")
    frame = pd.DataFrame({"x": range(1000), "y": "text"})
    scattered = client.scatter([frame, np.asfortranarray(np.eye(50)[:, :7]), b"", None])
    array = da.arange(10**6, chunks=10**5).persist()
    client.publish_dataset(numbers=array)
    wait([*results, array])
    del array
    empty(cluster)

    assert {future.status for future in results + scattered} == {"finished"}
    assert client.gather(results) == list("abc") == client.gather(results, direct=True)
    back = client.gather(scattered)
    assert back[0].equals(frame)
    assert (back[1].tolist(), back[2:]) == (np.eye(50)[:, :7].tolist(), [b"", None])
    assert back[1].flags.writeable
    assert cluster.ledger.parked.results == 17
    assert "17 results parked" in str(cluster.ledger)
    assert len(parked_files(park)) <= 4
    modes = {stat.S_IMODE(path.stat().st_mode) for path in (*park.iterdir(), *parked_files(park))}
    assert modes == {0o700, 0o600}
    assert not cluster.ledger.allocations

    cluster.scale(1)
    assert client.get_dataset("numbers").sum().compute() == sum(range(10**6))
    assert client.submit("".join, results).result() == "abc"
    assert counted.runs() == list("abc")


def test_no_task_finishes_between_a_workers_last_save_and_its_removal(pool, tmp_path, monkeypatch):
    go = tmp_path / "go"

    async def slow_to_stop(drain):
        try:
            await asyncio.Event().wait()
        finally:
            go.touch()
            while drain._worker.processing:
                await asyncio.sleep(0.01)

    def gated():
        while not go.exists():
            time.sleep(0.01)

    monkeypatch.setattr(WorkerDrain, "_watch", slow_to_stop)
    cluster, client = pool()
    held = client.scatter("to be saved")
    future = client.submit(gated)
    eventually(lambda: any(worker.executing for worker in cluster.scheduler.workers.values()))
    empty(cluster)
    assert go.exists()
    assert held.result() == "to be saved"
    assert "memory" not in {step.finish for step in cluster.scheduler.story(future.key)}


def test_parked_results_start_no_worker_but_a_task_that_needs_them_does(pool, counted):
    cluster, client = pool(idle_timeout=0)
    wait(result := client.submit(counted, "a"))
    empty(cluster)
    cluster.adapt(maximum=1)
    assert result.result() == "a"
    assert cluster.sync(cluster._server.next_snapshot, True).kinds["default"].wanted == 0
    assert client.submit(str.upper, result).result() == "A"
    assert counted.runs() == ["a"]


def test_a_tasks_own_client_and_replicate_get_parked_values(pool):
    cluster, client = pool()
    client.publish_dataset(x=client.scatter("x"))
    other = client.scatter("y")
    empty(cluster)
    cluster.scale(2)
    cluster.wait_for_workers(2)

    def nested():
        with worker_client() as own:
            return own.get_dataset("x").result()

    assert client.submit(nested).result() == "x"
    client.replicate([other])
    assert len(client.who_has([other])[other.key]) == 2


def test_a_loaded_result_outlives_the_worker_that_loaded_it(pool):
    cluster, client = pool()
    scattered = client.scatter("kept")
    empty(cluster)
    cluster.scale(1)
    assert client.submit(len, scattered).result() == 4
    (pid,) = client.run(os.getpid).values()
    os.kill(pid, 9)
    assert client.submit(str.upper, scattered).result() == "KEPT"


def test_a_key_that_gets_another_value_never_gives_the_parked_one(pool):
    cluster, client = pool()
    old = client.scatter({"name": "old"})
    drawn = client.submit(os.urandom, 8, key="drawn")
    first = drawn.result()
    empty(cluster)
    cluster.scale(1)
    cluster.wait_for_workers(1)
    new = client.scatter({"name": "new"})
    del drawn
    eventually(lambda: "drawn" not in cluster.scheduler.tasks)
    drawn = client.submit(os.urandom, 8, key="drawn")
    second = drawn.result()
    empty(cluster)
    assert (new["name"].result(), old["name"].result()) == ("new", "new")
    assert drawn.result() == second != first


def test_scale_zero_parks_without_waiting_for_a_running_task(pool):
    cluster, client = pool()
    scattered, began = client.scatter("kept"), Event()
    endless = client.submit(lambda _: began.set() or time.sleep(999), scattered)
    began.wait(30)
    empty(cluster)
    assert (scattered.result(), endless.status) == ("kept", "pending")


def test_dasks_page_for_a_parked_task_opens(pool):
    cluster, client = pool(scheduler_options={"dashboard_address": "127.0.0.1:0"})
    wait(result := client.submit(abs, -1, key="parked-1"))
    empty(cluster)
    port = cluster.scheduler.http_server.port
    with urlopen(f"http://127.0.0.1:{port}/info/task/{result.key}.html") as page:
        assert "parked.invalid" in page.read().decode()


def test_restart_drops_what_is_parked(pool, park):
    cluster, client = pool()
    scattered = client.scatter("dropped")
    empty(cluster)
    client.restart()
    eventually(lambda: not parked_files(park) and scattered.cancelled())


@pytest.mark.parametrize("goes_to", ["disk", "worker"])
def test_a_result_that_cannot_be_pickled_is_lost_alone_and_named(pool, counted, goes_to):
    kinds = {name: {"cores": 1, "memory": "1GiB"} for name in "ab"}
    cluster, client = pool(kinds=kinds, **{"park_directory": False} if goes_to == "worker" else {})
    good = client.map(counted, range(10))
    bad = client.submit(threading.Lock, key="lock", resources={"a": 1})
    wait([*good, bad])
    if goes_to == "worker":
        cluster.scale(1, kind="b")
        cluster.wait_for_workers(2)
    cluster.scale(0)
    eventually(lambda: bad.status == "lost")
    assert client.gather(good) == list(range(10))
    assert len(counted.runs()) == 10
    eventually(lambda: told(cluster, "Could not save 'lock': it cannot be pickled"))


def test_a_parked_value_goes_to_the_kind_that_can_unpickle_it(pool, tmp_path):
    (tmp_path / "only_in_a.py").write_text("class Model:\n    answer = 42\n")
    python = ["env", f"PYTHONPATH={tmp_path}", sys.executable]
    size = {"cores": 1, "memory": "1GiB"}
    cluster, client = pool(0, kinds={"b": size, "a": {**size, "python": python}})
    cluster.scale(1, kind="a")
    model = client.submit(lambda: __import__("only_in_a").Model(), resources={"a": 1}, key="model")
    wait(model)
    cluster.scale(1, kind="b")
    cluster.wait_for_workers(2)
    cluster.scale(0, kind="a")
    eventually(lambda: cluster.ledger.parked.results == 1 and len(cluster.ledger.workers) == 1)
    with pytest.raises(SlurmPoolError, match=r"cannot unpickle 'model'.*only_in_a"):
        client.submit(id, model, resources={"b": 1}).result(30)
    cluster.adapt(kind="a", maximum=1)
    assert client.submit(getattr, model, "answer").result(30) == 42


def test_a_value_that_is_far_larger_than_dask_thinks_is_parked(pool):
    class Opaque:
        def __init__(self):
            self.data = bytes(80 * MIB)

    cluster, client = pool()
    wait(result := client.submit(Opaque))
    empty(cluster)
    assert len(result.result(30).data) == 80 * MIB


def test_finished_datasets_are_saved_for_another_pool(pool, tmp_path):
    saved = tmp_path / "saved"
    cluster, client = pool(2)
    wait(array := da.arange(1000, chunks=100).persist())
    client.publish_dataset(
        array=array, plain=[1, client.scatter("two")], slow=client.submit(time.sleep, 99)
    )
    outcome = cluster.sync(cluster._server._work.save_datasets, saved)
    assert outcome == datasets.Saved(
        ["array", "plain"], {"slow": "only 0 of its 1 parts were finished"}
    )
    cluster.close()
    for _ in range(2):  # restoring uses nothing up
        cluster, _ = pool(0)
        assert cluster.sync(cluster._server._work.restore_datasets, saved) == ["array", "plain"]
        with Client(cluster) as client:
            assert client.gather(client.get_dataset("plain")) == [1, "two"]
            cluster.scale(1)
            assert client.get_dataset("array").sum().compute() == sum(range(1000))
        cluster.close()
    (saved / "index").write_bytes((saved / "index").read_bytes()[:-30])
    cluster, _ = pool(0)
    with pytest.raises(SlurmPoolError, match="is damaged"):
        cluster.sync(cluster._server._work.restore_datasets, saved)
