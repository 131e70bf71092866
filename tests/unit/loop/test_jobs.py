"""How the pool deals with Slurm."""

import itertools

import pytest
from support import told


@pytest.mark.parametrize("workers", [1, 800])
def test_an_idle_pool_makes_at_most_one_call_a_minute_whatever_its_size(simulate, workers):
    sim = simulate(nodes=50)
    sim.target("small", workers)
    sim.run(10)
    since = sim.loop.now
    sim.run(600)
    times = sim.calls(since=since)
    assert len(times) > 5
    assert all(b - a >= 60 for a, b in itertools.pairwise(times))


@pytest.mark.parametrize("fault", [("down", True), ("state", "NEVER_HEARD_OF")])
def test_a_failed_query_or_an_unknown_word_tears_nothing_down(simulate, fault):
    sim = simulate()
    sim.target("small", 20)
    sim.run(5)
    before = sim.ledger.nodes
    setattr(sim.slurm, *fault)
    sim.run(600)
    assert sim.ledger.nodes == before


def test_a_job_that_slurm_has_forgotten_has_ended(simulate):
    sim = simulate()
    sim.target("small", 2)
    sim.run(5)
    sim.work.set_tasks("small", 1)
    sim.do(sim.slurm.end, "1", False)
    sim.run(30)
    assert [held.job_id for held in sim.ledger.held] == ["2"]
    assert told(sim, "Slurm no longer knows it")


def test_a_submission_that_got_no_answer_is_found_and_not_doubled(simulate):
    sim = simulate()
    sim.slurm.submissions = ["unconfirmed"]
    sim.target("small", 2)
    sim.run(10)
    assert list(sim.slurm.jobs) == [held.job_id for held in sim.ledger.held] == ["1"]


def test_a_job_whose_grant_cannot_be_read_is_not_paid_for_in_silence(simulate):
    sim = simulate(start_timeout=60)
    sim.slurm.failing = {"describe"}
    sim.target("small", 2)
    sim.run(20)
    assert told(sim, "waiting for Slurm: Unable to contact")
    sim.run(200)
    assert "cannot be read: Unable to contact" in sim.ledger.kinds["small"].failure
    assert not sim.slurm.jobs


def test_jobs_that_always_end_as_they_start_are_not_submitted_for_ever(simulate):
    sim = simulate(nodes=100)
    sim.slurm.state, sim.slurm._take_lease = "COMPLETED", lambda job: None
    sim.target("small", 2)
    sim.run(600)
    assert "never reached the driver" in sim.ledger.kinds["small"].failure
    assert len(sim.calls("submit")) == 5


def test_a_limit_is_tried_again_ever_more_slowly(simulate):
    sim = simulate()
    sim.slurm.submissions = ["AssocMaxSubmitJobLimit"] * 6
    sim.target("small", 2)
    sim.run(120)
    gaps = [b - a for a, b in itertools.pairwise(sim.calls("submit"))]
    assert len(gaps) == 6
    assert all(later > 1.5 * earlier for earlier, later in itertools.pairwise(gaps))
    assert sim.running()["small"] == 2
