"""What follows from a refusal or a bad node."""

from dask_slurmpool import JobRefusedError, LaunchError


def test_a_refusal_ends_one_kind_until_it_is_scaled_again(simulate):
    sim = simulate()
    sim.slurm.submissions = [JobRefusedError("no")]
    sim.wish("large", 3)
    sim.run(60)
    assert (sim.ledger.kinds["large"].failure, len(sim.calls("submit"))) == ("no", 1)
    sim.wish("small", 1)
    sim.run(5)
    assert sim.running() == {"small": 1, "large": 0}
    sim.wish("large", 3)
    sim.run(5)
    assert sim.running() == {"small": 1, "large": 3}


def test_a_refused_successor_or_addition_leaves_running_workers_alone(simulate):
    sim = simulate()
    sim.wish("small", 16)
    sim.run(5)
    sim.slurm.submissions = [JobRefusedError("no")]
    sim.wish("small", 40)
    sim.run(60)
    assert sim.running()["small"] == 16


def test_a_bad_node_is_tried_a_few_times_and_then_avoided(simulate):
    sim = simulate(nodes=2)
    sim.agents.broken = {"n0000"}
    sim.wish("small", 4)
    sim.run(30)
    assert sim.agents.launches == ["n0000"] * 3 + ["n0001"]
    assert sim.running()["small"] == 4


def test_when_every_node_is_bad_the_kind_fails_after_three_and_holds_none(simulate):
    sim = simulate(nodes=100)
    sim.agents.broken = sim.slurm.names
    sim.work.set_tasks("small", 1)
    sim.wish("small", 4)
    sim.run(600)
    assert len(set(sim.agents.launches)) == 3
    assert isinstance(sim.work.failed["small"], LaunchError)
    assert not sim.slurm.jobs
