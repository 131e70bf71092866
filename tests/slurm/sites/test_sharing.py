"""With default settings, a shared partition bills no more and waits no longer than it must."""

import logging
import os

import pytest
from docker_slurm import NODES, as_root, qos_limit, site_policy
from support import eventually, live_jobs, queue, sh


def billed(user="user"):
    """The CPUs of each running job."""
    return sorted(map(int, sh("squeue", "-h", f"--user={user}", "-t", "R", "-o", "%C").split()))


def steps():
    return sh("squeue", "--steps", "--noheader", "--format=%j").split()


@pytest.fixture
def others():
    """Another user's jobs take this many CPUs of every node."""
    ids = []

    def others(cpus):
        sbatch = f"runuser -u other -- sbatch --parsable -D / -o /dev/null -c {cpus} --mem=100"
        ids.extend(as_root("login", f"{sbatch} -w {n} --wrap='sleep 300'").strip() for n in NODES)
        eventually(lambda: billed("other").count(cpus) >= len(NODES), what=queue)
        return ids[-len(NODES) :]

    yield others
    as_root("login", f"scancel {' '.join(ids)}")


def test_few_workers_get_a_part_and_many_get_whole_nodes_over_ssh(make):
    cluster, client = make(n_workers=2)
    cluster.wait_for_workers(2)
    assert (billed(), steps().count("agent")) == ([2], 1)
    assert len(set(client.run(os.getppid).values())) == 1
    cluster.scale(34)
    cluster.wait_for_workers(34)
    assert (billed(), steps().count("agent")) == ([2, 16, 16], 1)
    assert all("BatchFlag=0" in sh("scontrol", "show", "job", job.id) for job in live_jobs())
    assert all(entry.level < logging.WARNING for entry in cluster.ledger.events)


def test_where_a_partition_gives_only_whole_nodes_one_is_filled(make):
    cluster, _ = make(n_workers=1, queue="whole")
    cluster.wait_for_workers(1)
    cluster.scale(16)
    cluster.wait_for_workers(16)
    assert billed() == [16]


@pytest.mark.parametrize("submit", ["salloc", "sbatch"])
def test_while_others_hold_half_of_every_node_workers_start_in_the_other_half(make, others, submit):
    others(8)
    cluster, _ = make(n_workers=16, submit=submit)
    cluster.wait_for_workers(16, timeout=60)
    assert billed() == [8, 8]


def test_on_a_full_cluster_the_first_cores_to_come_free_are_used(make, others):
    others(13)
    short = others(3)
    cluster, _ = make(n_workers=8)
    eventually(lambda: len(live_jobs("--user=user")) == 8, what=queue)
    as_root("login", f"scancel {short[0]}")
    cluster.wait_for_workers(3, timeout=60)
    cluster.close()


@pytest.mark.parametrize("launcher", ["auto", "ssh", "srun"])
def test_several_allocations_on_one_node_each_have_their_own_workers(make, launcher):
    def job_of_cgroup():
        from pathlib import Path

        return Path("/proc/self/cgroup").read_text().partition("job_")[2].partition("/")[0]

    cluster, client = make(exclusive=False, launcher=launcher, job_extra_directives="-w node01")
    cluster.scale(3)
    cluster.wait_for_workers(3, timeout=60)
    assert sorted(client.run(job_of_cgroup).values()) == sorted(job.id for job in live_jobs())


@pytest.mark.parametrize("limit", ["MaxTRESPerJob", "MaxTRESPerUser"])
def test_under_a_cap_below_a_whole_node_it_gets_parts(make, limit):
    cluster, _ = make(cores=4, processes=1, job_extra_directives=["--qos=low"])
    with qos_limit("low", f"{limit}=cpu", 8):
        cluster.scale(4)
        cluster.wait_for_workers(4 if limit == "MaxTRESPerJob" else 2, timeout=60)
        assert set(billed()) == {4}
        cluster.close()


def test_where_whole_nodes_are_refused_it_gets_as_many_cores(make):
    with site_policy("no_exclusive"):
        cluster, _ = make(cores=16, processes=1, n_workers=1)
        cluster.wait_for_workers(1, timeout=60)


def test_where_mem_is_refused_a_part_still_gets_its_memory(make):
    with site_policy("no_mem"):
        cluster, _ = make(n_workers=2, memory="3GiB")
        cluster.wait_for_workers(2, timeout=60)
    assert billed() == [2]


def test_after_shrinking_a_smaller_allocation_takes_over_the_data(make):
    cluster, client = make(n_workers=12)
    cluster.wait_for_workers(12)
    scattered = client.scatter("kept")
    cluster.scale(1)
    eventually(lambda: billed() == [1], 60, queue)
    assert client.submit(str.upper, scattered).result() == "KEPT"
