"""When agents start and end."""

import pytest
from simulation import GIB

from dask_slurmpool.model.targets import Adapt, Demand


def test_agents_start_before_a_jobs_lease_and_workers_only_after_it(simulate):
    sim = simulate()
    vars(sim.slurm).update(tells_progress="ready", lease_takes=10)
    sim.target("small", 2)
    sim.run(9)
    assert sim.agents.started_early == [("n0000", "small")]
    assert not sim.ledger.held
    assert not sim.agents.launches
    sim.run(3)
    assert sim.running()["small"] == 2
    assert len(sim.calls("describe")) == 1


@pytest.mark.parametrize("ending", ["unwanted", "cancelled", "no lease"])
def test_agents_that_started_early_end_with_a_job_that_never_gets_its_lease(simulate, ending):
    sim = simulate(start_timeout=30)
    vars(sim.slurm).update(tells_progress="ready", lease_takes=1000)
    sim.target("small", 2)
    sim.run(5)
    (first,) = sim.agents.workers
    if ending == "unwanted":
        sim.target("small", 0)
    elif ending == "cancelled":
        sim.do(sim.slurm.end, "1")
    sim.run(120)
    assert first not in sim.agents.workers
    assert "1" not in sim.slurm.jobs


def test_a_job_is_cancelled_once_its_agents_have_left(simulate):
    sim = simulate()
    sim.agents.leaving_takes = 0.75
    sim.target("small", 2)
    sim.run(5)
    sim.target("small", 0)
    sim.run(0.7)
    assert list(sim.slurm.jobs) == ["1"]
    sim.run(0.3)
    assert not sim.slurm.jobs


@pytest.mark.parametrize(("waiting", "nodes"), [(0, 0), (16, 1), (17, 2), (10_000, 3)])
def test_a_later_stage_is_warmed_once_on_the_held_nodes_that_it_could_fill(
    simulate, waiting, nodes
):
    sim = simulate(size=(16, 128 * GIB, 0))
    sim.target("small", 48)
    sim.target("large", Adapt())
    sim.work.demand["large"] = Demand(waiting=waiting)
    sim.run(0.9)
    assert not sim.agents.started_early  # the others' workers are still starting
    sim.run(60)
    assert [kind for _, kind in sim.agents.started_early] == ["large"] * nodes
    assert len(set(sim.agents.started_early)) == nodes
    assert len(sim.slurm.jobs) == 3
    assert sim.running() == {"small": 48, "large": 0}


@pytest.mark.parametrize("came_for", ["waiting tasks", "workers that have gone"])
def test_an_agent_without_workers_stays_only_while_one_would_fit_in_memory(simulate, came_for):
    sim = simulate()
    sim.target("small", 1)
    sim.target("large", 1 if came_for == "workers that have gone" else Adapt())
    sim.work.demand["large"] = Demand(waiting=1)
    sim.run(5)
    sim.target("large", Adapt())
    sim.run(10)
    sim.target("small", 12)
    sim.run(10)
    assert (len(sim.ledger.nodes), sim.agents.stopped_agents) == (1, [])
    sim.target("small", 13)
    sim.run(60)
    assert sim.agents.stopped_agents == [("n0000", "large")]
    assert len(sim.agents.started_early) == (came_for == "waiting tasks")
