"""Taking nodes, filling them and giving them back."""

import asyncio
import os

import pytest
from distributed import Client
from docker_slurm import NODES
from support import IMAGES, eventually, live_jobs, nodes, queue, running, sh, told

from dask_slurmpool import JobRefusedError, LaunchError, NoRoomError, SlurmCluster, SlurmPoolError
from dask_slurmpool.model.tunables import OWN_MEMORY


def test_held_nodes_are_filled_before_another_is_taken(make):
    cluster, client = make()
    for workers, expected in (3, 1), (16, 1), (17, 2):
        cluster.scale(workers)
        cluster.wait_for_workers(workers)
        assert len(client.nthreads()) == workers
        assert nodes(cluster) == sorted(job.nodes for job in live_jobs())
        assert len(nodes(cluster)) == expected
    cluster.scale(16)
    eventually(lambda: len(live_jobs()) == 1, what=queue)
    assert len(running(cluster)) == 16
    cluster.scale(0)
    eventually(lambda: not queue(), 5, queue)
    assert not client.nthreads()


def test_the_first_example_of_the_manual():
    with SlurmCluster(
        cores=4,
        processes=1,
        memory="7GiB",
        image=f"{IMAGES}/worker.sif",
        queue="whole",
        account="proj",
        walltime="2:00:00",
    ) as cluster:
        cluster.scale(6)
        with cluster.get_client() as client:
            client.wait_for_workers(6)
            assert set(client.nthreads().values()) == {4}
            assert client.submit(os.getenv, "APPTAINER_NAME").result() == "worker.sif"
        assert sh("squeue", "-h", "-o", "%P %a %l").splitlines() == ["whole proj 2:00:00"] * 2


async def test_the_same_works_asynchronously():
    async with (
        SlurmCluster(cores=2, processes=2, memory="2GiB", asynchronous=True) as cluster,
        Client(cluster, asynchronous=True) as client,
    ):
        await cluster.scale(3)
        await asyncio.gather(cluster.wait_for_workers(3), client.wait_for_workers(2))
        assert await client.submit(sum, [1, 2]) == 3
        logs = await cluster.get_logs()
        assert {"Cluster", "Scheduler", *await client.nthreads()} <= logs.keys()
    assert not live_jobs()


def test_the_ledger_holds_what_slurm_granted_less_our_own_memory(make):
    cluster, _ = make(memory="10GiB", job_extra_directives=["--nodelist=node07"], max_nodes=1)
    cluster.scale(3)
    with pytest.raises(NoRoomError, match="max_nodes=1 leaves no room for 1 more worker"):
        cluster.wait_for_workers(3)
    (node,) = cluster.ledger.nodes
    assert node.capacity == (16, 24000 * 2**20 - OWN_MEMORY, 0)
    assert node.booked == (2, 20 * 2**30, 0)


def test_a_job_in_the_queue_blocks_nothing_and_leaves_it_at_scale_zero(make, occupy):
    theirs = occupy(*NODES[1:])
    cluster, client = make()
    cluster.scale(17)
    cluster.wait_for_workers(16)
    eventually(lambda: [p.reason for p in cluster.ledger.pending] == ["Resources"])
    assert client.submit(abs, -1).result() == 1
    with Client(cluster) as second:
        assert len(second.nthreads()) == 16
    with pytest.raises(TimeoutError, match=r"16/17 .* Slurm: Resources"):
        cluster.wait_for_workers(17, timeout=0.5)
    cluster.scale(0)
    eventually(lambda: sorted(job.id for job in queue()) == sorted(theirs), 5, queue)


def test_a_queued_job_is_used_when_it_starts(make, occupy):
    theirs = occupy(*NODES)
    cluster, _ = make()
    cluster.scale(1)
    eventually(lambda: told(cluster, "waiting for Slurm: Resources"))
    sh("scancel", theirs[2])
    cluster.wait_for_workers(1)
    assert nodes(cluster) == [NODES[2]]


def test_closing_during_scale_up_leaves_nothing():
    for rounds in range(4):
        cluster = SlurmCluster(cores=1, memory="1GiB", scheduler_options={"dashboard": False})
        cluster.scale(80)
        eventually(lambda: len(cluster.ledger.held) >= rounds)  # noqa: B023
        cluster.close()
        eventually(lambda: not queue(), 10, queue)
    with pytest.raises(SlurmPoolError, match="closed"):
        cluster.scale(1)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"queue": "nowhere"}, JobRefusedError, "invalid partition specified: nowhere"),
        ({"account": "nobody"}, JobRefusedError, "Invalid account"),
        ({"job_extra_directives": ["--comment=forbidden"]}, JobRefusedError, "by site policy"),
        ({"job_extra_directives": ["--colour=red"]}, JobRefusedError, "--colour"),
        ({"queue": "short", "walltime": "1:00:00"}, JobRefusedError, "Shorten `walltime`"),
        ({"memory": "1TiB"}, NoRoomError, "needs 1 core, 1.00 TiB, which no node has"),
        ({"cores": 17, "processes": 1}, NoRoomError, "Nodes offer: 16 cores"),
        (
            {"exclusive": False, "job_directives_skip": ["--mem"]},
            NoRoomError,
            "Slurm granted room for 1 core, 244",
        ),
        ({"job_extra_directives": ["-o /no/log"]}, LaunchError, "cannot write --output=/no/log"),
        ({"gpus": 3}, NoRoomError, "3 GPUs"),
    ],
)
def test_a_request_that_cannot_be_met_says_why_and_leaves_no_job(make, arguments, error, words):
    cluster, client = make(**arguments)
    cluster.scale(2)
    with pytest.raises(error, match=words):
        cluster.wait_for_workers(1, timeout=30)
    with pytest.raises(error, match=words):
        client.submit(abs, -1).result(timeout=10)
    eventually(lambda: not live_jobs(), 5, queue)


def test_under_a_job_limit_what_is_granted_is_used_and_the_rest_is_tried_again(make):
    blocker = sh("sbatch", "--parsable", "-A", "limited", "-o", "/dev/null", "--wrap=sleep 99")
    cluster, _ = make(account="limited")
    cluster.scale(17)
    eventually(lambda: any("Submit" in p.reason for p in cluster.ledger.pending))
    sh("scancel", blocker)
    cluster.wait_for_workers(16, timeout=60)
    assert len(live_jobs()) == len(cluster.ledger.pending) == 1
    assert cluster.ledger.kinds["default"].failure is None


def test_a_task_of_a_job_array_lends_only_its_own_node(make):
    array = sh("sbatch", "--parsable", "--array=1-2", "-c16", "-o/dev/null", "--wrap=sleep 99")
    eventually(lambda: [job.state for job in queue()] == ["RUNNING"] * 2)
    cluster, _ = make(job_id=array, n_workers=1)
    cluster.wait_for_workers(1)
    assert nodes(cluster) == [job.nodes for job in queue() if job.id == array]
    sh("scancel", array)
    cluster.close()


def test_the_user_is_told_when_no_worker_fits_in_their_own_job(make):
    job = sh("sbatch", "--parsable", "-c2", "-o/dev/null", "--wrap=sleep 99")
    cluster, _ = make(job_id=job, memory="2GiB", n_workers=1)
    cluster.wait_for_workers(1)
    assert told(cluster, f"does not fit in your job {job}")
    sh("scancel", job)


def test_parts_of_a_node_are_counted_as_parts(make):
    cluster, _ = make(cores=4, processes=1, exclusive=False, n_workers=2)
    cluster.wait_for_workers(2)
    before = cluster.ledger
    after = eventually(
        lambda: cluster.ledger.node_seconds > before.node_seconds + 1 and cluster.ledger
    )
    rate = (after.node_seconds - before.node_seconds) / (after.now - before.now)
    assert 0.3 < rate < 0.7  # half a node; the two clocks are read up to a round apart
    assert not told(cluster, "Using srun")


def test_waiting_for_more_than_is_wanted_is_an_error(make):
    cluster, _ = make()
    cluster.scale(1)
    with pytest.raises(NoRoomError, match="only 1 are wanted"):
        cluster.wait_for_workers(2)


def test_nodes_are_released_when_the_scheduler_closes(make):
    cluster, _ = make(n_workers=1)
    cluster.wait_for_workers(1)
    cluster.loop.add_callback(cluster.scheduler.close)
    eventually(lambda: not live_jobs() and cluster.status.name == "closed", 10, queue)
