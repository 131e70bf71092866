"""When allocations are renewed."""

import pytest
from support import told

from dask_slurmpool.model.targets import Adapt, Batch, Budget, Demand


def test_a_successor_comes_before_the_walltime_and_may_exceed_max_nodes(simulate):
    sim = simulate(walltime=600, max_nodes=1)
    sim.work.set_tasks("small", 1)
    sim.target("small", 4)
    sim.run(5)
    most_jobs = 0
    for _ in range(3000):
        sim.run(1)
        assert sim.running()["small"] >= 4
        assert all(job.ends_at > sim.loop.now + 10 for job in sim.slurm.jobs.values())
        most_jobs = max(most_jobs, len(sim.slurm.jobs))
    assert (most_jobs, len(sim.calls("submit"))) == (2, 6)


def test_a_long_queue_brings_the_next_request_forward(simulate):
    sim = simulate(walltime=3600)
    sim.work.set_tasks("small", 1)
    sim.slurm.closed = {"main"}
    sim.target("small", 1)
    sim.run(1000)
    sim.slurm.closed = set()
    sim.do(sim.slurm.schedule)
    sim.run(3600 - 1000)
    assert len(sim.calls("submit")) == 2


@pytest.mark.parametrize("target", [32, Adapt(minimum=Budget(32, 0, 0))])
def test_a_forgotten_pool_is_not_renewed_and_new_tasks_bring_it_back(simulate, target):
    sim = simulate(walltime=600)
    sim.target("small", target)
    sim.run(525)
    assert sim.running()["small"] == 32
    sim.run(15)  # where its successor would have been asked for
    assert not sim.slurm.jobs
    sim.run(3000)
    assert (len(sim.calls("submit")), sim.slurm.jobs) == (2, {})
    sim.work.set_tasks("small", 1)
    sim.run(5)
    assert sim.running()["small"] == 32
    assert not sim.work.failed


def test_tasks_that_cannot_run_do_not_keep_other_nodes_renewed(simulate):
    sim = simulate(walltime=600)
    sim.work.set_tasks("large", 1)
    sim.target("small", 4)
    sim.run(3000)
    assert (len(sim.calls("submit")), sim.slurm.jobs) == (1, {})
    assert told(sim, "Tasks are waiting for kind 'large'")


def busy(sim, *batches):
    sim.work.demand["small"] = Demand(batches)


def test_one_long_task_does_not_make_later_jobs_end_early(simulate):
    sim = simulate(walltime=1200, nodes=1)
    sim.work.durations = {"long": 400}
    busy(sim, Batch(100, 1, "short", unplaced=True))
    sim.target("small", 4)
    sim.run(650)
    assert not any(sim.work.refused.values())
    sim.run(520)
    assert sim.running()["small"] == 4
    assert set(sim.work.refused.values()) == {frozenset(["long"])}
    assert len(sim.calls("submit")) == 2


def test_an_allocation_stays_while_it_has_time_for_some_task_and_no_longer(simulate):
    sim = simulate(walltime=1200, nodes=1)
    sim.work.durations = {"long": 400}
    long, short = Batch(1, 400, "long", unplaced=True), Batch(1, 1, "short")
    busy(sim, long, short)
    sim.target("small", 4)
    sim.run(900)
    assert (list(sim.slurm.jobs), sim.running()["small"]) == (["1", "2"], 4)
    busy(sim, long)
    sim.run(5)
    assert (list(sim.slurm.jobs), sim.running()["small"]) == (["2"], 4)


def test_a_fresh_allocation_tries_a_task_that_no_allocation_is_sure_to_finish(simulate):
    sim = simulate(walltime=600)
    sim.work.durations = {"long": 550}
    busy(sim, Batch(1, 550, "long", unplaced=True))
    sim.target("small", 1)
    sim.run(50)
    assert (sim.running()["small"], sim.work.refused) == (1, {})


@pytest.mark.parametrize(("parking_takes", "drain_at"), [(0, 3528), (300, 2928), (10**6, 1800)])
def test_the_drain_starts_in_time_to_park_the_data(simulate, parking_takes, drain_at):
    sim = simulate(walltime=3600, nodes=1)
    sim.work.set_tasks("small", 1)
    sim.work.parking_takes, sim.work.drain_takes = parking_takes, 30
    sim.target("small", 2)
    sim.run(drain_at - 5)
    assert not sim.work.drains
    sim.run(10)
    assert len(sim.work.drains) == 2
    sim.work.parking_takes = 0  # as the data goes; the allocation stays closed
    sim.run(40)
    assert list(sim.slurm.jobs) == ["2"]


@pytest.mark.parametrize(
    ("idle_timeout", "queue_wait", "kept"),
    [(None, 0, 600), (5, 0, 600), (900, 0, 900), (5, 2000, 2000)],
)
def test_an_adaptive_pool_that_only_holds_data_parks_it(simulate, idle_timeout, queue_wait, kept):
    sim = simulate(idle_timeout=idle_timeout)
    sim.slurm.closed = {"main"}
    sim.work.set_tasks("small", 1)
    sim.target("small", Adapt())
    sim.run(queue_wait)
    sim.slurm.closed = set()
    sim.do(sim.slurm.schedule)
    sim.run(10)
    sim.work.demand["small"] = Demand(bytes_held=100, holds_data=True)
    sim.run(kept - 60)
    (node,) = sim.ledger.nodes
    assert sim.ledger.why_held(node) == [("results", "results, parked in 1 min")]
    sim.run(75)
    assert not sim.slurm.jobs


def test_without_parking_an_adaptive_pool_keeps_a_worker_for_its_data(simulate):
    sim = simulate()
    sim.work.can_park = False
    sim.work.demand["small"] = Demand(bytes_held=100, holds_data=True)
    sim.target("small", Adapt())
    sim.run(3000)
    (node,) = sim.ledger.nodes
    assert sim.ledger.why_held(node) == [("results", "results")]


def test_data_that_keeps_another_kind_out_of_the_only_node_is_parked_at_once(simulate):
    sim = simulate(max_nodes=1, size=(8, 64 * 2**30, 0), exclusive=True)
    sim.work.demand["small"] = Demand(bytes_held=100, holds_data=True)
    sim.target(None, Adapt())
    sim.run(10)
    sim.work.set_tasks("large", 1)
    sim.run(10)
    assert (sim.running(), sim.work.failed) == ({"small": 0, "large": 1}, {})


def test_tasks_that_wait_for_slow_workers_are_use_but_workers_that_never_start_in_time_fail(
    simulate,
):
    sim = simulate(walltime=300)
    sim.agents.stuck = {f"small-{number}" for number in range(99)}
    sim.work.set_tasks("small", 1)
    sim.target("small", 1)
    sim.run(1000)
    assert not told(sim, "not renewed")
    assert "before any of its workers had started" in str(sim.work.failed["small"])
    assert (len(sim.calls("submit")), sim.slurm.jobs) == (4, {})  # three nodes, and a successor
