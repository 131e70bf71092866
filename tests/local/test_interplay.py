"""Dask's other features, while the pool is changing."""

import asyncio
import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
from distributed import Event, Scheduler, get_worker, wait, worker_client
from support import eventually, told

from dask_slurmpool import NoRoomError, SettingsError, SlurmCluster


@pytest.fixture
def pair(make):
    cluster, client = make(site="local", n_workers=2)
    cluster.wait_for_workers(2)
    return cluster, client


def test_a_worker_that_must_go_first_runs_the_tasks_that_name_it(pair):
    cluster, client = pair
    tasks = {
        address: client.map(
            lambda _: time.sleep(0.1) or get_worker().address, range(5), workers=address, pure=False
        )
        for address in client.nthreads()
    }
    eventually(lambda: all(client.processing().values()))
    cluster.scale(1)
    assert client.gather(tasks) == {address: [address] * 5 for address in tasks}
    eventually(lambda: len(cluster.ledger.workers) == 1)


def test_a_task_that_names_a_worker_that_has_left_says_so_and_so_does_a_lost_actor(pair):
    cluster, client = pair
    addresses = list(client.nthreads())
    actors = [client.submit(dict, actor=True, workers=address).result() for address in addresses]
    cluster.scale(1)
    eventually(lambda: told(cluster, "held 1 actor"))
    (gone,) = set(addresses) - set(client.nthreads())
    with pytest.raises(NoRoomError, match=f"only on {gone}, which has left"):
        client.submit(abs, 1, workers=gone).result()
    (survivor,) = (actor for actor in actors if actor._address != gone)
    assert survivor.setdefault("alive", True).result() is True
    on_workers = client.run(lambda dask_worker: list(dask_worker.state.actors))
    assert list(on_workers.values()) == [[survivor.key]]


def test_tasks_can_wait_for_tasks_of_their_own_kind(make):
    _, client = make(site="local", n_workers=1)

    def parent(number):
        with worker_client() as inner:
            return inner.submit(abs, -number, resources={"default": 1}).result()

    assert client.gather(client.map(parent, range(3), resources={"default": 1})) == [0, 1, 2]
    free = client.run(lambda dask_worker: dask_worker.state.available_resources)
    assert list(free.values()) == [{"default": 1}]


def test_a_restart_does_not_wait_for_a_worker_that_is_draining(pair):
    cluster, client = pair
    tasks = client.map(lambda _: Event("never").wait(), range(2))
    eventually(lambda: all(w.executing for w in cluster.scheduler.workers.values()))
    cluster.scale(1)
    eventually(lambda: cluster.ledger.kinds["default"].leaving)
    client.restart(timeout=20)
    eventually(lambda: len(cluster.ledger.workers) == 1)
    assert all(task.cancelled() for task in tasks)
    assert client.submit(abs, -1).result() == 1


def test_choosing_workers_to_remove_is_refused(pair):
    with pytest.raises(SettingsError, match="scale_down cannot apply"):
        pair[0].scale_down(["default-1"])


def test_a_script_that_holds_data_ends_without_a_word():
    script = (
        "from dask_slurmpool import SlurmCluster\n"
        "options = {'dashboard_address': None}\n"
        "with SlurmCluster(site='local', cores=1, memory='1GB', scheduler_options=options) as c:\n"
        "    c.scale(1); c.wait_for_workers(1)\n"
        "    data = c.get_client().scatter('held')"
    )
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (0, "")


def test_ctrl_c_in_the_constructor_leaves_nothing_listening():
    interrupted = threading.Event()

    class Slow(Scheduler):
        async def start_unsafe(self):
            os.kill(os.getpid(), signal.SIGINT)
            await asyncio.sleep(0.2)
            interrupted.set()
            return await super().start_unsafe()

    def listening():
        return {s.laddr for s in psutil.Process().net_connections() if s.status == "LISTEN"}

    before = listening()
    with pytest.raises(KeyboardInterrupt):
        SlurmCluster(site="local", cores=1, memory="1GB", scheduler_cls=Slow)
    assert interrupted.is_set()
    assert listening() <= before


@pytest.mark.parametrize("name", ["a", "tcp://127.0.0.1:9"])
def test_a_task_that_names_no_known_worker_is_reported_and_keeps_no_node(make, name):
    cluster, client = make(site="local", idle_timeout=0)
    cluster.adapt(interval="100ms")
    task = client.submit(abs, 1, workers=name)
    eventually(lambda: told(cluster, f"only on {name}, but no worker has that name"))
    eventually(lambda: not cluster.ledger.allocations)
    assert task.status == "pending"


def test_a_drain_that_raises_is_tried_again_and_loses_nothing(pair, monkeypatch):
    cluster, client = pair
    scattered = [client.scatter(address, workers=address) for address in client.nthreads()]
    real, errors = cluster.scheduler.gather_on_worker, [KeyError("once")]

    async def acquire(*arguments, **keywords):
        if errors:
            raise errors.pop()
        return await real(*arguments, **keywords)

    monkeypatch.setattr(cluster.scheduler, "gather_on_worker", acquire)
    cluster.scale(1)
    eventually(lambda: len(cluster.ledger.workers) == 1)
    assert told(cluster, "KeyError('once')")
    assert len(set(client.gather(scattered))) == 2


def test_adapt_covers_later_kinds_until_it_is_stopped_and_scale_overrides_it(make):
    cluster, _ = make(site="local")
    kind = {"cores": 1, "memory": "1GiB"}
    adaptation = cluster.adapt(minimum=1)
    cluster.add_kind("early", kind)
    cluster.add_kind("scaled", kind)
    cluster.scale(0, kind="scaled")
    cluster.wait_for_workers(1)
    assert [kind.adaptive for kind in cluster.ledger.kinds.values()] == [True, True, False]
    adaptation.stop()
    cluster.add_kind("late", kind)
    cluster.wait_for_workers(1)
    found = [(kind.adaptive, kind.wanted) for kind in cluster.ledger.kinds.values()]
    assert found == [(False, 1), (False, 0), (False, 0), (False, 0)]


@pytest.mark.parametrize("bound", [{"minimum_cores": 10**9}, {"minimum_memory": "1PB"}], ids=str)
def test_a_minimum_past_the_limit_on_workers_is_refused(make, bound):
    with pytest.raises(SettingsError, match="200,000 at most"):
        make(site="local")[0].adapt(**bound)


def test_a_task_that_names_a_worker_that_has_left_by_its_name_says_so(pair):
    cluster, client = pair
    before = {worker.name for worker in cluster.ledger.workers}
    cluster.scale(1)
    eventually(lambda: len(cluster.ledger.workers) == 1)
    (gone,) = before - {worker.name for worker in cluster.ledger.workers}
    with pytest.raises(NoRoomError, match=f"only on {gone}, which has left"):
        client.submit(abs, 1, workers=gone).result()


def test_a_worker_whose_result_cannot_move_goes_back_to_work_and_another_leaves(pair):
    cluster, client = pair
    first, second = client.nthreads()
    lock = client.submit(lambda: threading.Lock(), workers=first, allow_other_workers=True)
    large = client.scatter(bytes(10**6), workers=second)  # so that the first is chosen to go
    wait(lock)
    cluster.scale(1)
    eventually(lambda: told(cluster, "stays for now"))
    assert client.submit(lambda lock: lock.locked(), lock).result(timeout=20) is False
    eventually(lambda: list(client.nthreads()) == [first])
    assert len(large.result()) == 10**6
