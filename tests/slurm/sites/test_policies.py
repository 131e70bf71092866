"""Sites that refuse things, wrap commands, or answer badly."""

import shutil
import socket

import pytest
from docker_slurm import ANNEX_NODE, NODES, processes_of_user, site_policy, ssh_refused
from support import IMAGES, eventually, live_jobs, nodes, queue, sh, start_driver, told

from dask_slurmpool import JobRefusedError, LaunchError
from dask_slurmpool.model.tunables import OWN_MEMORY

MIB = 2**20


def start(make, number=1, **arguments):
    cluster, client = make(**arguments)
    cluster.scale(number)
    cluster.wait_for_workers(number, timeout=90)
    return cluster, client


def cgroup_limit():
    from distributed.system import memory_limit

    return memory_limit()


def test_a_site_without_interactive_jobs_gets_batch_jobs(make):
    with site_policy("no_interactive"):
        cluster, _ = start(make)
        assert "BatchFlag=1" in sh("scontrol", "show", "job", live_jobs()[0].id)
        assert "sbatch" in cluster.job_script()

        insistent, _ = make(submit="salloc")
        insistent.scale(1)
        with pytest.raises(JobRefusedError, match="Please use sbatch"):
            insistent.wait_for_workers(1, timeout=60)


def test_an_option_of_sbatch_alone_gets_a_batch_job(make, folder):
    start(make, job_extra_directives=[f"-o {folder}/%j.out"])
    assert (folder / f"{live_jobs()[0].id}.out").exists()


def test_a_whole_node_comes_with_all_its_memory_not_the_small_default(make):
    cluster, _ = start(make, queue="whole", job_extra_directives=["-w node07"])
    assert cluster.ledger.nodes[0].capacity[:2] == (16, 24000 * MIB - OWN_MEMORY)


def test_where_mem_is_refused_the_ledger_has_the_memory_that_can_be_used(make):
    with site_policy("no_mem"):
        cluster, client = start(make, launcher="srun", exclusive=True)
    assert cluster.ledger.nodes[0].capacity.memory == 16 * 500 * MIB - OWN_MEMORY
    assert client.submit(cgroup_limit).result() == 16 * 500 * MIB


def test_where_whole_nodes_are_refused_the_error_names_the_way_out_and_it_works(make):
    with site_policy("no_exclusive"):
        cluster, _ = make(exclusive=True)
        cluster.scale(1)
        with pytest.raises(JobRefusedError, match=r"(?s)Remove --exclusive.*exclusive=True"):
            cluster.wait_for_workers(1, timeout=60)
        start(make, exclusive=False)
        assert sh("squeue", "--noheader", "--states=R", "--format=%C|%m") == "1|1280M"


@pytest.mark.parametrize(("queue", "is_told"), [("shared", True), ("whole", False)])
def test_exclusive_true_is_named_when_a_shareable_node_is_taken_nearly_empty(make, queue, is_told):
    cluster, _ = start(make, queue=queue, exclusive=True)
    assert told(cluster, "exclusive=True") == is_told


def test_where_ssh_is_refused_srun_is_used_and_remembered(make):
    with ssh_refused(*NODES):
        cluster, _ = start(make, cores=16, processes=1)
    assert told(cluster, "Using srun")
    cluster.scale(2)
    cluster.wait_for_workers(2, timeout=60)
    assert sh("squeue", "--steps", "--noheader", "--format=%j").split().count("agent") == 2


def test_with_only_ssh_allowed_a_refusal_is_an_error(make):
    with ssh_refused(*NODES):
        cluster, _ = make(launcher="ssh")
        cluster.scale(1)
        with pytest.raises(LaunchError, match="Permission denied"):
            cluster.wait_for_workers(1, timeout=90)


def test_workers_are_in_their_own_job_when_ssh_lands_in_a_newer_one(make):
    def job_of_cgroup():
        from pathlib import Path

        return Path("/proc/self/cgroup").read_text()

    options = "--parsable", "--nodelist=node01", "--output=/dev/null", "--wrap=sleep 300"
    jobs = {sh("sbatch", "--mem=2000", *options) for _ in range(2)}
    try:
        eventually(lambda: [job.state for job in queue()] == ["RUNNING"] * 2, what=queue)
        for job in jobs:  # once a step has run, the job is ready to adopt logins
            sh("srun", f"--jobid={job}", "--overlap", "true")
        # Which counts as newer goes by a cgroup folder's time, so it is asked, not assumed.
        newer = sh("ssh", "node01", "echo $SLURM_JOB_ID")
        (older,) = jobs - {newer}
        cluster, client = start(make, job_id=older)
        assert told(cluster, f"landed in job {newer}")
        assert f"job_{older}/" in client.submit(job_of_cgroup).result()
    finally:
        sh("scancel", *jobs)


@pytest.mark.parametrize("launcher", ["ssh", "srun"])
def test_jobs_on_another_slurm_cluster_are_watched_and_cancelled_there(make, launcher):
    def there():
        return live_jobs("--clusters=annex")

    cluster, client = start(make, job_extra_directives=["-M annex"], launcher=launcher)
    assert client.submit(socket.gethostname).result() == ANNEX_NODE
    assert not live_jobs()
    sh("scancel", "--clusters=annex", (first := there()[0]).id)
    eventually(lambda: [job for job in cluster.ledger.held if job.job_id != first.id], 60)
    cluster.scale(0)
    eventually(lambda: not there() and not processes_of_user(ANNEX_NODE), what=there)


def test_a_killed_drivers_queued_job_is_cancelled(occupy):
    occupy("node01")
    driver = start_driver("""
        from dask_slurmpool import SlurmCluster
        cluster = SlurmCluster(
            cores=1, memory="1GiB", submit="sbatch", job_extra_directives=["-w node01"],
            scheduler_options={"dashboard_address": None},
        )
        cluster.scale(1)
        print(cluster.job_name)
        input()
    """)
    with driver:
        eventually(lambda: live_jobs(f"--name={driver.first_line}"))
        driver.kill()
    eventually(lambda: not live_jobs(f"--name={driver.first_line}"), what=queue)


def test_a_token_that_is_exported_for_slurmrestd_stops_neither_salloc_nor_srun(make, jwt):
    start(make, submit="salloc", launcher="srun")


def test_each_command_can_be_wrapped(make, wrapper, folder):
    names = "salloc", "srun", "squeue", "scancel", "scontrol", "sinfo", "apptainer"
    commands = {
        name: wrapper(
            f"our {name}", f'echo {name} >>calls; echo Welcome!; cd - >&-; exec {real} "$@"'
        )
        for name in names
        if (real := shutil.which(name))
    }
    cluster, _ = start(make, commands=commands, launcher="srun", image=f"{IMAGES}/worker.sif")
    sh("scancel", live_jobs()[0].id)  # which makes the pool look at the queue
    eventually(lambda: "squeue" in (folder / "calls").read_text(), 60)
    cluster.close()
    assert set((folder / "calls").read_text().split()) == set(names)


def test_closing_during_a_submission_cancels_its_job(make, wrapper, folder):
    salloc = wrapper(
        "salloc",
        "touch begun; for _ in $(seq 50); do [ -e cancelled ] || sleep 0.02; done\n"
        'exec salloc "$@"',
    )
    # It works once, or the leases would make up for a `close` that left the job.
    scancel = wrapper("scancel", '[ -e cancelled ] || scancel "$@"; touch cancelled')
    cluster, _ = make(n_workers=1, commands={"salloc": salloc, "scancel": scancel})
    eventually((folder / "begun").exists)
    cluster.close()
    assert not live_jobs()


def test_a_batch_job_whose_submission_timed_out_is_found_not_doubled(make, wrapper, folder):
    sbatch = wrapper(
        "sbatch",
        'sbatch "$@" >>ids\n'
        "echo 'sbatch: error: Socket timed out on send/recv operation' >&2; exit 1",
    )
    start(make, submit="sbatch", commands={"sbatch": sbatch})
    assert [job.id for job in live_jobs()] == (folder / "ids").read_text().split()


def test_a_job_whose_salloc_timed_out_is_cancelled_not_leaked(make, wrapper, folder):
    salloc = wrapper(
        "salloc",
        '[ -e tried ] && exec salloc "$@"\n'
        'salloc --no-shell "$1" 2>tried\n'
        "echo 'salloc: error: Socket timed out on send/recv operation' >&2; exit 1",
    )
    cluster, _ = start(make, commands={"salloc": salloc})
    assert "Granted job allocation" in (folder / "tried").read_text()
    assert [job.id for job in live_jobs()] == [held.job_id for held in cluster.ledger.held]


def test_the_users_defaults_for_slurms_commands_mislead_nothing(make, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("SQUEUE_STATES", "FAILED")
        patch.setenv("SQUEUE_PARTITION", "urgent")
        patch.setenv("SINFO_PARTITION", "gpu")
        patch.setenv("SCANCEL_PARTITION", "urgent")
        patch.setenv("SLURM_TIME_FORMAT", "relative")
        patch.setenv("SBATCH_QOS", "low")
        cluster, _ = start(make)
        job = sh("scontrol", "show", "job", cluster.ledger.held[0].job_id)
        assert nodes(cluster)
        cluster.close()
    assert "QOS=low" in job
    assert not live_jobs()


def test_one_partitions_refusal_of_mem_changes_no_others_jobs(make, wrapper):
    picky = """case "$*" in *--mem=0*--partition=gpu*) echo 'Do not give --mem' >&2; exit 1; esac"""
    commands = {name: wrapper(name, f'{picky}\nexec {name} "$@"') for name in ("salloc", "sbatch")}
    kind = {"cores": 1, "memory": "1GiB"}
    cluster, _ = make(
        kinds={"gpu": {**kind, "queue": "gpu"}, "cpu": kind}, commands=commands, exclusive=True
    )
    for name in cluster.ledger.kinds:
        cluster.scale(1, kind=name)
        cluster.wait_for_workers(1, timeout=60, kind=name)
    first, second = (node.capacity.memory + OWN_MEMORY for node in cluster.ledger.nodes)
    assert first == 16 * 500 * MIB
    assert second >= 24000 * MIB


@pytest.mark.parametrize("partitions", ["short,shared", "shared,short"])
def test_a_job_that_only_one_of_its_partitions_allows_waits_for_it(make, occupy, partitions):
    theirs = occupy(*NODES)
    cluster, _ = make(n_workers=1, queue=partitions, walltime="30:00")
    eventually(lambda: any(job.reason for job in cluster.ledger.pending))
    (job,) = cluster.ledger.pending
    eventually(lambda: cluster.ledger.now > job.asked_at + 6)  # a refusal would have come
    sh("scancel", theirs[0])
    cluster.wait_for_workers(1, timeout=90)
    assert cluster.ledger.held[0].job_id == job.job_id


def test_a_filter_that_always_says_to_try_again_is_shown_at_once(make, wrapper):
    refuse = wrapper("refuse", "echo 'Fix your project code and try again' >&2; exit 1")
    cluster, _ = make(n_workers=1, commands={"salloc": refuse, "sbatch": refuse})
    eventually(lambda: told(cluster, "Fix your project code"), 5)
