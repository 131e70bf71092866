"""When allocations are renewed."""

import pytest
from support import told

from dask_slurmpool.model.targets import Adapt, Budget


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
    sim.run(595)
    assert sim.running()["small"] == 32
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
