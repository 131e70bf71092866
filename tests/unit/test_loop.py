"""The loop's rules, on a virtual clock."""

import itertools
from dataclasses import replace

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from simulation import GIB, Simulation

from dask_slurmpool import JobRefusedError, LaunchError, NoRoomError
from dask_slurmpool.planning.actions import Load
from dask_slurmpool.planning.adapting import UNLIMITED, Adapt, Budget, Demand
from dask_slurmpool.slurm.site import Unavailable

KINDS = {
    "small": {"cores": 1, "memory": "2GiB"},
    "large": {"cores": 8, "memory": "40GiB", "imports": ["json"]},
}


@pytest.fixture
def simulate():
    made = []
    yield lambda **arguments: made.append(Simulation(KINDS, **arguments)) or made[-1]
    for simulation in made:
        simulation.close()


def calls(sim, name=None, since=0):
    return [at for at, what in sim.slurm.calls if at > since and name in (None, what)]


def told(sim, words):
    return any(words in entry.text for entry in sim.ledger.events)


@pytest.mark.parametrize("workers", [1, 800])
def test_an_idle_pool_makes_at_most_one_call_a_minute_whatever_its_size(simulate, workers):
    sim = simulate(nodes=50)
    sim.wish("small", workers)
    sim.run(10)
    since = sim.loop.now
    sim.run(600)
    times = calls(sim, since=since)
    assert len(times) > 5
    assert all(b - a >= 60 for a, b in itertools.pairwise(times))


@pytest.mark.parametrize("fault", [{"down": True}, {"state": "NEVER_HEARD_OF"}])
def test_a_failed_query_or_an_unknown_word_tears_nothing_down(simulate, fault):
    sim = simulate()
    sim.wish("small", 20)
    sim.run(5)
    before = sim.ledger.nodes
    vars(sim.slurm).update(fault)
    sim.run(600)
    assert sim.ledger.nodes == before


def test_a_job_that_slurm_has_forgotten_has_ended(simulate):
    sim = simulate()
    sim.wish("small", 2)
    sim.run(5)
    sim.work.set_tasks("small", 1)
    sim.do(sim.slurm.end, "1", False)
    sim.run(30)
    assert [held.job_id for held in sim.ledger.held] == ["2"]
    assert told(sim, "Slurm no longer knows it")


def test_agents_start_before_a_jobs_lease_and_workers_only_after_it(simulate):
    sim = simulate()
    vars(sim.slurm).update(tells_progress=True, lease_takes=10)
    sim.wish("small", 2)
    sim.run(9)
    assert sim.agents.warmed == [("n0000", "small")]
    assert not sim.ledger.held
    assert not sim.agents.launches
    sim.run(3)
    assert sim.running()["small"] == 2
    assert len(calls(sim, "describe")) == 1


@pytest.mark.parametrize("ending", ["unwanted", "cancelled", "no lease"])
def test_agents_that_started_early_end_with_a_job_that_never_gets_its_lease(simulate, ending):
    sim = simulate(start_timeout=30)
    vars(sim.slurm).update(tells_progress=True, lease_takes=1000)
    sim.wish("small", 2)
    sim.run(5)
    (first,) = sim.agents.workers
    if ending == "unwanted":
        sim.wish("small", 0)
    elif ending == "cancelled":
        sim.do(sim.slurm.end, "1")
    sim.run(120)
    assert first not in sim.agents.workers
    assert "1" not in sim.slurm.jobs


def test_a_job_is_cancelled_once_its_agents_have_left(simulate):
    sim = simulate()
    sim.agents.leaving_takes = 0.75
    sim.wish("small", 2)
    sim.run(5)
    sim.wish("small", 0)
    sim.run(0.7)
    assert list(sim.slurm.jobs) == ["1"]
    sim.run(0.3)
    assert not sim.slurm.jobs


@pytest.mark.parametrize(("waiting", "nodes"), [(0, 0), (16, 1), (17, 2), (10_000, 3)])
def test_a_later_stage_is_warmed_once_on_the_held_nodes_that_it_could_fill(
    simulate, waiting, nodes
):
    sim = simulate(size=(16, 128 * GIB, 0))
    sim.wish("small", 48)
    sim.wish("large", Adapt())
    sim.work.demand["large"] = Demand(waiting=waiting)
    sim.run(0.9)
    assert not sim.agents.warmed  # the others' workers are still starting
    sim.run(60)
    assert [kind for _, kind in sim.agents.warmed] == ["large"] * nodes
    assert len(set(sim.agents.warmed)) == nodes
    assert len(sim.slurm.jobs) == 3
    assert sim.running() == {"small": 48, "large": 0}


@pytest.mark.parametrize("came_for", ["waiting tasks", "workers that have gone"])
def test_an_agent_without_workers_stays_only_while_one_would_fit_in_memory(simulate, came_for):
    sim = simulate()
    sim.wish("small", 1)
    sim.wish("large", 1 if came_for == "workers that have gone" else Adapt())
    sim.work.demand["large"] = Demand(waiting=1)
    sim.run(5)
    sim.wish("large", Adapt())
    sim.run(10)
    sim.wish("small", 12)
    sim.run(10)
    assert (len(sim.ledger.nodes), sim.agents.cooled) == (1, [])
    sim.wish("small", 13)
    sim.run(60)
    assert sim.agents.cooled == [("n0000", "large")]
    assert len(sim.agents.warmed) == (came_for == "waiting tasks")


def test_a_submission_that_got_no_answer_is_found_and_not_doubled(simulate):
    sim = simulate()
    sim.slurm.submissions = ["unconfirmed"]
    sim.wish("small", 2)
    sim.run(10)
    assert list(sim.slurm.jobs) == [held.job_id for held in sim.ledger.held] == ["1"]


def test_a_job_whose_grant_cannot_be_read_is_not_paid_for_in_silence(simulate):
    sim = simulate(start_timeout=60)
    sim.slurm.secretive = True
    sim.wish("small", 2)
    sim.run(20)
    assert told(sim, "waiting for Slurm: Invalid job id")
    sim.run(200)
    assert "cannot be read: Invalid job id" in sim.ledger.kinds["small"].failure
    assert not sim.slurm.jobs


def test_jobs_that_always_end_as_they_start_are_not_submitted_for_ever(simulate):
    sim = simulate(nodes=100)
    sim.slurm.state, sim.slurm._take_lease = "COMPLETED", lambda job: None
    sim.wish("small", 2)
    sim.run(600)
    assert "never reached the driver" in sim.ledger.kinds["small"].failure
    assert len(calls(sim, "submit")) == 5


def test_a_limit_is_tried_again_ever_more_slowly(simulate):
    sim = simulate()
    sim.slurm.submissions = [Unavailable("AssocMaxSubmitJobLimit")] * 6
    sim.wish("small", 2)
    sim.run(120)
    gaps = [b - a for a, b in itertools.pairwise(calls(sim, "submit"))]
    assert len(gaps) == 6
    assert all(later > 1.5 * earlier for earlier, later in itertools.pairwise(gaps))
    assert sim.running()["small"] == 2


def test_a_refusal_ends_one_kind_until_it_is_scaled_again(simulate):
    sim = simulate()
    sim.slurm.submissions = [JobRefusedError("no")]
    sim.wish("large", 3)
    sim.run(60)
    assert (sim.ledger.kinds["large"].failure, len(calls(sim, "submit"))) == ("no", 1)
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


def test_new_nodes_at_most_double_and_an_unbounded_adapt_stops_at_eight(simulate):
    sim = simulate(nodes=100)
    sim.work.set_tasks("small", 10_000)
    sim.wish("small", Adapt())
    counts = []
    for _ in range(200):
        sim.run(0.1)
        counts.append(len(sim.ledger.allocations))
    assert [count for count, _ in itertools.groupby(counts)] == [1, 2, 4, 8]
    assert told(sim, "stops at 8 nodes")


def test_a_minimum_or_a_maximum_lifts_the_cap_of_eight(simulate):
    sim = simulate(nodes=100)
    sim.wish("small", Adapt(minimum=Budget(200, 0, 0)))
    sim.run(20)
    assert sim.running()["small"] == 200
    sim.work.set_tasks("small", 10_000)
    sim.wish("small", Adapt(maximum=UNLIMITED._replace(workers=300)))
    sim.run(20)
    assert sim.running()["small"] == 300


def test_measured_task_lengths_limit_new_nodes(simulate):
    sim = simulate(nodes=100)
    sim.work.set_tasks("small", 100_000, duration=0.001)
    sim.wish("small", Adapt())
    sim.run(60)
    assert (len(sim.slurm.jobs), sim.running()["small"]) == (1, 16)


def test_shared_bounds_hold_across_kinds_and_starve_none(simulate):
    sim = simulate()
    for kind in KINDS:
        sim.work.set_tasks(kind, 1000)
    sim.wish(tuple(KINDS), Adapt(maximum=UNLIMITED._replace(cores=32)))
    sim.run(30)
    assert sim.running() == {"small": 16, "large": 2}


def test_idle_workers_go_after_wait_count_and_their_node_after_idle_timeout(simulate):
    sim = simulate(idle_timeout=60)
    sim.work.set_tasks("small", 4)
    sim.wish("small", Adapt(interval=1, wait_count=5))
    sim.run(10)
    sim.work.set_tasks("small", 0)
    for seconds, workers, jobs in (4.5, 4, 1), (2, 0, 1), (57, 0, 1), (4, 0, 0):
        sim.run(seconds)
        assert (sim.running()["small"], len(sim.slurm.jobs)) == (workers, jobs)


def test_adaptive_shrinking_spares_busy_workers_and_leaves_room_for_data(simulate):
    sim = simulate()
    sim.work.set_tasks("small", 8)
    sim.wish("small", Adapt())
    sim.run(10)
    sim.work.loads = {"small-1": Load(tasks=1), "small-2": Load(pinned=True)}
    sim.work.demand["small"] = Demand(bytes_held=3 * GIB, holds_data=True)
    sim.run(10)
    assert sim.running()["small"] == 3
    sim.work.demand["small"] = Demand()
    sim.run(10)
    assert {worker.name for worker in sim.ledger.workers} == set(sim.work.loads)


def test_idle_workers_make_room_before_another_node_is_paid_for(simulate):
    sim = simulate()
    sim.work.set_tasks("small", 16)
    sim.wish(tuple(KINDS), Adapt(wait_count=600))
    sim.run(5)
    sim.work.set_tasks("small", 0)
    sim.work.set_tasks("large", 1)
    sim.run(3)
    assert (sim.running(), len(calls(sim, "submit"))) == ({"small": 0, "large": 1}, 1)


def test_tasks_fail_only_when_no_room_can_be_made(simulate):
    sim = simulate(max_nodes=1)
    sim.wish("small", 16)
    sim.run(5)
    sim.work.set_tasks("large", 1)
    sim.wish("large", Adapt())
    sim.run(5)
    assert isinstance(sim.work.failed.pop("large"), NoRoomError)
    sim.work.set_tasks("small", 1000)
    sim.wish("small", Adapt())
    sim.run(10)
    assert sim.running() == {"small": 8, "large": 1}
    assert not sim.work.failed


def test_a_successor_comes_before_the_walltime_and_may_exceed_max_nodes(simulate):
    sim = simulate(walltime=600, max_nodes=1)
    sim.work.set_tasks("small", 1)
    sim.wish("small", 4)
    sim.run(5)
    most_jobs = 0
    for _ in range(3000):
        sim.run(1)
        assert sim.running()["small"] >= 4
        assert all(job.ends_at > sim.loop.now + 10 for job in sim.slurm.jobs.values())
        most_jobs = max(most_jobs, len(sim.slurm.jobs))
    assert (most_jobs, len(calls(sim, "submit"))) == (2, 6)


def test_a_long_queue_brings_the_next_request_forward(simulate):
    sim = simulate(walltime=3600)
    sim.work.set_tasks("small", 1)
    sim.slurm.closed = True
    sim.wish("small", 1)
    sim.run(1000)
    sim.slurm.closed = False
    sim.do(sim.slurm.schedule)
    sim.run(3600 - 1000)
    assert len(calls(sim, "submit")) == 2


@pytest.mark.parametrize("wish", [32, Adapt(minimum=Budget(32, 0, 0))])
def test_a_forgotten_pool_is_not_renewed_and_new_tasks_bring_it_back(simulate, wish):
    sim = simulate(walltime=600)
    sim.wish("small", wish)
    sim.run(595)
    assert sim.running()["small"] == 32
    sim.run(3000)
    assert (len(calls(sim, "submit")), sim.slurm.jobs) == (2, {})
    sim.work.set_tasks("small", 1)
    sim.run(5)
    assert sim.running()["small"] == 32
    assert not sim.work.failed


class AnythingCanHappen(RuleBasedStateMachine):
    """Grants, losses, failed calls and changes of mind, in any order."""

    @initialize(max_nodes=st.sampled_from([None, 4]), walltime=st.sampled_from([100, 10**6]))
    def begin(self, max_nodes, walltime):
        self.sim = Simulation(KINDS, nodes=12, max_nodes=max_nodes, walltime=walltime)
        self.max_nodes, self.walltime = max_nodes, walltime

    @rule(kind=st.sampled_from(list(KINDS)), number=st.integers(0, 40))
    def scale(self, kind, number):
        self.sim.wish(kind, number)

    @rule(kinds=st.sampled_from([("small",), ("large",), tuple(KINDS)]), most=st.integers(0, 40))
    def adapt(self, kinds, most):
        self.sim.wish(kinds, replace(Adapt(), maximum=UNLIMITED._replace(workers=most)))

    @rule(kind=st.sampled_from(list(KINDS)), tasks=st.integers(0, 100))
    def submit(self, kind, tasks):
        self.sim.work.set_tasks(kind, tasks)

    @rule(kind=st.sampled_from(list(KINDS)), tasks=st.integers(0, 100))
    def submit_a_later_stage(self, kind, tasks):
        self.sim.work.demand[kind] = replace(self.sim.work.demand[kind], waiting=tasks)

    @rule(tells=st.booleans())
    def change_what_salloc_tells(self, tells):
        self.sim.slurm.tells_progress = tells

    @rule(seconds=st.sampled_from([0.0005, 0.01, 0.3, 2, 45]))
    def wait(self, seconds):
        self.sim.run(seconds)

    @rule(down=st.booleans(), closed=st.booleans())
    def change_slurms_mood(self, down, closed):
        self.sim.slurm.down, self.sim.slurm.closed = down, closed
        self.sim.do(self.sim.slurm.schedule)

    @rule(outcome=st.sampled_from(["unconfirmed", Unavailable("busy"), JobRefusedError("no")]))
    def spoil_a_submission(self, outcome):
        self.sim.slurm.submissions.append(outcome)

    @precondition(lambda self: self.sim.slurm.jobs)
    @rule(index=st.integers(0, 99), noticed=st.booleans())
    def lose_a_job(self, index, noticed):
        jobs = list(self.sim.slurm.jobs)
        self.sim.do(self.sim.slurm.end, jobs[index % len(jobs)], noticed)

    @precondition(lambda self: self.sim.agents.workers)
    @rule(index=st.integers(0, 99))
    def kill_an_agent(self, index):
        nodes = list(self.sim.agents.workers)
        self.sim.agents.kill(nodes[index % len(nodes)])

    @invariant()
    def no_node_is_overbooked(self):
        for node in self.sim.ledger.nodes:
            assert min(node.free) >= 0

    @invariant()
    def only_successors_exceed_max_nodes(self):
        if self.max_nodes and self.walltime > 100:
            assert len(self.sim.ledger.allocations) <= self.max_nodes

    def teardown(self):
        """Once the faults stop, the pool comes to hold what is wanted, and then nothing."""
        if not (sim := getattr(self, "sim", None)):
            return
        try:
            sim.run(1)
            sim.slurm.submissions.clear()
            self.change_slurms_mood(down=False, closed=False)
            sim.work.set_tasks("small", 1)
            sim.run(2)
            sim.wish("small", 20)
            sim.wish("large", 2)
            sim.run(150)
            assert sim.running()["small"] >= 20
            assert sim.running()["large"] >= 2
            booked = {worker.name for worker in sim.ledger.workers}
            assert booked == set().union(*sim.agents.workers.values())
            sim.wish(tuple(KINDS), 0)
            sim.run(5)
            assert (sim.slurm.jobs, sim.ledger.allocations, sim.agents.workers) == ({}, (), {})
        finally:
            sim.close()


TestAnythingCanHappen = AnythingCanHappen.TestCase
TestAnythingCanHappen.settings = settings(max_examples=60, stateful_step_count=40)
