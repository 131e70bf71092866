"""Outages of munge, of the network and of submissions cost no work and no data."""

import os
import shutil
import time

import psutil
import pytest
from distributed import Event, get_worker, wait, worker_client
from docker_slurm import as_root, driver_cut_off, munge_down, partition_drained, qos_limit
from support import eventually, live_jobs, queue, running, sh, told

long = pytest.mark.long


def step(number, value):
    get_worker().log_event("began", number)
    time.sleep(1)
    return value


def begun(client):
    return sorted(number for _, number in client.get_events("began"))


@pytest.mark.timeout(400)
@pytest.mark.parametrize(("seconds", "minutes"), [(13, 1), pytest.param(60, 3, marks=long)])
def test_a_computation_and_its_data_survive_an_outage_of_munge_at_a_renewal(make, seconds, minutes):
    cluster, client = make(n_workers=1, walltime=f"{minutes}:00", renew_margin=36 * minutes)
    cluster.wait_for_workers(1)
    (first,), scattered = cluster.ledger.held, client.scatter("precious")
    tasks = client.map(step, range(55 * minutes), value=scattered)
    renew_at = first.ends_at - 36 * minutes
    eventually(lambda: cluster.ledger.now > renew_at - 3, 90)
    with munge_down():
        eventually(lambda: cluster.ledger.now > renew_at + seconds, 90)
        assert "unge" in cluster.ledger.pending[0].reason
    assert set(client.gather(tasks)) == {"precious"}
    assert begun(client) == list(range(len(tasks)))
    eventually(lambda: first.job_id not in [job.id for job in live_jobs()], 60)
    assert scattered.result() == "precious"


@pytest.mark.timeout(400)
@pytest.mark.parametrize(
    ("seconds", "nodes", "launcher"),
    [
        (35, 1, "ssh"),
        pytest.param(20, 2, "ssh", marks=long),
        pytest.param(90, 1, "srun", marks=long),
        pytest.param(90, 2, "ssh", marks=long),
    ],
)
def test_a_computation_and_its_data_survive_a_cut_of_the_drivers_host(
    make, seconds, nodes, launcher
):
    cluster, client = make(cores=16, processes=1, n_workers=nodes, launcher=launcher)
    cluster.wait_for_workers(nodes)
    scattered, workers, jobs = client.scatter("precious"), set(client.nthreads()), live_jobs()
    tasks = client.map(step, range(100 * nodes), value=scattered)
    wait(tasks, return_when="FIRST_COMPLETED")
    with driver_cut_off():
        time.sleep(seconds)  # the passing of time is what is tested
    assert set(client.gather(tasks)) == {"precious"}
    assert client.submit(str.upper, scattered).result() == "PRECIOUS"
    assert begun(client) == list(range(len(tasks)))
    assert (set(client.nthreads()), live_jobs()) == (workers, jobs)
    assert told(cluster, "this host may have lost the network")
    cluster.scale(nodes + 1)
    cluster.wait_for_workers(nodes + 1, timeout=60)


def test_submissions_that_fail_for_no_known_reason_while_a_job_is_replaced(make, wrapper, folder):
    commands = {
        name: wrapper(
            name,
            f"[ -e broken ] && echo $(date) >>tries && echo 'Gremlins' >&2 && exit 1\n"
            f'exec {shutil.which(name)} "$@"',
        )
        for name in ("salloc", "sbatch")
    }
    cluster, client = make(n_workers=2, commands=commands)
    cluster.wait_for_workers(2)
    tasks = client.map(lambda number: Event("go").wait() and number, range(8))
    (folder / "broken").touch()
    (tries := folder / "tries").touch()
    sh("scancel", live_jobs()[0].id)
    eventually(lambda: len(tries.read_text().splitlines()) >= 8)  # each is salloc, then sbatch
    assert told(cluster, "will try again: Gremlins")
    (folder / "broken").unlink()
    Event("go").set()
    assert client.gather(tasks) == list(range(8))


@pytest.mark.parametrize(
    ("outage", "words"),
    [
        (lambda: partition_drained("whole"), "inactive or drain"),
        (lambda: qos_limit("low", "MaxSubmitJobsPerAccount", 0), "MaxSubmitJobsPerAccount"),
    ],
    ids=["drained partition", "submit limit"],
)
def test_a_first_request_waits_for_what_passes(make, outage, words):
    cluster, _ = make(queue="whole", job_extra_directives=["--qos=low"])
    with outage():
        cluster.scale(1)
        eventually(lambda: told(cluster, words), what=lambda: cluster.ledger)
    cluster.wait_for_workers(1, timeout=60)


def test_one_partitions_submit_limit_holds_up_no_other(make):
    kinds = {
        "cpu": {"cores": 1, "memory": "1GiB"},
        "gpu": {"cores": 1, "memory": "1GiB", "gpus": 1, "job_extra_directives": "-p gpu -q low"},
    }
    cluster, _ = make(kinds=kinds)
    with qos_limit("low", "MaxSubmitJobsPerUser", 1):
        cluster.scale(100, kind="gpu")
        eventually(lambda: told(cluster, "QOSMaxSubmitJobPerUserLimit"))
        cluster.scale(1, kind="cpu")
        cluster.wait_for_workers(1, timeout=15, kind="cpu")
        cluster.close()


def test_a_renamed_job_keeps_its_workers_and_is_still_cancelled(make):
    cluster, client = make(n_workers=1)
    cluster.wait_for_workers(1)
    scattered, workers = client.scatter("kept"), running(cluster)
    sh("scontrol", "update", f"JobId={live_jobs()[0].id}", "JobName=renamed")
    cluster.scale(17)  # which makes the pool look at the queue
    cluster.wait_for_workers(17)
    assert (scattered.result(), workers <= running(cluster)) == ("kept", True)
    cluster.close()
    assert not live_jobs()


def test_closing_while_munge_is_down_leaves_no_process_and_no_running_job(make, occupy):
    theirs = occupy("node02", "node03", "node07")
    cluster, _ = make(cores=16, processes=1, n_workers=2, exclusive=True)
    cluster.wait_for_workers(1)
    eventually(lambda: len(queue()) == 5)

    def ours():
        return [p for p in psutil.process_iter(["cmdline"]) if cluster.job_name in str(p.info)]

    with munge_down():
        cluster.close()
        assert not [p for p in psutil.process_iter() if p.name() in ("salloc", "srun")]
        listing = "squeue --noheader --nodelist=node01 --states=RUNNING"
        eventually(lambda: not as_root("controller", listing), 15)
    eventually(lambda: not ours() and sorted(job.id for job in live_jobs()) == sorted(theirs))


@long
def test_agents_die_and_start_through_srun_while_munge_is_down(make):
    kinds = {name: {"cores": 1, "memory": "1GiB", "env": {"KIND": name}} for name in "ab"}
    cluster, client = make(kinds=kinds, launcher="srun", max_nodes=1, exclusive=True, n_workers=1)
    cluster.wait_for_workers(1)
    (node,), (pid,), jobs = cluster.ledger.nodes, client.run(os.getppid).values(), live_jobs()
    with munge_down():
        as_root(node.name, f"kill -KILL {pid}")
        cluster.scale(1, kind="b")
        task = client.submit(abs, -1, resources={"b": 1})
        eventually(lambda: told(cluster, "The agent on"), what=lambda: cluster.ledger)
        began = cluster.ledger.now
        eventually(lambda: cluster.ledger.now > began + 25)
    cluster.wait_for_workers(2, timeout=30)
    assert (task.result(), live_jobs()) == (1, jobs)


@long
@pytest.mark.timeout(400)
def test_a_tasks_own_client_survives_a_cut_of_the_drivers_host(make):
    _, client = make(n_workers=1)

    def parent():
        with worker_client() as inner:
            first = inner.submit(abs, -1).result()
            Event("begun", inner).set()
            return first + inner.submit(lambda: time.sleep(20) or 1).result()

    task = client.submit(parent)
    Event("begun").wait()
    with driver_cut_off():
        time.sleep(60)  # the passing of time is what is tested
    assert task.result() == 2
