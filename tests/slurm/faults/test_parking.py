"""Finished work outlasts the gaps between allocations, and work that cannot says so."""

import os
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pytest
import xarray as xr
from distributed import Event, get_worker, wait
from docker_slurm import as_root, grace_time, mounted
from support import IMAGES, empty, eventually, live_jobs, nodes, running, sh, told

from dask_slurmpool import NoRoomError

# A job's successor cannot start until it has ended, as on a cluster that is full.
NO_SUCCESSOR = {"walltime": "1:00", "job_extra_directives": ["--dependency=singleton"]}
MIB = 2**20


def _logged():
    def logged(label, seconds=0, *inputs):
        """Returns one more than its inputs add up to. Nested, so that images get it whole."""
        get_worker().log_event("began", label)
        time.sleep(seconds)
        return 1 + sum(inputs)

    return logged


logged = _logged()


def began(client):
    return sorted(label for _, label in client.get_events("began"))


def jobs_ever(cluster):
    return sh("squeue", "-h", "--states=all", f"--name={cluster.job_name}", "-o", "%T").split()


def time_left(cluster):
    ledger = cluster.ledger
    return ledger.held[0].ends_at - ledger.now


def chain(client, steps, seconds):
    result = dask.delayed(logged)(0, seconds)
    for step in range(1, steps):
        result = dask.delayed(logged)(step, seconds, result)
    return client.compute(result)


def together(pools):
    """Each story has a walltime or more to wait for, on its own cluster and client."""
    with ThreadPoolExecutor(len(pools)) as threads:
        for story in [threads.submit(story, *pool) for story, pool in pools.items()]:
            story.result()


@pytest.mark.timeout(300)
def test_what_a_walltime_finds_in_memory_is_kept(make):
    def no_task_runs_twice_across_a_gap(cluster, client):
        scattered = client.scatter("kept")
        assert client.gather(client.map(logged, range(48), seconds=2.5)) == [1] * 48
        assert began(client) == list(range(48))
        assert scattered.result() == "kept"
        assert len(jobs_ever(cluster)) >= 2
        assert "TIMEOUT" not in jobs_ever(cluster)

    def an_idle_notebook_takes_no_second_job(cluster, client):
        cluster.adapt(maximum=2)
        results = client.map(logged, "ab")
        assert client.gather(results) == [1, 1]
        eventually(lambda: not cluster.ledger.allocations, 70)
        jobs = len(jobs_ever(cluster))
        assert client.gather(results) == [1, 1]
        assert (len(jobs_ever(cluster)), cluster.ledger.parked.results) == (jobs, 2)
        assert client.submit(sum, results).result() == 2
        assert began(client) == ["a", "b"]

    def a_result_that_cannot_be_saved_is_computed_again_only_when_it_is_wanted(cluster, client):
        cluster.adapt(maximum=1)
        wait(lock := client.submit(lambda: logged("lock") and threading.Lock()))
        eventually(lambda: told(cluster, "reached its walltime"), 80)
        eventually(lambda: told(cluster, "cannot be pickled") and not cluster.ledger.allocations)
        assert (lock.status, len(jobs_ever(cluster))) == ("finished", 1)
        assert client.submit(lambda lock: lock.locked(), lock).result() is False
        assert began(client) == ["lock", "lock"]

    def data_is_saved_beside_a_task_that_is_cut_off(cluster, client):
        scattered, finished = client.scatter("kept"), client.submit(logged, "once")
        wait(finished)
        endless = client.submit(time.sleep, 999)
        eventually(lambda: told(cluster, "reached its walltime"), 80)
        assert (scattered.result(), finished.result(), began(client)) == ("kept", 1, ["once"])
        assert not endless.done()

    def short_tasks_go_on_while_a_long_one_waits_for_the_next_job(cluster, client):
        def long(label):
            return logged(label, 16), os.environ["SLURM_JOB_ID"]

        def short(_):
            return time.sleep(0.5) or os.environ["SLURM_JOB_ID"]

        _, first = client.submit(long, "first").result()

        while (left := time_left(cluster)) > 24:
            assert client.submit(short, left).result() == first
        shorts = client.map(short, range(12))
        late = client.submit(long, "late", priority=1)
        assert set(client.gather(shorts)) == {first}
        assert late.result()[1] != first
        assert began(client) == ["first", "late"]

    def the_users_own_job_is_drained_like_any_other(cluster, client):
        scattered = client.scatter("kept")
        assert chain(client, 30, 2).result() == 30
        assert (scattered.result(), began(client)) == ("kept", list(range(30)))
        eventually(lambda: own not in [job.id for job in live_jobs()])

    own = sh("sbatch", "--parsable", "--time=1", "--mem=2G", "-o", "/dev/null", "--wrap=sleep 65")
    together(
        {
            no_task_runs_twice_across_a_gap: make(n_workers=2, **NO_SUCCESSOR),
            an_idle_notebook_takes_no_second_job: make(walltime="1:00"),
            a_result_that_cannot_be_saved_is_computed_again_only_when_it_is_wanted: make(
                walltime="1:00"
            ),
            data_is_saved_beside_a_task_that_is_cut_off: make(n_workers=1, walltime="1:00"),
            short_tasks_go_on_while_a_long_one_waits_for_the_next_job: make(
                n_workers=1, **NO_SUCCESSOR
            ),
            the_users_own_job_is_drained_like_any_other: make(
                n_workers=1, job_id=own, **NO_SUCCESSOR
            ),
        }
    )


def test_an_xarray_computation_gives_the_same_values_across_a_gap(make):
    cluster, _ = make(n_workers=2)
    values = da.random.default_rng(0).normal(size=(730, 20, 30), chunks=(73, 20, 30))
    time_axis = {"time": np.arange("2020-01-01", "2021-12-31", dtype="datetime64[D]")}
    dataset = xr.Dataset({"t": (("time", "y", "x"), values)}, time_axis).persist()

    def anomalies():
        months = dataset.groupby("time.month")
        return (months - months.mean()).std("time").compute()

    expected = anomalies()
    empty(cluster)
    assert cluster.ledger.parked.results == 10
    cluster.adapt(maximum=2)
    xr.testing.assert_identical(anomalies(), expected)


@pytest.mark.parametrize("why", ["the image lacks it", "it is the driver's own disk"])
def test_data_passes_through_the_server_where_workers_cannot_see_the_folder(make, tmp_path, why):
    image = {"image": f"{IMAGES}/worker.sif"} if "image" in why else {}
    cluster, client = make(n_workers=2, park_directory=tmp_path, **image)
    array = client.submit(np.arange, 10**7)
    wait([array, results := client.map(logged, range(10))])
    empty(cluster)
    assert told(cluster, f"cannot use {tmp_path}")
    cluster.scale(1)
    assert client.submit(np.sum, array).result() == sum(range(10**7))
    assert (client.submit(sum, results).result(), began(client)) == (10, list(range(10)))


def test_workers_keep_a_folder_that_the_drivers_host_lacks(make, folder):
    with mounted("login", folder, "ro"):
        cluster, client = make(n_workers=1, park_directory=folder / "parked", idle_timeout=0)
        scattered = client.scatter("kept")
        empty(cluster)
        assert Path(cluster.ledger.parked.folder).parent == folder / "parked"
        cluster.adapt(maximum=1)
        assert scattered.result(60) == "kept"  # for which a worker starts
        cluster.scale(1)
        cluster.wait_for_workers(1)
        cluster.close()
    assert not list((folder / "parked").iterdir())


def test_a_disk_is_never_filled(make, folder):
    with mounted("login", folder, "size=10m"):
        cluster, client = make(n_workers=1, park_directory=folder)
        scattered = client.scatter(os.urandom(MIB))
        results = client.map(lambda n: logged(n) and bytes([n]) * MIB, range(12))
        wait(results)
        empty(cluster)
        disk = os.statvfs(folder)
        assert 0.1 <= disk.f_bavail / disk.f_blocks < 0.25
        assert len(scattered.result()) == MIB
        assert told(cluster, "there is no room")
        lost = 12 - (cluster.ledger.parked.results - 1)
        cluster.scale(1)
        assert client.gather(results) == [bytes([n]) * MIB for n in range(12)]
        assert len(began(client)) == 12 + lost
        cluster.close()


def test_one_result_on_an_adaptive_gpu_worker_does_not_keep_its_node(make):
    gpu = {"cores": 1, "memory": "1GiB", "gpus": 1, "queue": "gpu", "image": f"{IMAGES}/other.sif"}
    cluster, client = make(kinds={"cpu": {"cores": 1, "memory": "1GiB"}, "gpu": gpu})
    cluster.adapt(kind="gpu")
    wait(result := client.submit(socket.gethostname, resources={"gpu": 1}))
    eventually(
        lambda: "results, parked in 10 min" in str(cluster.ledger), what=lambda: cluster.ledger
    )
    cluster.scale(1, kind="cpu")
    eventually(lambda: [worker.kind for worker in cluster.ledger.workers] == ["cpu"])
    eventually(lambda: len(cluster.ledger.held) == 1)
    assert "scale(1)" in str(cluster.ledger)
    assert client.submit(str.upper, result).result() in ("NODE02", "NODE03")


@pytest.mark.parametrize(
    ("grace", "way"),
    [
        (10, {"exclusive": True}),
        (10, {"submit": "sbatch", "launcher": "srun"}),
        (0, {"submit": "sbatch", "exclusive": True, "image": f"{IMAGES}/worker.sif"}),
    ],
    ids=["grace time", "grace time and sbatch", "no grace time"],
)
def test_a_preempted_job_uses_slurms_notice_to_save_its_data(make, grace, way):
    with grace_time("shared", grace):
        cluster, client = make(n_workers=2, **way)
        cluster.wait_for_workers(2)
        scattered, results = client.scatter(np.arange(10**6)), client.map(logged, range(8))
        wait(results)

        def program(first_job):
            get_worker().log_event("program", "began")
            subprocess.run(
                ["sleep", str(999 * (os.environ["SLURM_JOB_ID"] == first_job))], check=True
            )

        (job,) = live_jobs()
        unfinished = client.submit(program, job.id)
        eventually(lambda: client.get_events("program"))
        sh("srun", "--partition=urgent", "--exclusive", f"--nodelist={job.nodes}", "true")
        assert unfinished.result(60) is None
        assert client.submit(sum, results).result() == 8
        assert (scattered.result().sum(), began(client)) == (sum(range(10**6)), list(range(8)))
        assert told(cluster, "Its workers save what they can")


def test_workers_save_their_data_when_their_login_is_cut(make):
    cluster, client = make(n_workers=2, exclusive=True)
    scattered, (node,) = client.scatter("kept"), nodes(cluster)
    cluster.wait_for_workers(2)
    before = running(cluster)
    as_root(node, "kill $(pgrep --uid user ^sshd)")
    eventually(lambda: len(running(cluster) - before) == 2, what=lambda: cluster.ledger)
    assert client.submit(str.upper, scattered).result() == "KEPT"
    assert told(cluster, "was cut off")


def test_work_that_is_cancelled_again_and_again_fails_with_the_cause(make):
    cluster, client = make(n_workers=1)
    started = Event()
    task = client.submit(lambda: started.set() or time.sleep(999), key="hopeless")

    def is_executing():
        return any(worker.executing for worker in list(cluster.scheduler.workers.values()))

    for _ in range(10):
        assert not task.done()
        eventually(lambda: started.is_set() and is_executing())
        started.clear()
        sh("scancel", *(job.id for job in live_jobs()))
    with pytest.raises(NoRoomError, match=r"'hopeless' was lost with 10 allocations.*`queue`"):
        task.result(30)


@pytest.mark.long
@pytest.mark.timeout(900)
def test_work_that_is_longer_than_many_walltimes_finishes_or_says_why_not(make):
    def five_minutes_of_dependent_tasks_under_a_limit_of_one_job(cluster, client):
        assert chain(client, 60, 5).result() == 60
        assert began(client) == list(range(60))
        assert len(jobs_ever(cluster)) >= 6

    def the_same_with_parking_off(cluster, client):
        with pytest.raises(NoRoomError, match="could not be parked: park_directory=False"):
            chain(client, 60, 5).result()
        assert began(client).count(0) <= 5

    together(
        {
            five_minutes_of_dependent_tasks_under_a_limit_of_one_job: make(
                n_workers=1, walltime="1:00", account="limited"
            ),
            the_same_with_parking_off: make(n_workers=1, park_directory=False, **NO_SUCCESSOR),
        }
    )


@pytest.mark.long
@pytest.mark.timeout(500)
def test_a_shuffle_in_the_way_of_a_rollover_finishes_or_says_why_not(make):
    def shuffle(client, seconds):
        frame = dd.from_dict({"x": range(400)}, npartitions=40)
        slow = frame.map_partitions(lambda part: time.sleep(seconds) or part, meta=frame._meta)
        return client.compute(slow.shuffle("x", shuffle_method="p2p").map_partitions(len).sum())

    def no_walltime_is_enough(_, client):
        with pytest.raises(NoRoomError, match=r"3 allocations.*P2P shuffle.*Raise `walltime`"):
            shuffle(client, 3).result()

    def one_walltime_interrupts_it(cluster, client):
        assert shuffle(client, 0).result() == 400
        while time_left(cluster) > 16:
            wait(client.submit(time.sleep, 0.5, pure=False))
        assert shuffle(client, 0.4).result() == 400
        assert len(jobs_ever(cluster)) >= 2

    together(
        {
            no_walltime_is_enough: make(n_workers=1, walltime="1:00"),
            one_walltime_interrupts_it: make(n_workers=1, **NO_SUCCESSOR),
        }
    )
