"""No allocation outlives its driver, however the driver ends; a busy driver keeps its nodes."""

import contextlib
import signal
import time

import psutil
import pytest
from docker_slurm import NODES, as_root, processes_of_user
from support import eventually, live_jobs, queue, sh, start_driver

# One job runs on the node that Slurm does not clean up, with a task that has left a daemon there.
DRIVER = """
    import os, subprocess, sys, time
    from dask_slurmpool import SlurmCluster

    cluster = SlurmCluster(cores=8, processes=1, memory="1GiB", exclusive=True, {arguments})
    cluster.scale({workers})
    client = cluster.get_client()
    client.submit(lambda: subprocess.Popen(["setsid", "-f", "sleep", "999"]).wait()).result()
    busy = client.submit(time.sleep, 999)
    data = client.scatter("precious")
    while len([p for p in cluster.ledger.pending if p.job_id]) < ({workers} - 1) // 2:
        time.sleep(0.05)
    print("ready")
    for line in sys.stdin:
        exec(line)
"""


@pytest.fixture
def drive(occupy):
    theirs = occupy(*NODES[:3])
    drivers = []

    def drive(arguments="", workers=3):
        drivers.append(start_driver(DRIVER.format(arguments=arguments, workers=workers)))
        assert [job.state for job in ours()].count("RUNNING") == 1
        return drivers[-1]

    def ours():
        return [job for job in queue() if job.id not in theirs]

    drive.ours, drive.theirs = ours, theirs
    yield drive
    for driver in drivers:
        driver.kill()
        driver.communicate()


def say(driver, line):
    driver.stdin.write(line + "\n")
    driver.stdin.flush()


def all_gone(drive, seconds):
    eventually(lambda: not drive.ours() and not processes_of_user("node07"), seconds, drive.ours)
    assert sorted(job.id for job in live_jobs()) == sorted(drive.theirs)


def login_processes(word):
    return [p for p in psutil.process_iter(["cmdline"]) if word in str(p.info["cmdline"])]


@pytest.mark.parametrize(
    "ending",
    ["cluster.close()", "sys.exit()", "1 / 0", signal.SIGINT, signal.SIGTERM, signal.SIGKILL],
    ids=str,
)
def test_running_and_pending_jobs_and_remote_processes_end_with_the_driver(drive, ending):
    driver = drive()
    assert sorted(job.state for job in drive.ours()) == ["PENDING", "RUNNING"]
    name = drive.ours()[0].name
    say(driver, ending) if isinstance(ending, str) else driver.send_signal(ending)
    all_gone(drive, 10)
    eventually(lambda: not login_processes(name), 10)


@pytest.mark.parametrize("submit", ["salloc", "sbatch"])
def test_with_all_its_children_killed_too_jobs_end_themselves(drive, submit):
    driver = drive(f"submit={submit!r}")
    (pending,) = (job for job in drive.ours() if job.state == "PENDING")
    family = psutil.Process(driver.pid).children(recursive=True)
    watchdog = [p for p in login_processes(pending.name) if p not in family]
    # Children first and slowly: the order that gives srun most time to take the lease with it.
    driver.send_signal(signal.SIGSTOP)
    for process in (*watchdog, *family):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
            time.sleep(0.1)
    driver.kill()
    all_gone(drive, 60)  # the pending job gets the node that the running one gave up
    assert "Unknown" not in sh("sacct", "-nXj", pending.id, "-o", "start")


def test_a_forked_child_does_not_keep_the_lease(drive):
    driver = drive()
    say(driver, "print(os.fork() or time.sleep(999))")
    child = psutil.Process(int(driver.stdout.readline()))
    try:
        driver.kill()
        all_gone(drive, 10)
        assert child.is_running()
    finally:
        child.kill()


@pytest.mark.parametrize("submit", ["salloc", "sbatch"])
def test_a_job_ends_itself_when_the_drivers_host_vanishes(drive, submit):
    driver = drive(f"lease_timeout=10, submit={submit!r}", workers=1)
    as_root("login", "rig-link down")
    try:
        listing = "squeue --noheader --nodelist=node07 --states=RUNNING"
        eventually(lambda: not as_root("controller", listing), 10)
        eventually(lambda: not any("agent" in line for line in processes_of_user("node07")), 10)
        driver.kill()
    finally:
        as_root("login", "rig-link up")
    all_gone(drive, 60)


@pytest.mark.parametrize("seconds", [45, pytest.param(610, marks=pytest.mark.long)])
@pytest.mark.timeout(800)
def test_a_stopped_driver_keeps_its_nodes_its_workers_and_their_data(drive, seconds, monkeypatch):
    monkeypatch.setenv("DASK_DISTRIBUTED__SCHEDULER__WORKER_TTL", "15s")
    driver = drive("lease_timeout=10", workers=2)
    # Workers go on writing to a scheduler that does not read.
    chatter = "lambda: [shout('x' * 10**5) or time.sleep(0.05) for _ in range(400)]"
    say(driver, "from distributed import print as shout")
    say(driver, "cluster.wait_for_workers(2); client.unsubscribe_topic('print')")
    say(driver, f"noise = client.submit({chatter}); print(sorted(client.nthreads()))")
    workers, jobs = driver.stdout.readline(), drive.ours()
    driver.send_signal(signal.SIGSTOP)
    time.sleep(seconds)  # the passing of time is what is tested
    driver.send_signal(signal.SIGCONT)
    say(driver, "noise.result(); print(client.submit(str.upper, data).result())")
    assert driver.stdout.readline() == "PRECIOUS\n"
    say(driver, "print(sorted(client.nthreads()))")
    assert driver.stdout.readline() == workers
    assert drive.ours() == jobs
