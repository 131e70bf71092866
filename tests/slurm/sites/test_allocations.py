"""Jobs of several nodes, jobs that the user has already, and options that pass through."""

import json
import os
import shlex
import socket
import sys
import textwrap
from pathlib import Path

import pytest
from docker_slurm import power_off, processes_of_user
from support import eventually, live_jobs, nodes, running, sh

from dask_slurmpool import SlurmPoolError
from dask_slurmpool.model.tunables import OWN_MEMORY

PREAMBLE = """
import json, os, socket, subprocess
from dask_slurmpool import SlurmCluster
quiet = {"scheduler_options": {"dashboard_address": None}}
"""


def in_a_job(folder, source, *options):
    """What a script prints as JSON when it is run as a batch job, which must succeed."""
    (folder / "driver.py").write_text(PREAMBLE + textwrap.dedent(source))
    command = f"{sys.executable} driver.py >out 2>err; echo $? >status"
    job = sh("sbatch", "--parsable", f"--chdir={folder}", *options, f"--wrap={command}")
    eventually(lambda: job not in [j.id for j in live_jobs()], 120)
    assert (folder / "status").read_text() == "0\n", (folder / "err").read_text()
    return job, json.loads((folder / "out").read_text())


@pytest.mark.parametrize("submit", ["salloc", "sbatch"])
def test_padded_scattered_unequal_nodes_each_have_their_own_capacity(make, submit):
    cluster, client = make(
        cores=16,
        processes=1,
        submit=submit,
        nodes_per_allocation=3,
        job_extra_directives=["--nodelist=node[01,03,07]"],
    )
    cluster.scale(3)
    cluster.wait_for_workers(3, timeout=90)
    assert [job.nodes for job in live_jobs()] == ["node[01,03,07]"]
    assert sorted(client.run(socket.gethostname).values()) == ["node01", "node03", "node07"]
    memory = {n.name: (n.capacity.memory + OWN_MEMORY) / 2**20 for n in cluster.ledger.nodes}
    assert memory == {"node01": 32000, "node03": 32000, "node07": 24000}


@pytest.mark.long
@pytest.mark.timeout(400)
@pytest.mark.parametrize("launcher", ["ssh", "srun"])
@pytest.mark.parametrize("submit", ["salloc", "sbatch"])
def test_one_dead_node_does_not_take_the_others_of_its_job(make, submit, launcher):
    cluster, client = make(
        cores=16, processes=1, nodes_per_allocation=2, submit=submit, launcher=launcher
    )
    cluster.scale(2)
    cluster.wait_for_workers(2, timeout=90)
    [job], (spared, lost) = live_jobs(), nodes(cluster)
    pids = client.run(lambda: (socket.gethostname(), os.getpid())).values()
    [survivor] = [pid for pid in pids if pid[0] == spared]
    with power_off(lost):
        eventually(lambda: (job.id, spared) in [(j.id, j.nodes) for j in live_jobs()], 150)
        eventually(lambda: len(running(cluster)) == 2 and lost not in nodes(cluster), 150)
        assert survivor in client.run(lambda: (socket.gethostname(), os.getpid())).values()
        cluster.scale(0)


@pytest.mark.parametrize("launcher", ["ssh", "srun"])
def test_a_driver_in_a_one_cpu_job_gets_a_full_allocation_of_its_own(folder, launcher):
    conf = folder / "slurm.conf"
    conf.write_text(Path("/etc/slurm/slurm.conf").read_text())
    source = f"""
        os.environ["SLURM_CONF"] = {str(conf)!r}
        own = {{"launcher": {launcher!r}, "exclusive": True, **quiet}}
        with SlurmCluster(cores=4, processes=2, memory="4GiB", **own) as c:
            c.scale(2)
            c.wait_for_workers(2, timeout=90)
            with c.get_client() as client:
                theirs = client.submit(lambda: os.environ["SLURM_JOB_ID"]).result()
            seen = [c.ledger.nodes[0].capacity.cores, c.ledger.held[0].job_id, theirs]
        state = ["squeue", "-h", "-o%T", "-j", os.environ["SLURM_JOB_ID"]]
        print(json.dumps([*seen, subprocess.check_output(state, text=True).strip()]))
    """
    options = "--ntasks=1", "--cpus-per-task=1", "--mem-per-cpu=900", "--gres=gpu:1"
    parent, (cores, job, workers_job, parents_state) = in_a_job(folder, source, *options)
    assert (cores, parents_state) == (16, "RUNNING")
    assert workers_job == job != parent


@pytest.mark.parametrize("launcher", ["ssh", "srun"])
def test_a_batch_script_uses_its_own_nodes_and_outlives_the_cluster(folder, launcher):
    source = f"""
        own = {{"job_id": os.environ["SLURM_JOB_ID"], "launcher": {launcher!r}, **quiet}}
        with SlurmCluster(cores=2, processes=1, memory="1GiB", **own) as cluster:
            cluster.scale(4)
            cluster.wait_for_workers(4, timeout=90)
            with cluster.get_client() as client:
                hosts = sorted(client.run(socket.gethostname).values())
            jobs = subprocess.check_output(["squeue", "-h", "-o%A"], text=True).split()
        print(json.dumps([hosts, jobs]))
    """
    options = "--nodelist=node01,node07", "--nodes=2", "--cpus-per-task=4", "--mem=4G"
    job, (hosts, jobs) = in_a_job(folder, source, *options)
    assert hosts == ["node01", "node01", "node07", "node07"]
    assert jobs == [job]


def test_a_lent_job_is_used_first_and_never_cancelled(make, occupy):
    [lent] = occupy("node07")
    cluster, _ = make(cores=16, processes=1, job_id=lent)
    cluster.scale(1)
    cluster.wait_for_workers(1, timeout=60)
    assert nodes(cluster) == ["node07"]
    cluster.scale(2)
    cluster.wait_for_workers(2, timeout=60)
    assert len(live_jobs()) == 2
    cluster.close()
    assert [(job.id, job.state) for job in live_jobs()] == [(lent, "RUNNING")]
    eventually(lambda: not [p for p in processes_of_user("node07") if "python" in p])


def test_a_job_id_that_is_no_job_of_the_users_is_refused(make):
    with pytest.raises(SlurmPoolError, match="job_id=987654"):
        make(job_id=987654)


@pytest.mark.parametrize(
    "directives",
    [
        ["--mem-per-cpu=700", "--hint=nomultithread"],
        ["--ntasks-per-node=2", "--mem=3G"],
        ["-n 1", "--gpus-per-node=1", "--threads-per-core=1"],
    ],
    ids=" ".join,
)
def test_options_that_shape_steps_do_not_stop_the_pools_own(make, directives):
    cluster, _ = make(
        cores=2, processes=1, exclusive=False, launcher="srun", job_extra_directives=directives
    )
    cluster.scale(1)
    cluster.wait_for_workers(1, timeout=60)
    assert [node.capacity.cores for node in cluster.ledger.nodes] == [2]


@pytest.mark.parametrize("submit", ["salloc", "sbatch"])
def test_job_script_shows_the_command_that_is_run(make, wrapper, folder, submit):
    spy = wrapper(submit, f'printf "%s\\0" "$0" "$@" >argv; exec {submit} "$@"')
    cluster, _ = make(
        submit=submit,
        commands={submit: spy},
        queue="gpu",
        job_name="my run",
        job_extra_directives=['--comment="a b"'],
    )
    shown = cluster.job_script()
    cluster.scale(1)
    cluster.wait_for_workers(1, timeout=60)
    ran = (folder / "argv").read_text().split("\0")[:-1]
    ran = ran[:-1] if submit == "salloc" else ran  # the last word holds the lease's secret
    assert shlex.join(ran) in shown.replace(" \\\n    ", " ")
    assert live_jobs()[0].name.startswith("my run-")
