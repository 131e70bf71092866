"""One life of a pool, by every way of reaching Slurm and its nodes."""

import socket
import sys
from pathlib import Path

import pytest
from docker_slurm import REST_URL, power_off, processes_of_user
from support import IMAGES, eventually, live_jobs, nodes, running, sh, start_driver

from dask_slurmpool import JobRefusedError

WAYS = {
    "defaults": {},
    "salloc-srun": {"submit": "salloc", "launcher": "srun"},
    "sbatch-ssh": {"submit": "sbatch", "launcher": "ssh"},
    "sbatch-srun": {"submit": "sbatch", "launcher": "srun"},
    "over-ssh": {"site": "ssh://user@login"},
    "slurmrestd": {"site": REST_URL},
}
# Two workers fill a node.
HALF_NODE = {"cores": 8, "processes": 1, "memory": "1GiB"}


@pytest.fixture(params=WAYS)
def way(request):
    if request.param == "slurmrestd":
        request.getfixturevalue("jwt")
    return WAYS[request.param]


def ancestors():
    import psutil

    return [parent.name() for parent in psutil.Process().parents()]


def test_a_pool_grows_computes_replaces_a_lost_job_and_shrinks(make, way):
    cluster, client = make(**HALF_NODE, **way)
    cluster.scale(3)
    cluster.wait_for_workers(3, timeout=90)
    assert set(client.run(socket.gethostname).values()) == set(nodes(cluster))
    jobs = live_jobs()
    assert [job.name for job in jobs] == [cluster.job_name] * 2
    is_batch = "BatchFlag=1" in sh("scontrol", "show", "job", jobs[0].id)
    assert is_batch == (way.get("submit") == "sbatch" or "site" in way)
    by_ssh = any(name.startswith("sshd") for name in client.submit(ancestors).result())
    assert by_ssh == (way.get("launcher") != "srun")
    squares = client.map(lambda x: x * x, range(30))
    assert client.submit(sum, squares).result() == 8555

    before = running(cluster)
    sh("scancel", jobs[0].id)
    eventually(lambda: len(now := running(cluster)) == 3 and now != before, 90)
    assert sum(client.gather(squares)) == 8555

    cluster.scale(1)
    eventually(lambda: len(live_jobs()) == 1, what=live_jobs)
    assert sum(client.gather(squares)) == 8555
    cluster.scale(0)
    eventually(lambda: not live_jobs(), what=live_jobs)


def test_a_killed_driver_leaves_nothing(way):
    arguments = HALF_NODE | way | {"scheduler_options": {"dashboard_address": None}}
    driver = start_driver(f"""
        from dask_slurmpool import SlurmCluster
        cluster = SlurmCluster(**{arguments!r})
        cluster.scale(1)
        cluster.wait_for_workers(1, timeout=90)
        print(cluster.ledger.nodes[0].name)
        input()
    """)
    with driver:
        assert len(live_jobs()) == 1
        assert processes_of_user(driver.first_line)
        driver.kill()
    eventually(lambda: not live_jobs(), what=live_jobs)
    eventually(lambda: not processes_of_user(driver.first_line))


@pytest.mark.long
@pytest.mark.timeout(400)
def test_a_node_that_loses_power_is_replaced(make, way):
    cluster, client = make(**HALF_NODE, **way)
    cluster.scale(1)
    squares = client.map(lambda x: x * x, range(30))
    assert sum(client.gather(squares)) == 8555
    [lost] = nodes(cluster)
    with power_off(lost):
        eventually(lambda: running(cluster) and lost not in nodes(cluster), 150)
        assert client.submit(sum, squares).result(60) == 8555
        cluster.scale(0)


@pytest.mark.long
def test_workers_run_in_an_image(make, way):
    image = "oldest.sif" if Path(sys.prefix).name == "oldest" else "worker.sif"
    cluster, client = make(image=f"{IMAGES}/{image}", **way)
    cluster.scale(1)
    cluster.wait_for_workers(1, timeout=90)
    assert client.submit(lambda: __import__("humanize").__version__).result() == "4.12.3"


@pytest.mark.parametrize("site", [None, REST_URL])
def test_a_walltime_over_the_partitions_limit_is_named_with_the_limit(make, jwt, site):
    cluster, _ = make(n_workers=1, site=site, queue="short", walltime="1:00:00")
    with pytest.raises(
        JobRefusedError, match=r"`walltime`, 01:00:00, .* 00:10:00 in partition short"
    ):
        cluster.wait_for_workers(1, timeout=30)
