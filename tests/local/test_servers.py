"""`SlurmCluster` does the same with its server in the driver and in a process of its own.

`pytest --server=login` runs every other test of a pool that way too.
"""

import os
import signal
import sys
import threading
import urllib.request

import dask.array as da
import pytest
from distributed import Client, Scheduler
from distributed.core import Status
from support import eventually, has_ended, running

from dask_slurmpool import NoRoomError, SettingsError, SlurmCluster, SlurmPoolError, WorkerKind

SMALL = {"cores": 1, "memory": "512MiB"}
LOCAL = {"site": "local", "scheduler_options": {"dashboard_address": None}, **SMALL}


@pytest.fixture(params=["driver", "login"])
def server(request, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    yield request.param
    assert not list(tmp_path.glob("**/dask-slurmpool/*/*"))


def test_kinds_scaling_errors_and_views(server, make, said, tmp_path, monkeypatch):
    (tmp_path / "my_module.py").write_text("def negate(x): return -x")
    cluster, client = make(site="local", server=server, scheduler_options={}, kinds={"a": SMALL})
    assert (client.run_on_scheduler(os.getpid) == os.getpid()) == (server == "driver")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("SET_LATE", "yes")

    cluster.add_kind("b", WorkerKind(**SMALL, env={"KIND": "b"}))
    cluster.add_kind("huge", {"cores": 1, "memory": "100TiB"})
    with pytest.raises(SettingsError, match="There is a kind 'b' already"):
        cluster.add_kind("b", SMALL)
    with pytest.raises(SettingsError, match="Kind 'c' has no field 'core'"):
        cluster.add_kind("c", {"core": 1})
    cluster.scale(1)
    adaptation = cluster.adapt(kind="b", maximum=1)
    cluster.wait_for_workers(1)
    assert client.submit(__import__("my_module").negate, 1).result() == -1
    del sys.modules["my_module"]
    assert client.submit(os.getenv, "SET_LATE").result() == "yes"
    with cluster.on("b"):
        ran_on_b = da.ones(4, chunks=2).map_blocks(lambda x: x * ("KIND" in os.environ))
    assert ran_on_b.sum().compute() == 4
    with Client(cluster.scheduler_address, set_as_default=False) as by_address:
        assert by_address.submit(abs, -1).result() == 1

    assert "localhost  job 1" in str(cluster.ledger)
    assert "1 a" in cluster._repr_html_()
    assert running(cluster, "a") <= cluster.observed
    assert "hold_lease" in cluster.job_script("b")
    assert "Job 1 holds localhost" in cluster.get_logs()["Cluster"]
    assert said.count("Job 1 holds localhost.") == 1
    with urllib.request.urlopen(cluster.dashboard_link.replace("status", "pool")) as page:
        assert b"localhost" in page.read()

    adaptation.stop()
    cluster.scale(1, kind="huge")
    with pytest.raises(NoRoomError, match="which no node has"):
        cluster.wait_for_workers(1, kind="huge")
    assert not cluster.ledger.kinds["b"].adaptive
    client.close()
    cluster.close()
    assert "Job 1 holds localhost" in cluster.get_logs()["Cluster"]
    assert not cluster.ledger.nodes
    assert cluster.ledger.node_seconds > 0
    assert "Core-hours" in str(cluster.report())
    with pytest.raises(SlurmPoolError, match="The cluster is closed"):
        cluster.scale(1)


async def test_asynchronous(server):
    async with (
        SlurmCluster(asynchronous=True, server=server, **LOCAL) as cluster,
        Client(cluster, asynchronous=True) as client,
    ):
        await cluster.scale(1)
        await cluster.wait_for_workers(1)
        assert await client.submit(abs, -1) == 1
    assert cluster.status == Status.closed


def test_the_cluster_closes_with_its_scheduler(server, make):
    cluster, _ = make(site="local", server=server)
    Client(cluster.scheduler_address, set_as_default=False).shutdown()
    eventually(lambda: cluster.status == Status.closed)


def test_an_error_of_the_servers_start_is_raised_by_the_constructor(server):
    with pytest.raises(SettingsError, match="names the interface 'nosuch'"):
        SlurmCluster(**LOCAL | {"scheduler_options": {"interface": "nosuch"}}, server=server)


class Unloadable:
    def __reduce__(self):
        return int, ("no number",)

    def __call__(self, **options):
        return Scheduler(**options)


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ({"scheduler_options": {"plugins": [threading.Lock()]}}, "scheduler_options"),
        ({"scheduler_cls": Unloadable()}, "scheduler_cls"),
    ],
)
def test_an_argument_that_cannot_cross_is_refused_by_name(arguments, name, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.raises(SettingsError, match=f"^{name} cannot be sent to a server in another"):
        SlurmCluster(**LOCAL | arguments, server="login")


@pytest.mark.long
def test_closing_kills_a_server_that_hangs(make, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    cluster, client = make(site="local", server="login", n_workers=1)
    pids = client.run_on_scheduler(os.getpid), client.submit(os.getpid).result()
    client.close()
    os.kill(pids[0], signal.SIGSTOP)
    cluster.close()
    eventually(lambda: all(map(has_ended, pids)))


def test_a_home_that_cannot_be_written_is_named(monkeypatch):
    monkeypatch.setenv("HOME", "/proc/nowhere")
    with pytest.raises(SettingsError, match=r"record cannot be written: .*/proc/nowhere"):
        SlurmCluster(**LOCAL, server="login")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"shutdown_on_close": False}, "give a `name`"),
        ({"shutdown_on_close": False, "name": "a", "server": "driver"}, "ends with the driver"),
        ({"shutdown_on_close": False, "name": "a\nb"}, "give one line of text"),
        ({"shutdown_on_close": False, "name": "é" * 50}, "give a shorter name"),
        ({"server": "job"}, "needs Slurm's commands"),
        ({"server": "logon"}, "Did you mean 'login'"),
        ({"no_client_timeout": 0}, "no_client_timeout=0: give a duration"),
    ],
)
def test_settings_that_cannot_work_are_refused(arguments, words):
    with pytest.raises(SettingsError, match=words):
        SlurmCluster(**LOCAL | arguments)
