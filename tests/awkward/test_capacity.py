"""The ledger books what a job can really use."""

import os
import socket

import psutil
import pytest
from docker_slurm import REST_URL, as_root, others_hold, others_keep_busy, private_data
from support import eventually, nodes, running, sh

from dask_slurmpool import NoRoomError
from dask_slurmpool.model.tunables import OWN_MEMORY

MIB = 2**20
long = pytest.mark.long


def one_node(make, **arguments):
    """The node of a cluster that has run a task."""
    cluster, client = make(**arguments)
    cluster.scale(1)
    cluster.wait_for_workers(1, timeout=60)
    [node] = cluster.ledger.nodes
    assert client.submit(socket.gethostname).result(30) == node.name
    return node


def mebibytes(node):
    return (node.capacity.memory + OWN_MEMORY) / MIB


@pytest.mark.parametrize(
    ("directives", "site", "cores"),
    [
        pytest.param("-w node01", None, 16, marks=long),
        ("-w node02", None, 8),
        ("-w node01 --hint=nomultithread", None, 8),
        pytest.param("-w node02", REST_URL, 8, marks=long),
        ("-w node01 --threads-per-core=1", REST_URL, 8),
    ],
)
def test_hardware_threads_are_booked_only_where_the_job_can_use_them(
    make, jwt, directives, site, cores
):
    node = one_node(
        make,
        site=site,
        launcher="ssh" if site else "srun",
        exclusive=True,
        queue="uncapped",
        job_extra_directives=[directives],
    )
    assert (node.capacity.cores, node.whole) == (cores, True)


def test_part_of_a_node_without_its_second_threads(make):
    directives = ["-w node01 --hint=nomultithread"]
    node = one_node(make, cores=3, processes=1, job_extra_directives=directives)
    assert (node.capacity.cores, node.portion) == (3, 6 / 16)


def test_the_srun_launcher_gives_the_agent_all_of_the_jobs_cpus(make):
    one_node(make, launcher="srun", exclusive=True, job_extra_directives=["-w node01"])
    steps = sh("scontrol", "--oneliner", "show", "step").splitlines()
    assert [" CPUs=16 " in step for step in steps if " Name=agent " in step] == [True]


@pytest.mark.parametrize(
    ("queue", "site", "memory"),
    [
        ("shared", None, 16 * 1900),
        pytest.param("percpu", None, 16 * 1000, marks=long),
        ("pernode", None, 12000),
        ("percpu", REST_URL, 16 * 1000),
        pytest.param("pernode", REST_URL, 12000, marks=long),
        pytest.param("uncapped", None, 32000, marks=long),
    ],
)
def test_a_whole_node_comes_with_all_the_memory_that_the_caps_allow(make, jwt, queue, site, memory):
    node = one_node(make, site=site, queue=queue, exclusive=True)
    assert mebibytes(node) == memory


def test_a_worker_over_a_cap_is_refused_before_any_job(make):
    cluster, _ = make(queue="pernode", memory="13GiB")
    cluster.scale(1)
    with pytest.raises(NoRoomError, match=r"Nodes offer: 16 cores, 11\.47 GiB"):
        cluster.wait_for_workers(1, timeout=30)


@pytest.mark.parametrize("site", [None, pytest.param(REST_URL, marks=long)])
def test_without_real_memory_a_node_is_booked_by_what_it_has(make, jwt, site):
    total = psutil.virtual_memory().total  # every host shows the machine's
    cluster, _ = make(site=site, queue="nomem", exclusive=True, memory=int(total * 0.4))
    cluster.scale(3)
    eventually(lambda: len(running(cluster)) == 2, 60, cluster.get_logs)
    [node] = cluster.ledger.nodes
    assert (node.capacity.memory, len(node.workers)) == (total - OWN_MEMORY, 2)


def test_without_real_memory_part_of_a_node_needs_no_settings(make):
    node = one_node(make, queue="nomem", memory="4GiB")
    assert node.capacity[:2] == (1, 4 * 2**30)


def test_a_cgroup_that_is_tighter_than_slurms_figure_is_what_is_booked(make):
    job = sh(
        "sbatch",
        "--parsable",
        "-w",
        "node03",
        "-c4",
        "--mem=6000",
        "--wrap=sleep 300",
        "-o/dev/null",
    )
    try:
        eventually(lambda: as_root("node03", "pgrep -u user -fx 'sleep 300' || true"))
        find = f"find /sys/fs/cgroup -regex '.*/job_{job}/memory.\\(limit_in_bytes\\|max\\)'"
        file = as_root("node03", find).strip()
        as_root("node03", f"echo {3000 * MIB} >{file}")
        cluster, _ = make(job_id=job, max_nodes=1, launcher="ssh")
        cluster.scale(4)
        eventually(lambda: len(cluster.ledger.workers) == len(running(cluster)) == 2, 60)
        assert mebibytes(cluster.ledger.nodes[0]) == 3000
    finally:
        sh("scancel", job)


@pytest.mark.parametrize("launcher", ["ssh", pytest.param("srun", marks=long)])
def test_each_gpu_is_booked_with_its_type(make, launcher):
    def kind(gpu_type):
        directives = [f"--gres=gpu:{gpu_type}:1"]
        return {"cores": 1, "memory": "1GiB", "job_extra_directives": directives}

    kinds = {name: kind(name) for name in ("t4", "a100")}
    cluster, client = make(kinds=kinds, queue="uncapped", exclusive=True, launcher=launcher)
    cluster.scale(1, kind="t4")
    cluster.wait_for_workers(1, timeout=60)
    cluster.scale(2, kind="a100")
    cluster.wait_for_workers(3, timeout=60)
    seen = client.run(lambda dask_worker: (dask_worker.name, os.environ["CUDA_VISIBLE_DEVICES"]))
    devices = sorted((name.partition("-")[0], device) for name, device in seen.values())
    assert devices == [("a100", "0"), ("a100", "1"), ("t4", "2")]
    assert [node.gpu_types for node in cluster.ledger.nodes] == [("a100", "a100", "t4")]


def test_gpus_that_jobs_do_not_consume_are_booked(make):
    node = one_node(make, job_extra_directives=["--gres=gpu:v100:1"])
    assert (node.name, node.gpu_types) == ("node03", ("v100",))


def test_a_partition_with_a_wide_host_list(make):
    assert one_node(make, queue="wide").name == "node03"


@long
def test_a_partition_that_caps_cpus_gives_as_many_as_it_may(make):
    cluster, _ = make(queue="fewcpus", cores=6, processes=1)
    cluster.scale(2)
    cluster.wait_for_workers(2, timeout=60)
    assert sum(node.capacity.cores for node in cluster.ledger.nodes) == 12


@pytest.mark.parametrize("site", [None, REST_URL])
@pytest.mark.parametrize("what", ["nodes", pytest.param("partitions", marks=long)])
def test_private_data(make, jwt, what, site):
    with private_data(what):
        node = one_node(make, site=site, cores=4, processes=1, job_extra_directives=["-w node01"])
    assert (node.capacity.cores, node.capacity.memory) == (4, 2**30)


def test_workers_come_while_others_hold_half_of_every_node(make):
    with others_hold("-w node01 -c8", "-w node02 -c4", "-w node03 -c8"):
        cluster, _ = make(cores=4, processes=1)
        cluster.scale(5)
        cluster.wait_for_workers(5, timeout=60)
        assert set(nodes(cluster)) == {"node01", "node02", "node03"}


@long
def test_work_is_done_beside_a_stream_of_other_jobs(make):
    with others_keep_busy():
        cluster, client = make()
        cluster.adapt(maximum=8)
        assert sum(client.gather(client.map(abs, range(100)))) == 4950
