"""What is retried when Slurm fails or refuses, and what one failure may not block."""

import math

import pytest
from simulation import WITH_GPUS
from support import told

from dask_slurmpool.model.jobs import TimeLimits

TRANSIENT = [
    "Required partition not available (inactive or drain)",
    "System submissions disabled",
    "MaxSubmitJobsPerAccount\nJob violates accounting/QOS policy",
    "Communication connection failure",
    "Munge encode failed\nProtocol authentication error",
]
UNKNOWN = "The filter is being rewritten"


@pytest.fixture
def busy(simulate):
    """Makes a pool whose first job has been granted, and has work."""

    def busy(**arguments):
        sim = simulate(**arguments)
        sim.work.set_tasks("small", 1)
        sim.target("small", 4)
        sim.run(5)
        return sim

    return busy


@pytest.mark.parametrize("words", TRANSIENT)
def test_a_first_request_outlasts_what_is_known_to_pass(simulate, words):
    sim = simulate()
    sim.slurm.refusing = {"main": words}
    sim.target("small", 2)
    sim.run(1000)
    assert told(sim, words.splitlines()[0])
    sim.slurm.refusing = {}
    sim.run(80)
    assert sim.running()["small"] == 2


@pytest.mark.parametrize(
    ("words", "seconds"), [("invalid partition specified", 1), (UNKNOWN, 5), ("No; try again", 45)]
)
def test_any_other_first_request_fails_soon_in_slurms_words(simulate, words, seconds):
    sim = simulate()
    sim.slurm.refusing = {"main": words}
    sim.target("small", 100)
    sim.run(seconds)
    assert words in sim.ledger.kinds["small"].failure
    calls = len(sim.calls("submit"))
    sim.run(600)
    assert len(sim.calls("submit")) == calls


@pytest.mark.parametrize("words", [UNKNOWN, "No; try again", *TRANSIENT])
def test_a_request_that_has_been_granted_is_retried_for_as_long_as_it_is_wanted(busy, words):
    sim = busy()
    sim.slurm.refusing = {"main": words}
    sim.do(sim.slurm.end, "1")
    sim.run(2000)
    assert words.splitlines()[0] in sim.ledger.pending[0].reason
    sim.slurm.refusing = {}
    sim.run(80)
    assert (sim.running()["small"], sim.work.failed) == (4, {})


@pytest.mark.parametrize(("seconds", "fails"), [(40, False), (200, True)])
def test_even_a_terminal_reason_must_last_if_the_request_has_been_granted(busy, seconds, fails):
    sim = busy()
    sim.slurm.refusing = {"main": "Invalid account or account/partition combination specified"}
    sim.do(sim.slurm.end, "1")
    sim.run(seconds)
    sim.slurm.refusing = {}
    sim.run(80)
    assert ("small" in sim.work.failed, sim.running()["small"]) == (fails, 0 if fails else 4)


def test_a_successor_comes_in_time_after_an_outage_that_ends_just_before_the_drain(busy):
    sim = busy(walltime=1800)
    sim.run(1500)
    sim.slurm.down = True
    sim.run(235)
    sim.slurm.down = False
    for _ in range(100):
        sim.run(1)
        assert sim.running()["small"] >= 4


@pytest.mark.parametrize("trouble", ["full queue", "QOSMaxSubmitJobPerUserLimit"])
def test_one_partition_does_not_hold_up_another(simulate, trouble):
    sim = simulate(WITH_GPUS)
    sim.slurm.closed = {"gpu"}
    sim.slurm.refusing = {} if trouble == "full queue" else {"gpu": trouble}
    sim.target("gpu", 200)
    sim.run(300)
    assert len(sim.slurm.jobs) == (64 if trouble == "full queue" else 0)
    sim.target("small", 2)
    sim.run(2)
    assert sim.running()["small"] == 2


@pytest.mark.parametrize("how", ["failing", "hanging"])
@pytest.mark.parametrize("call", ["cancel", "query"])
def test_one_failing_call_blocks_no_other(busy, call, how):
    sim = busy()
    setattr(sim.slurm, how, {call})
    sim.slurm.self_cancel_takes = 10_000
    sim.target("small", 0)
    sim.run(200)
    assert ("1" in sim.slurm.jobs) == (call == "cancel")
    sim.slurm.submissions = ["Communication connection failure"]
    sim.target("small", 2)
    sim.run(4)
    assert sim.running()["small"] == 2


def test_a_job_that_could_not_be_cancelled_for_hours_is_cancelled_in_the_end(busy):
    sim = busy()
    sim.slurm.failing, sim.slurm.self_cancel_takes = {"cancel"}, 10**6
    sim.target("small", 0)
    sim.run(5000)
    assert told(sim, "did not cancel")
    sim.slurm.failing = set()
    sim.run(200)
    assert not sim.slurm.jobs


def test_unanswered_submissions_in_two_partitions_are_not_mixed_up(simulate):
    sim = simulate(WITH_GPUS)
    sim.slurm.submissions = ["unconfirmed"] * 2
    sim.target(None, 1)
    sim.run(20)
    assert sim.running() == {"small": 1, "large": 1, "gpu": 1}
    held = {held.job_id: held.nodes for held in sim.ledger.held}
    assert held == {job.id: (job.node,) for job in sim.slurm.jobs.values()}


def test_a_renamed_job_is_followed_and_cancelled_by_its_id(busy):
    sim = busy()
    sim.slurm.jobs["1"].renamed, sim.slurm.self_cancel_takes = True, 10**6
    sim.run(200)
    assert [held.job_id for held in sim.ledger.held] == ["1"]
    sim.close_pool()
    assert not sim.slurm.jobs


@pytest.mark.parametrize(
    ("reason", "partitions", "fails_within"),
    [
        ("PartitionTimeLimit", {"short": 600}, 2),
        ("PartitionConfig", {"short": 600}, 2),
        ("PartitionTimeLimit", {"short": 600, "tiny": 60}, 2),
        ("PartitionTimeLimit", {"short": 600, "long": math.inf}, None),
        ("QOSMaxCpuPerJobLimit", {"one": math.inf, "two": math.inf}, None),
        ("QOSMaxCpuPerJobLimit", {"one": math.inf}, 8),
        ("DependencyNeverSatisfied", {"one": math.inf, "two": math.inf}, 2),
        ("PartitionNodeLimit", {"one": math.inf}, 200),
        ("QOSMaxJobsPerUserLimit", {"one": math.inf}, None),
    ],
)
def test_a_queued_job_fails_only_once_it_is_confirmed_that_it_cannot_start(
    simulate, reason, partitions, fails_within
):
    sim = simulate()
    sim.slurm.closed, sim.slurm.reason = {"main"}, reason
    sim.slurm.limits = TimeLimits(1800, partitions)
    sim.target("small", 1)
    sim.run(fails_within or 2000)
    failure = sim.ledger.kinds["small"].failure
    assert (bool(failure), list(sim.slurm.jobs)) == ((True, []) if fails_within else (False, ["1"]))
    if max(partitions.values()) < 1800:
        assert (
            "`walltime`, 00:30:00, is over the time limit: 00:10:00 in partition short" in failure
        )


@pytest.mark.parametrize("reason", ["InvalidAccount", "PartitionNodeLimit", "BadConstraints"])
def test_a_reason_that_passes_cancels_nothing(simulate, reason):
    sim = simulate()
    sim.slurm.closed, sim.slurm.reason = {"main"}, reason
    sim.target("small", 1)
    sim.run(50)
    sim.slurm.reason = "Resources"
    sim.run(500)
    assert list(sim.slurm.jobs) == ["1"]


def test_a_job_whose_salloc_has_exited_is_not_paid_for_until_start_timeout(simulate):
    sim = simulate()
    sim.slurm.tells_progress, sim.slurm.lease_takes = "abandoned", 10_000
    sim.target("small", 1)
    sim.run(4)
    assert "1" not in sim.slurm.jobs
