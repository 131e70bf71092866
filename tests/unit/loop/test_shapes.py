"""What `exclusive="auto"` asks for, on a partition that shares nodes."""

from dataclasses import replace

import pytest
from simulation import GIB, WITH_GPUS
from support import told

from dask_slurmpool.model.events import NodeMeasured
from dask_slurmpool.model.ledger import NodeKey
from dask_slurmpool.model.sizes import Size
from dask_slurmpool.model.targets import Adapt, Load


@pytest.fixture
def shared(simulate):
    return lambda *kinds, **arguments: simulate(*kinds, shared=True, nodes=4, **arguments)


def shapes(sim):
    """The cores of each job, or "whole"."""
    jobs = sim.slurm.jobs.values()
    return sorted(("whole" if job.whole else job.size.cores for job in jobs), key=str)


@pytest.mark.parametrize(
    ("workers", "jobs"),
    [(1, [1]), (5, [5]), (11, [11]), (12, ["whole"]), (20, [4, "whole"]), (32, ["whole"] * 2)],
)
def test_a_whole_node_is_taken_only_for_three_quarters_of_its_cores(shared, workers, jobs):
    sim = shared()
    sim.target("small", workers)
    sim.run(100)
    assert (shapes(sim), sim.running()["small"]) == (jobs, workers)
    assert len(sim.calls("submit")) == len(jobs)
    assert not sim.calls("vacancies")


def test_workers_of_all_kinds_count_together_and_share_a_part(shared):
    for small, jobs in (2, [10]), (4, ["whole"]):
        sim = shared()
        sim.run(1)
        sim.target("small", small)
        sim.run(0.01)
        sim.target("large", 1)
        sim.run(5)
        assert shapes(sim) == jobs


def test_neither_full_memory_nor_one_of_two_gpus_makes_a_whole_node_pay(shared):
    kinds = {"fat": {"cores": 1, "memory": "60GiB"}, "gpu": {**WITH_GPUS["gpu"], "cores": 16}}
    sim = shared(kinds)
    sim.target(None, 1)
    sim.run(5)
    assert shapes(sim) == [1, 16]


@pytest.mark.parametrize(
    ("settings", "jobs"),
    [({"exclusive": True}, ["whole"]), ({"exclusive": False}, [1, 1])],
    ids=str,
)
def test_true_and_false_keep_their_meaning(shared, settings, jobs):
    sim = shared(**settings)
    sim.target("small", 2)
    sim.run(5)
    assert shapes(sim) == jobs


def test_a_site_that_gives_whole_nodes_unasked_gets_no_job_for_each_small_step(simulate):
    sim = simulate()
    sim.slurm.says_shared = True
    for workers in (1, 2, 16):
        sim.target("small", workers)
        sim.run(30)
    assert (len(sim.calls("submit")), sim.running()["small"]) == (1, 16)


@pytest.mark.parametrize(("held", "workers", "jobs"), [(8, 16, [8, 8]), (13, 10, [1, 3, 3, 3])])
def test_a_request_that_waits_is_split_to_fit_what_is_free(shared, held, workers, jobs):
    sim = shared()
    sim.slurm.occupy(held)
    sim.target("small", workers)
    sim.run(3)
    assert (shapes(sim), sim.running()["small"]) == (jobs, workers)
    assert len(sim.calls("vacancies")) == 1


def test_with_nothing_free_it_becomes_dask_jobqueues_jobs_which_keep_their_places(shared):
    sim = shared()
    sim.slurm.occupy(16)
    sim.target("small", 16)
    sim.run(1000)
    assert shapes(sim) == [1] * 16
    assert (len(sim.calls("submit")), len(sim.calls("vacancies"))) == (17, 1)
    sim.do(sim.slurm.occupy, -1)
    sim.run(3)
    assert sim.running()["small"] == 4


def test_a_group_is_split_down_to_one_worker(shared):
    sim = shared(None, cores=4, processes=4, memory="4GiB")
    sim.slurm.occupy(16)
    sim.target("default", 4)
    sim.run(20)
    assert shapes(sim) == [4]
    sim.do(sim.slurm.occupy, -1)
    sim.run(40)
    assert sim.running()["default"] == 4


@pytest.mark.parametrize(
    ("settings", "workers"), [({"cores": 16, "processes": 1}, 2), ({"cores": 1}, 5000)]
)
def test_a_request_that_splitting_cannot_help_is_not_submitted_again_and_again(
    shared, settings, workers
):
    sim = shared(None, memory="1GiB", **settings)
    sim.slurm.occupy(16)
    sim.target("default", workers)
    sim.run(100)
    calls = len(sim.calls("submit"))
    sim.run(500)
    assert len(sim.calls("submit")) == calls <= 130


def test_under_a_cap_on_each_job_it_asks_for_less(shared):
    sim = shared()
    sim.slurm.most_cores = 4
    sim.target("small", 16)
    sim.run(10)
    assert sim.running()["small"] == 16


def test_where_whole_nodes_are_refused_it_asks_for_as_many_cores(shared):
    sim = shared()
    sim.slurm.submissions = ["Exclusive jobs are not allowed"] * 3
    sim.target("small", 16)
    sim.run(10)
    assert shapes(sim) == [16]


def test_max_nodes_counts_parts_by_their_size(shared):
    sim = shared(max_nodes=1)
    for workers in (2, 6, 40):
        sim.target("small", workers)
        sim.run(10)
    assert (shapes(sim), sim.running()["small"]) == ([10, 2, 4], 16)
    assert told(sim, "max_nodes=1 leaves no room")


def test_an_allocation_that_has_become_too_large_is_replaced_with_no_gap(shared):
    sim = shared()
    sim.target("small", 16)
    sim.run(5)
    sim.target("small", 2)
    for _ in range(100):
        sim.run(1)
        assert sim.running()["small"] >= 2
    assert (shapes(sim), len(sim.calls("submit"))) == ([2], 2)


@pytest.mark.parametrize("load", [Load(pinned=True), Load(tasks=1)], ids=str)
def test_but_not_under_an_actor_or_an_adaptive_workers_long_task(shared, load):
    sim = shared()
    sim.target("small", 16)
    sim.run(5)
    sim.work.loads["small-1"] = load
    sim.work.set_tasks("small", 1)
    sim.target("small", Adapt())
    sim.run(100)
    assert (shapes(sim), sim.running()["small"]) == (["whole"], 1)


def test_a_part_that_is_mostly_unused_makes_way_under_max_nodes(shared):
    sim = shared(max_nodes=1)
    sim.target("small", 10)
    sim.run(5)
    sim.target("small", 3)
    sim.run(2)
    sim.work.set_tasks("large", 1)
    sim.target("large", Adapt())
    sim.run(10)
    assert (sim.running(), sim.work.failed) == ({"small": 3, "large": 1}, {})


@pytest.mark.parametrize(("idle_timeout", "kept"), [(None, False), (60, True)])
def test_an_adaptive_pool_grows_in_two_steps_and_keeps_a_part_only_briefly(
    shared, idle_timeout, kept
):
    sim = shared(idle_timeout=idle_timeout)
    sim.work.set_tasks("small", 8)
    sim.target("small", Adapt())
    sim.run(5)
    assert (shapes(sim), sim.running()["small"]) == ([1, 7], 8)
    sim.work.set_tasks("small", 0)
    sim.run(7)
    assert bool(sim.slurm.jobs) == kept


def test_a_node_whose_memory_slurm_does_not_know_gets_one_worker_until_it_is_measured(simulate):
    sim = simulate()
    describe = sim.slurm.describe

    async def without_memory(job_id):
        grant = await describe(job_id)
        return replace(grant, nodes=(replace(grant.nodes[0], memory_known=False),))

    sim.slurm.describe = without_memory
    sim.target("small", 8)
    sim.run(5)
    assert (sim.running()["small"], len(sim.slurm.jobs)) == (1, 1)
    sim.post(NodeMeasured(NodeKey(1, "n0000"), memory=11 * GIB))
    sim.run(5)
    assert [len(node.workers) for node in sim.ledger.nodes] == [5, 1]


def test_workers_beyond_what_a_job_can_really_use_move_elsewhere(simulate):
    sim = simulate()
    sim.target("small", 16)
    sim.run(0.5)
    sim.post(NodeMeasured(NodeKey(1, "n0000"), cores=8))
    sim.run(5)
    assert [len(node.workers) for node in sim.ledger.nodes] == [8, 8]
    assert told(sim, "its job can use only 8 cores")


def test_a_part_with_a_shared_gpu_has_room_for_all_that_can_share_it(shared):
    sim = shared({"quarter": {"cores": 1, "memory": "1GiB", "gpus": 0.25, "queue": "gpu"}})
    for workers in (1, 2, 3, 4):
        sim.target("quarter", workers)
        sim.run(30)
    assert [job.size[::2] for job in sim.slurm.jobs.values()] == [(4, 1)]
    assert (sim.running()["quarter"], len(sim.calls("submit"))) == (4, 1)


def test_a_job_that_fits_only_without_the_pools_own_memory_does_without(shared):
    sim = shared()
    sim.slurm.free["main"] = dict.fromkeys(sim.slurm.names, Size(8, 2 * GIB))
    sim.target("small", 2)
    sim.run(5)
    assert sim.running()["small"] == 2


def test_so_does_one_that_would_be_refused_or_given_more_cpus_for_it(shared):
    refused, capped = shared(), shared()
    refused.slurm.submissions = ["QOSMaxMemoryPerJob"]
    survey = capped.slurm.survey

    async def with_cap(kind):
        return [replace(nodes, memory_per_cpu=2 * GIB) for nodes in await survey(kind)]

    capped.slurm.survey = with_cap
    for sim in (refused, capped):
        sim.target("small", 1)
        sim.run(5)
        assert [job.size for job in sim.slurm.jobs.values()] == [Size(1, 2 * GIB)]
        assert sim.running()["small"] == 1


@pytest.mark.parametrize(
    ("first", "then", "words"), [(1, 3, "exclusive=True"), (16, 1, "scale(0)")]
)
def test_a_pool_that_is_in_its_own_way_under_a_limit_says_what_to_do(shared, first, then, words):
    sim = shared()
    sim.target("small", first)
    sim.run(5)
    sim.slurm.refusing = {"main": "AssocMaxSubmitJobLimit"}
    sim.target("small", then)
    sim.run(40)
    assert told(sim, words)
