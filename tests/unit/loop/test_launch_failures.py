"""What follows from a refusal or a bad node."""

import pytest
from support import told

from dask_slurmpool import LaunchError


def test_a_refusal_ends_one_kind_until_it_is_scaled_again(simulate):
    sim = simulate()
    sim.slurm.submissions = ["Invalid qos specification"]
    sim.target("large", 3)
    sim.run(60)
    assert "Invalid qos" in sim.ledger.kinds["large"].failure
    assert len(sim.calls("submit")) == 1
    sim.target("small", 1)
    sim.run(5)
    assert sim.running() == {"small": 1, "large": 0}
    sim.target("large", 3)
    sim.run(5)
    assert sim.running() == {"small": 1, "large": 3}


def test_a_refused_successor_or_addition_leaves_running_workers_alone(simulate):
    sim = simulate()
    sim.target("small", 16)
    sim.run(5)
    sim.slurm.refusing = {"main": "Invalid qos specification"}
    sim.target("small", 40)
    sim.run(200)
    assert "Invalid qos" in sim.ledger.kinds["small"].failure
    assert sim.running()["small"] == 16


def test_a_bad_node_is_tried_a_few_times_and_then_avoided(simulate):
    sim = simulate(nodes=2)
    sim.agents.broken = {"n0000"}
    sim.target("small", 4)
    sim.run(30)
    assert sim.agents.launches == ["n0000"] * 3 + ["n0001"]
    assert sim.running()["small"] == 4


def test_when_every_node_is_bad_the_kind_fails_after_three_and_holds_none(simulate):
    sim = simulate(nodes=100)
    sim.agents.broken = sim.slurm.names
    sim.work.set_tasks("small", 1)
    sim.target("small", 4)
    sim.run(600)
    assert len(set(sim.agents.launches)) == 3
    assert isinstance(sim.work.failed["small"], LaunchError)
    assert not sim.slurm.jobs


def run_then_break_every_node(sim):
    sim.work.set_tasks("small", 1)
    sim.target("small", 4)
    sim.run(5)
    sim.agents.broken = sim.slurm.names
    sim.do(sim.slurm.end, "1")


@pytest.mark.parametrize("nodes", [1, 100])
def test_a_kind_that_has_run_outlasts_launches_that_fail_everywhere(simulate, nodes):
    sim = simulate(nodes=nodes)
    run_then_break_every_node(sim)
    sim.run(300)
    assert told(sim, "will try again in")
    sim.agents.broken = set()
    sim.run(400)
    assert (sim.running()["small"], sim.work.failed) == (4, {})


def test_launches_that_never_work_again_cost_little_and_end_in_an_error(simulate):
    sim = simulate(nodes=100)
    run_then_break_every_node(sim)
    sim.run(7000)
    assert "is broken" in str(sim.work.failed["small"])
    assert sim.ledger.node_seconds < 300
    assert not sim.slurm.jobs


def test_a_worker_that_is_stuck_starting_is_replaced_and_its_neighbours_stay(simulate):
    sim = simulate(start_timeout=30)
    sim.agents.stuck = {"small-7"}
    sim.target("small", 16)
    sim.run(20)
    neighbours = set(sim.work.workers)
    sim.run(20)
    assert len(neighbours) == 15
    assert sim.work.workers == neighbours | {"small-17"}
    assert len(sim.calls("submit")) == 1
    assert told(sim, "Replacing worker small-7")


def test_an_agent_whose_workers_are_all_stuck_is_ended_and_its_output_shown(simulate):
    sim = simulate(start_timeout=30)
    sim.agents.stuck = {"small-1", "small-2"}
    sim.target("small", 2)
    sim.run(40)
    assert sim.agents.stopped_agents == [("n0000", "small")]
    assert told(sim, "start_timeout=30s.\nthe agent's output")
    assert sim.running()["small"] == 2


def test_a_worker_that_does_not_stop_keeps_its_room_but_not_its_node(simulate):
    sim = simulate()
    sim.target("small", 2)
    sim.run(5)
    sim.agents.unstoppable = {"small-1"}
    sim.target("small", 1)
    sim.run(200)
    assert (sim.work.workers, len(sim.ledger.workers)) == ({"small-2"}, 2)
    sim.target("small", 0)
    sim.run(5)
    assert not sim.slurm.jobs
