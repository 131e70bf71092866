"""A server in a process or a job of its own: where it runs, who can reach it, and how it ends."""

import os
import shlex
import signal
import subprocess
import sys
import time
import urllib.request

import pytest
from distributed.core import Status
from docker_slurm import (
    NODES,
    as_root,
    processes_of_user,
    qos_limit,
    run_on,
    site_policy,
    submissions_only_from_login,
)
from support import cli, eventually, has_ended, live_jobs, queue, running, sh, start_driver

from dask_slurmpool import JobRefusedError, SlurmCluster, SlurmPoolError
from dask_slurmpool.remote import records

SMALL = {"cores": 1, "memory": "1GiB", "scheduler_options": {"dashboard_address": None}}
LASTING = {"name": "era5", "shutdown_on_close": False}


def on(host, source):
    process = run_on(host, [sys.executable, "-c", source], stdout=subprocess.PIPE, text=True)
    output = process.communicate()[0]
    assert process.returncode == 0
    return output.strip()


def server_job():
    [job] = [job for job in live_jobs() if job.name.endswith("-server")]
    return job


def test_a_lasting_pool_outlives_a_logout_recovers_and_is_attached_to_from_another_host():
    on(
        "login",
        "from dask_slurmpool import SlurmCluster\n"
        f"client = SlurmCluster(n_workers=1, **{SMALL | LASTING!r}).get_client()\n"
        "client.publish_dataset(answer=client.submit(abs, -42))",
    )
    [job] = eventually(lambda: [job for job in live_jobs() if job.state == "RUNNING"])
    sh("scancel", job.id)
    eventually(lambda: (jobs := cli("status", "era5")["jobs"]) and job.id not in jobs, 60)
    attach = (
        "from dask_slurmpool import SlurmCluster\n"
        "print(SlurmCluster.from_name('era5').get_client().get_dataset('answer').result())"
    )
    assert on("hub", attach) == "42"

    # Another user has a home folder of their own, and cannot borrow this one.
    record = records.read("era5")
    for home in ("/home/other", "/home/user"):
        as_other = f"runuser -u other -- env HOME={home} {sys.executable}"
        for words in ("status era5", "scale era5 0", "stop era5 --delete"):
            with pytest.raises(RuntimeError, match=r"no pool named|Permission denied"):
                as_root("login", f"{as_other} -m dask_slurmpool {words}")
    sh("chmod", "755", "/home/user")
    try:
        for path in (record.file, record.folder / "start.pickle", record.folder / "server.log"):
            with pytest.raises(RuntimeError, match="Permission denied"):
                as_root("login", f"runuser -u other -- cat {path}")
    finally:
        sh("chmod", "700", "/home/user")
    with pytest.raises(RuntimeError, match=r"certificate verify failed"):
        arguments = f"'tls://login:{record.port}', security=Security.temporary(), timeout=1"
        client = f"from distributed import *; Client({arguments})"
        as_root("login", f"runuser -u other -- {sys.executable} -c {shlex.quote(client)}")
    assert cli("status", "era5")["kinds"]["default"]["wanted"] == 1

    # From another host, `stop` ends a server that hangs.
    os.kill(record.pid, signal.SIGSTOP)
    on("node07", "from dask_slurmpool.cli import main; main(['stop', 'era5'])")
    eventually(lambda: has_ended(record.pid) and not live_jobs(), 10, live_jobs)
    assert cli("list") == []


@pytest.mark.parametrize("server", ["login", "job"])
def test_a_killed_server_leaves_no_job_running_or_queued(server, make):
    cluster, client = make(server=server, cores=16, processes=1, exclusive=True, lease_timeout=10)
    cluster.scale(5)
    assert client.submit(abs, -1).result() == 1
    eventually(lambda: any(job.state == "PENDING" for job in queue()))
    [pool] = cli("list")
    as_root(pool["host"], f"kill -KILL {pool['pid']}")

    def left():
        of_pool = [line for line in processes_of_user("login") if pool["job_name"] in line]
        return live_jobs() or of_pool or any(map(processes_of_user, NODES))

    eventually(lambda: not left(), 10, left)
    with pytest.raises(SlurmPoolError, match=r"The cluster is closed\. The server .* has gone"):
        cluster.scale(1)
    assert cli("list") == []


def test_a_server_in_a_job_is_small_and_shares_its_node(make):
    with site_policy("no_mem"):
        cluster, client = make(server="job", queue="whole", interface="ib0", scheduler_options={})
    shown = sh("scontrol", "show", "job", (job := server_job()).id)
    assert all(part in shown for part in ("Partition=shared", "NumCPUs=1 ", "TimeLimit=1-00:00:00"))
    assert cli("status", cluster.name)["host"] == job.nodes
    cluster.scale(2)
    cluster.wait_for_workers(2, timeout=90)
    assert client.submit(sum, client.map(abs, range(-5, 0))).result() == 15
    with urllib.request.urlopen(cluster.dashboard_link.replace("status", "pool")) as page:
        assert cluster.ledger.nodes[0].name in page.read().decode()
    assert len(running(cluster)) == 2


def test_a_site_that_takes_no_submissions_from_nodes_is_told_to_use_the_login_host():
    with (
        submissions_only_from_login(),
        pytest.raises(JobRefusedError, match=r"(?s)from compute nodes.*Use server='login'"),
    ):
        SlurmCluster(server="job", **SMALL)
    with pytest.raises(JobRefusedError, match=r"(?s)refused the server's job.*Invalid account"):
        SlurmCluster(server="job", account="nosuch", **SMALL)
    assert cli("list") == []


@pytest.mark.long
def test_a_server_takes_the_workers_walltime_where_a_day_is_refused(make):
    with qos_limit("normal", "MaxWall", "01:00:00"):
        make(server="job")
        assert "TimeLimit=00:30:00" in sh("scontrol", "show", "job", server_job().id)


def test_a_driver_that_is_killed_while_its_server_is_queued_leaves_no_job():
    arguments = SMALL | LASTING | {"server": "job", "server_directives": ["--begin=now+600"]}
    with start_driver(f"""
        import logging, sys
        from dask_slurmpool import SlurmCluster
        logging.basicConfig(stream=sys.stdout)
        SlurmCluster(**{arguments!r})
    """) as driver:
        assert "The server's job is waiting for Slurm: BeginTime" in driver.first_line
        assert [pool["state"] for pool in cli("list")] == ["starting"]
        driver.kill()
    eventually(lambda: not live_jobs(), 10, live_jobs)
    assert [pool["state"] for pool in cli("list")] == ["dead"]


@pytest.mark.parametrize("lasting", [True, pytest.param(False, marks=pytest.mark.long)])
def test_a_server_at_its_walltime_leaves_its_datasets_and_no_job(lasting, said):
    arguments = SMALL | {"name": "era5", "shutdown_on_close": not lasting, "n_workers": 2}
    with (
        SlurmCluster(server="job", server_directives=["--time=1"], **arguments) as cluster,
        cluster.get_client() as client,
    ):
        squares = client.map(lambda n: n * n, range(20))
        client.publish_dataset(squares=squares, slow=client.submit(time.sleep, 999))
        job = server_job()
        eventually(lambda: cluster.status == Status.closed, 60)
    assert "near its walltime. Not saved: slow (only 0 of its 1 parts" in said[-1]
    eventually(lambda: not queue(), what=queue)
    eventually(lambda: sh("sacct", "-nXj", job.id, "-o", "state") == "COMPLETED")
    with (
        SlurmCluster(server="login", **arguments | {"n_workers": 0}) as cluster,
        cluster.get_client() as client,
    ):
        assert sum(client.gather(client.get_dataset("squares"))) == 2470
        cluster.shutdown()


@pytest.mark.long
def test_a_server_whose_job_is_cancelled_saves_what_its_workers_hold():
    arguments = SMALL | LASTING | {"server": "job", "n_workers": 1}
    with SlurmCluster(**arguments) as cluster, cluster.get_client() as client:
        client.publish_dataset(answer=(answer := client.submit(abs, -42)))
        answer.result()
    sh("scancel", server_job().id)
    eventually(lambda: not queue(), what=queue)
    assert cli("status", "era5")["saved"] == ["answer"]
    with SlurmCluster.from_name("era5") as cluster, cluster.get_client() as client:
        assert client.get_dataset("answer").result() == 42


@pytest.mark.long
@pytest.mark.timeout(400)
def test_a_lasting_pool_waits_for_its_queued_job_and_renews_it_with_no_client(occupy):
    theirs = occupy(*NODES)
    arguments = SMALL | LASTING | {"walltime": "1", "no_client_timeout": 5}
    with SlurmCluster(**arguments) as cluster, cluster.get_client() as client:
        cluster.adapt(maximum=1)
        step = 0
        for _ in range(30):
            step = client.submit(lambda n: time.sleep(3) or n + 1, step)
        client.publish_dataset(steps=step)
    time.sleep(10)  # the passing of time is what is tested
    assert cli("status", "era5")["queued"]
    sh("scancel", *theirs)
    eventually(lambda: records.read("era5").phase == "ended", 300)
    assert cli("logs", "era5")["server"].count(" holds ") >= 2
    assert not live_jobs()
    with SlurmCluster.from_name("era5") as cluster, cluster.get_client() as client:
        assert client.get_dataset("steps").result() == 30
