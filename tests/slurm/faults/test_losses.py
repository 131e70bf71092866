"""Lost allocations, nodes, agents and workers are replaced, and the right task is blamed."""

import contextlib
import os
import shlex
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import dask
import psutil
import pytest
from distributed import Event, KilledWorker, get_worker, wait
from docker_slurm import as_root, controller_down, link_down, power_off, processes_of_user
from support import eventually, live_jobs, nodes, queue, running, sh, told

from dask_slurmpool import SlurmPoolError


def slow_square(number):
    time.sleep(0.25)
    return number**2


@pytest.fixture
def strict(make):
    """Makes a cluster where one mark is enough to fail a task."""

    def strict(**arguments):
        with dask.config.set({"distributed.scheduler.allowed-failures": 0}):
            cluster, client = make(n_workers=4, **{"exclusive": True, **arguments})
        cluster.wait_for_workers(4)
        return cluster, client

    return strict


def work(client):
    """Work that is under way, and cannot end until `finish`."""
    gate = client.submit(lambda: Event("finish").wait(), pure=False)
    squares = client.map(slow_square, range(40), pure=False)
    wait(squares, return_when="FIRST_COMPLETED")
    return client.submit(lambda _, values: sum(values), gate, squares)


def finish(total):
    Event("finish").set()
    assert total.result() == sum(number**2 for number in range(40))


def replaced(cluster, before, seconds):
    eventually(lambda: len(running(cluster) - before) == 4, seconds, lambda: cluster.ledger)


@pytest.mark.parametrize("submit", ["salloc", "sbatch"])
@pytest.mark.parametrize("node", ["node01", "node07"])
def test_a_job_that_is_cancelled_from_outside_is_replaced(strict, node, submit):
    cluster, client = strict(
        exclusive="auto" if submit == "sbatch" else True,
        submit=submit,
        job_extra_directives=[f"--nodelist={node}"],
    )
    total, before = work(client), running(cluster)
    sh("scancel", live_jobs()[0].id)
    replaced(cluster, before, 20)
    finish(total)
    assert told(cluster, "was preempted or cancelled")
    assert not told(cluster, "Dask recomputes results"), cluster.ledger.events
    assert not told(cluster, "Using srun")


def test_many_preemptions_in_a_row_trip_no_limit(strict):
    cluster, client = strict()
    total = work(client)
    for _ in range(5):
        before, (node,) = running(cluster), nodes(cluster)
        sh("srun", "--partition=urgent", "--exclusive", f"--nodelist={node}", "true")
        replaced(cluster, before, 20)
    finish(total)


def test_a_suspended_job_is_replaced(strict):
    cluster, client = strict()
    total, before = work(client), running(cluster)
    as_root("controller", f"scontrol suspend {live_jobs()[0].id}")
    replaced(cluster, before, 60)
    finish(total)


@pytest.mark.parametrize("fault", [link_down, pytest.param(power_off, marks=pytest.mark.long)])
def test_a_node_that_falls_silent_is_replaced(strict, fault):
    cluster, client = strict()
    total, before, (node,) = work(client), running(cluster), nodes(cluster)
    with fault(node):
        replaced(cluster, before, 60)
        finish(total)
        assert node not in nodes(cluster)
        assert told(cluster, f"Lost {node}")


@pytest.mark.parametrize("half", ["Nannies", "forking"])
def test_a_killed_agent_is_replaced_and_leaves_no_process(strict, half):
    cluster, client = strict(job_extra_directives=["--nodelist=node07"])
    total, before, jobs = work(client), running(cluster), live_jobs()
    # The spare process is forked a moment after the four workers.
    eventually(lambda: 5 in client.run(lambda: len(psutil.Process().parent().children())).values())
    processes = processes_of_user("node07")
    pids = client.run(os.getpid, nanny=True) if half == "Nannies" else client.run(os.getppid)
    as_root("node07", f"kill -KILL {next(iter(pids.values()))}")
    replaced(cluster, before, 20)
    finish(total)
    assert live_jobs() == jobs
    now = partial(processes_of_user, "node07")
    eventually(lambda: len(now()) == len(processes), what=lambda: (processes, now()))


@pytest.mark.parametrize("nanny", [True, False])
def test_only_the_task_that_kills_its_worker_is_blamed(make, nanny):
    with dask.config.set({"distributed.scheduler.allowed-failures": 2}):
        cluster, client = make(n_workers=1, nanny=nanny)

    def killer():
        print("my last words")
        get_worker().loop.add_callback(os.kill, os.getpid(), signal.SIGKILL)
        time.sleep(60)

    on_kind = {"resources": {"default": 1}}  # so all are given to the worker at once
    guilty = client.submit(killer, priority=1, **on_kind)
    innocent = client.map(abs, range(10), **on_kind)
    with pytest.raises(KilledWorker, match="on 3 different workers"):
        guilty.result()
    assert client.gather(innocent) == list(range(10))
    logs = eventually(
        lambda: (text := "".join(cluster.get_logs().values())).count("signal 9") == 3 and text
    )
    assert logs.count("my last words") == 3


@pytest.mark.long
def test_while_the_controller_is_down_nothing_is_torn_down_or_doubled(strict):
    cluster, client = strict()
    total, before, jobs = work(client), running(cluster), live_jobs()
    with controller_down():
        began = cluster.ledger.now
        cluster.scale(17)
        cluster.wait_for_workers(16)
        finish(total)
        eventually(lambda: cluster.ledger.now > began + 60, 70)
        assert running(cluster) > before
    cluster.wait_for_workers(17, timeout=90)
    assert running(cluster) > before
    assert len(queue()) == 2
    assert jobs[0] in queue()


def test_each_loss_is_reported(make):
    cluster, client = make(n_workers=1, park_directory=False)
    held = client.map(abs, [-1, -2])
    for number in range(1, 5):
        wait(client.submit(sum, held, pure=False))
        eventually(lambda: sum(map(len, client.has_what().values())) == 2)
        (job,) = live_jobs()
        sh("scancel", job.id)
        text = f"Job {job.id} ended while its workers held 2 results ('abs-"
        eventually(partial(told, cluster, text), what=lambda: cluster.ledger)
        assert sum("held 2 results" in entry.text for entry in cluster.ledger.events) == number


@pytest.mark.parametrize("half", ["Nannies", "forking"])
def test_a_task_that_kills_its_agent_fails_and_its_neighbours_finish(make, half, folder):
    cluster, client = make(n_workers=4)

    def killer():
        with (folder / "runs").open("a") as runs:
            runs.write("x")
        forking = psutil.Process().parent()
        (forking if half == "forking" else forking.parent()).kill()
        time.sleep(60)

    neighbours = client.map(lambda number: Event("go").wait() and number, range(3), priority=1)
    with pytest.raises(SlurmPoolError, match=r"The agent on node\d+ ended while task 'killer-"):
        client.submit(killer).result()
    Event("go").set()
    assert client.gather(neighbours) == [0, 1, 2]
    assert 4 <= len((folder / "runs").read_text()) <= 7
    assert told(cluster, "ended, with 4 workers")


def hog(seconds):
    """The kernel picks the agent, as it may where workers share their pages with it."""
    Path(f"/proc/{os.getppid()}/oom_score_adj").write_text("1000")
    program = f"import time; b = b'x' * 2**31; time.sleep({seconds})"
    status = subprocess.run([sys.executable, "-c", program]).returncode
    time.sleep(seconds)
    return status


@pytest.mark.long
@pytest.mark.timeout(400)
@pytest.mark.parametrize("submit", ["salloc", "sbatch"])
def test_a_task_that_runs_its_job_out_of_memory_fails_where_only_the_kernel_limits_it(make, submit):
    with dask.config.set({"distributed.worker.memory.terminate": False}):
        _, client = make(n_workers=1, exclusive=False, submit=submit)
    with pytest.raises(SlurmPoolError, match="more memory than the whole job has"):
        client.submit(hog, 60).result()
    assert client.submit(abs, -1).result() == 1


@pytest.mark.long
@pytest.mark.parametrize("submit", ["salloc", "sbatch"])
def test_a_task_that_would_run_its_job_out_of_memory_finishes_in_a_larger_one(make, submit):
    cluster, client = make(n_workers=1, exclusive=False, submit=submit)
    assert client.submit(hog, 2).result() == 0
    assert told(cluster, "A task needs more than the 1.00 GiB")


def test_a_worker_that_is_stuck_starting_is_replaced_alone(make):
    hang = (
        "import time\ndef dask_setup(worker):\n    worker.name == 'default-2' and time.sleep(999)"
    )
    cluster, _ = make(
        n_workers=3, start_timeout=8, worker_extra_args=["--preload", shlex.quote(hang)]
    )
    cluster.wait_for_workers(3, timeout=60)
    assert running(cluster) == {"default-1", "default-3", "default-4"}


@pytest.mark.long
@pytest.mark.timeout(600)
@pytest.mark.parametrize("options", [{}, {"resources": {"default": 1}}], ids=["queued", "assigned"])
def test_of_many_tasks_only_those_that_kill_agents_fail(make, options):
    _, client = make(n_workers=4)

    def sweep(number):
        time.sleep(0.2)
        if number % 5 == 4:
            psutil.Process().parent().kill()
            time.sleep(60)

    healthy = client.map(lambda _: Event("go").wait(), range(2), priority=1, **options)
    tasks = client.map(sweep, range(20), **options)
    eventually(lambda: all(task.done() for task in tasks), 500)
    assert [n for n, task in enumerate(tasks) if task.status == "error"] == [4, 9, 14, 19]
    Event("go").set()
    assert client.gather(healthy) == [True, True]


@pytest.mark.parametrize("submit", ["salloc", pytest.param("sbatch", marks=pytest.mark.long)])
def test_a_task_that_kills_its_jobs_lease_too_fails(make, submit):
    _, client = make(n_workers=1, submit=submit, launcher="srun")

    def kill_every_python():
        job = f"/job_{os.environ['SLURM_JOB_ID']}/"
        for process in psutil.process_iter(["name"]):
            with contextlib.suppress(OSError, psutil.Error):
                ours = job in Path(f"/proc/{process.pid}/cgroup").read_text()
                if ours and "python" in process.info["name"] and process.pid != os.getpid():
                    process.kill()
        time.sleep(60)

    with pytest.raises(SlurmPoolError, match=r"Job \d+ failed while task 'kill_every_python"):
        client.submit(kill_every_python).result()
