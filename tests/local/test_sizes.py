"""Tasks that ask for a size of worker."""

import os
import random
import time

import dask
import pytest
from distributed import Event, get_worker
from support import eventually

from dask_slurmpool import NoRoomError, SettingsError

MIB = 2**20
SMALL = {"cores": 1, "memory": "256MiB"}


def me(*_):
    worker = get_worker()
    return {
        "kind": worker.name.rpartition("-")[0].partition(":")[0],
        "memory": worker.memory_manager.memory_limit // MIB,
        "threads": (worker.state.nthreads, int(os.environ["OMP_NUM_THREADS"])),
        "variable": os.getenv("WHICH"),
    }


@pytest.mark.parametrize("how", ["fixed", "adaptive", "never scaled"])
def test_it_gets_a_worker_of_that_size_which_goes_afterwards(make, machine, how):
    machine(8, 4096)
    cluster, client = make(site="local", **SMALL, n_workers=int(how == "fixed"))
    if how == "adaptive":
        cluster.adapt(interval=0.1)
    future = client.submit(me, resources={"cores": 3, "memory": 900 * MIB})
    assert (future.result()["memory"], future.result()["threads"]) == (1024, (1, 3))
    assert max(len(worker.cores) for worker in cluster.ledger.workers) == 3
    eventually(lambda: len(cluster.ledger.workers) == (how == "fixed"))
    assert future.result()["memory"] == 1024


def test_a_size_cannot_be_had_on_a_worker_that_is_named(make):
    cluster, client = make(site="local", **SMALL, n_workers=1)
    cluster.wait_for_workers(1)
    with pytest.raises(SettingsError, match=r"needs a new worker .* but `workers=` names others"):
        client.submit(me, resources={"memory": "600MiB"}, workers=list(client.nthreads())).result(
            30
        )
    with pytest.raises(NoRoomError, match="Did you mean 'cores'"):
        client.submit(me, 1, resources={"CPUs": 2}).result(30)


def test_it_has_the_software_of_the_kind_that_it_names_or_runs_under(make, machine):
    machine(8, 4096)
    kinds = {name: {**SMALL, "env": {"WHICH": name}} for name in "ab"}
    cluster, client = make(site="local", kinds=kinds)
    cluster.adapt()
    size = {"memory": "500MiB"}
    with dask.annotate(resources=size), cluster.on("b"):
        built = dask.delayed(me)()
    futures = [
        client.submit(me, 1, resources=size),
        client.submit(me, 2, resources={"b": 1, **size}),
        client.compute(built),
    ]
    found = [(one["variable"], one["memory"]) for one in client.gather(futures)]
    assert found == [("a", 512), ("b", 512), ("b", 512)]


def test_a_size_that_the_kinds_own_workers_have_starts_no_other(make):
    cluster, client = make(site="local", cores=2, processes=1, memory="1GiB", n_workers=1)
    event = Event()
    futures = client.map(lambda _: event.wait(), range(2), resources={"memory": 600 * MIB})
    eventually(lambda: client.call_stack())
    states = client.run(lambda dask_worker: [t.state for t in dask_worker.state.tasks.values()])
    event.set()
    assert client.gather(futures) == [True, True]
    assert [its.count("executing") for its in states.values()] == [1]
    assert list(cluster.ledger.kinds) == ["default"]


def test_a_full_fixed_pool_makes_room_and_takes_it_back(make, machine):
    machine(2, 2048)
    cluster, client = make(site="local", **SMALL, n_workers=2)
    cluster.wait_for_workers(2)
    assert client.submit(me, resources={"cores": 2}).result()["threads"] == (1, 2)
    assert client.submit(me, 1).result()["memory"] == 256
    eventually(lambda: cluster.ledger.kinds["default"].running == 2)
    assert not [entry.text for entry in cluster.ledger.events if entry.level >= 30]


@pytest.mark.long
def test_a_thousand_different_requests_share_few_kinds_within_the_maximum(make, machine):
    machine(8, 8192)
    cluster, client = make(site="local", **SMALL)
    cluster.adapt(maximum=3, interval=0.1)
    asked = random.Random(0).sample(range(100 * MIB, 4000 * MIB), 1000)
    futures = [client.submit(me, n, resources={"memory": n}) for n in asked]
    most = 0
    while not all(future.done() for future in futures):
        most = max(most, sum(map(cluster.ledger.live, cluster.ledger.kinds)))
        time.sleep(0.05)
    got = [one["memory"] * MIB for one in client.gather(futures)]
    assert all(n <= given <= max(256 * MIB, 2 * n) for n, given in zip(asked, got, strict=True))
    assert (len(cluster.ledger.kinds) <= 9, most <= 3) == (True, True)


@pytest.mark.parametrize("how", ["argument", "prologue"])
def test_a_resource_that_the_users_workers_declare_keeps_its_meaning(make, how):
    declared = {
        "argument": {"worker_extra_args": ["--resources", "memory=2"]},
        "prologue": {
            "job_script_prologue": ["export DASK_DISTRIBUTED__WORKER__RESOURCES__MEMORY=2"]
        },
    }
    cluster, client = make(site="local", **SMALL, n_workers=1, **declared[how])
    assert client.submit(me, resources={"memory": 2}).result()["memory"] == 256
    with pytest.raises(NoRoomError, match="'memory'"):
        client.submit(me, 1, resources={"memory": 1e9}).result()
    assert list(cluster.ledger.kinds) == ["default"]


def test_a_size_that_is_wrong_or_fits_nowhere_fails_its_task_alone(make, machine):
    machine(2, 2048)
    cluster, client = make(site="local", **SMALL)
    cluster.adapt(maximum_memory="1GiB")
    for resources, error, words in [
        ({"memory": 30}, SettingsError, "memory=30: that is a number of bytes"),
        ({"memory": "lots"}, SettingsError, "give a size"),
        ({"cores": -1}, SettingsError, "cores=-1"),
        ({"cores": float("nan")}, SettingsError, "cores=nan"),
        ({"default": "1"}, SettingsError, "give a number"),
        ({"cores": 3}, NoRoomError, "3 cores, .* Nodes offer: 2 cores"),
        ({"gpus": 1}, NoRoomError, "1 GPU, which no node has"),
        ({"memory": 1.5e9}, NoRoomError, r"maximum of adapt\(\)"),
        ({"cores": 2, "defualt": 1}, NoRoomError, "Did you mean 'default'"),
    ]:
        with pytest.raises(error, match=words):
            client.submit(me, resources=resources, pure=False).result(timeout=20)
    assert client.submit(me).result()["memory"] == 256
