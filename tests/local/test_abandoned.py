"""A pool that the user can no longer reach is closed, and no other."""

import asyncio
import logging
import weakref

import pytest
from distributed import Client
from distributed.core import Status
from support import eventually

from dask_slurmpool import SlurmCluster, lifecycle

LOCAL = "site='local', cores=1, memory='512MiB', scheduler_options={'dashboard_address': None}"


@pytest.fixture
def notebook(monkeypatch, tmp_path):
    """Runs cells. `are_open()` tells of each cluster that they have made."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(lifecycle, "_LOOK_SECONDS", 0.01)
    made = []

    def make(**arguments):
        made.append(weakref.ref(cluster := SlurmCluster(**arguments)))
        return cluster

    def run(cell):
        exec(cell, variables)

    def are_open():
        return [bool(cluster() and cluster().status != Status.closed) for cluster in made]

    variables = {"SlurmCluster": make, "Client": Client}
    run.are_open, run.made = are_open, made
    yield run
    for client in list(Client._instances):
        client.close()
    for cluster in filter(None, (one() for one in made)):
        cluster.close()


def is_abandoned(cluster):
    """The verdict of one more look, on the cluster's own loop."""
    look = lifecycle._close_if_abandoned(cluster)
    return asyncio.run_coroutine_threadsafe(look, cluster().loop.asyncio_loop).result()


@pytest.mark.parametrize("server", ["driver", "login"])
def test_a_cell_that_is_run_five_times_leaves_one_pool(notebook, said, server):
    runs = 5 if server == "driver" else 2
    for _ in range(runs):
        notebook(
            f"cluster = SlurmCluster({LOCAL}, n_workers=1, server={server!r})\n"
            "client = Client(cluster)\n"
            "cluster._widget()\n"
            "future = client.submit(abs, -1)\n"
            "assert future.result() == 1"
        )
    eventually(lambda: notebook.are_open() == [False] * (runs - 1) + [True], what=notebook.are_open)
    assert sum("is open too, with 1 node" in text for text in said) >= runs - 1
    notebook("assert client.submit(abs, -2).result() == 2")
    assert logging.getLogger("distributed").handlers[0].level == logging.ERROR


@pytest.mark.parametrize(
    ("keep", "let_go"),
    [
        ("kept = [cluster]", "kept.clear()"),
        ("kept = cluster.scale", "del kept"),
        ("kept = Client(cluster, set_as_default=False)", "del kept"),
        ("kept = Client(cluster, set_as_default=False).submit", "del kept"),
        ("kept = Client(cluster, set_as_default=False).submit(abs, 1)", "del kept"),
        ("kept = Client(cluster.scheduler_address, set_as_default=False)", "kept.close()"),
        ("Client(cluster)", "Client.current().close()"),
        (
            "with Client(cluster) as c: c.publish_dataset(a=c.submit(abs, 1))\n"
            "address = cluster.scheduler_address; del c",
            "with Client(address) as c: c.unpublish_dataset('a')",
        ),
    ],
)
def test_a_pool_stays_open_while_anything_leads_to_it(notebook, keep, let_go):
    notebook(f"cluster = SlurmCluster({LOCAL})\n{keep}\ndel cluster")
    assert not is_abandoned(notebook.made[0])
    assert notebook.are_open() == [True]
    notebook(let_go)
    eventually(lambda: notebook.are_open() == [False])
