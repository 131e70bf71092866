"""Work outlasts walltimes; a forgotten pool does not."""

import ctypes
import time

import dask
import pytest
from distributed import get_worker, wait
from docker_slurm import NODES, as_root
from support import eventually, live_jobs, queue, running, sh, told

from dask_slurmpool import NoRoomError


def jobs_ever(cluster):
    return sh("squeue", "-h", "--states=all", f"--name={cluster.job_name}", "-o", "%T").split()


@pytest.mark.timeout(300)
def test_work_outlasts_several_walltimes_and_every_task_runs_once(make):
    with dask.config.set({"distributed.scheduler.allowed-failures": 0}):
        cluster, client = make(n_workers=2, walltime="1:00", max_nodes=1)
    cluster.wait_for_workers(2)
    scattered = client.scatter({"key": "value"})

    def task(number):
        get_worker().log_event("began", number)
        time.sleep(5)

    wait(client.map(task, range(52)))
    assert sorted(number for _, number in client.get_events("began")) == list(range(52))
    assert client.gather(scattered) == {"key": "value"}
    assert len(jobs_ever(cluster)) >= 3
    assert "TIMEOUT" not in jobs_ever(cluster)


def test_unused_pools_are_not_renewed_and_one_that_cannot_park_says_what_was_lost(make, occupy):
    """Three pools at once, since each has a minute to wait."""
    (spare,) = occupy(NODES[3])
    forgotten, forgotten_client = make(n_workers=8, walltime="1:00", exclusive=True)
    unrenewed, unrenewed_client = make(n_workers=1, walltime="1:00", renew=False, exclusive=True)
    forgotten.wait_for_workers(8)
    unrenewed.wait_for_workers(1)
    (free,) = set(NODES) - {job.nodes for job in queue()}
    # Its successor can have only the node that it holds itself.
    stranded, client = make(
        n_workers=1,
        walltime="1:00",
        exclusive=True,
        park_directory=False,
        job_extra_directives=[f"-w {free}"],
    )
    stranded.wait_for_workers(1)
    scattered, computed = client.scatter("gone"), client.submit(str.upper, "again")
    busy = client.map(lambda _: time.sleep(1), range(70))
    endless = unrenewed_client.submit(time.sleep, 999)

    eventually(lambda: not forgotten.ledger.allocations, 70)
    assert told(forgotten, "No task has run for a quarter of the walltime")
    with pytest.raises(NoRoomError, match="not renewed"):
        endless.result(timeout=30)
    assert len(jobs_ever(forgotten)) == len(jobs_ever(unrenewed)) == 1

    eventually(lambda: told(stranded, "1 scattered value"))
    assert computed.result() == "AGAIN"
    assert scattered.status == "cancelled"
    assert not any(task.status == "error" for task in busy)

    assert forgotten_client.submit(abs, -1).result() == 1
    forgotten.wait_for_workers(8)
    assert spare in [job.id for job in live_jobs()]


def test_the_real_end_is_followed_when_it_moves(make):
    cluster, client = make(n_workers=1, walltime="10:00", renew_margin="2m")
    scattered, before = client.scatter("kept"), running(cluster)
    busy = client.map(lambda _: time.sleep(0.2), range(1000))
    (first,) = live_jobs()
    as_root("controller", f"scontrol update job={first.id} timelimit=2")
    eventually(lambda: first.id not in [job.id for job in live_jobs()], 60)
    assert running(cluster) != before
    assert scattered.result() == "kept"
    assert not all(task.done() for task in busy)


@pytest.mark.long
@pytest.mark.timeout(400)
def test_a_task_that_holds_the_gil_past_the_walltime_fails_after_three(make, folder):
    _, client = make(n_workers=1, walltime="1:00")

    def hold_the_gil():
        with (folder / "runs").open("a") as runs:
            runs.write("x")
        ctypes.PyDLL(None).sleep(999)

    with pytest.raises(NoRoomError, match=r"3 times\. Raise `walltime`"):
        client.submit(hold_the_gil).result()
    assert (folder / "runs").read_text() == "xxx"
