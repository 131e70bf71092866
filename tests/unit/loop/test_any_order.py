"""Whatever happens, the work is done or an error is raised, and no job is left."""

import copy
import re
from dataclasses import replace

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from simulation import EDGES, WITH_GPUS, Simulation

from dask_slurmpool.model.targets import UNLIMITED, Adapt, Observation
from dask_slurmpool.planning.diagnostics import Diagnosis, Diagnostics
from dask_slurmpool.planning.plan import plan
from dask_slurmpool.planning.recovery import recover
from dask_slurmpool.planning.targets import worker_targets
from dask_slurmpool.planning.walltime import Margins, review_walltimes

kinds = st.sampled_from(list(WITH_GPUS))
partitions = st.sets(st.sampled_from(["main", "gpu"]))
calls = st.sets(st.sampled_from(["submit", "query", "describe", "cancel"]), max_size=2)
words = st.sampled_from(["AssocMaxSubmitJobLimit", "Who knows", "Invalid qos specification"])


class AnythingCanHappen(RuleBasedStateMachine):
    """Grants, losses, failing calls, unexpected errors and changes of mind, in any order."""

    sim = None

    @initialize(
        max_nodes=st.sampled_from([None, 4]),
        walltime=st.sampled_from([150, 10**6]),
        drain_takes=st.sampled_from([0, 3, 40]),
        shared=st.booleans(),
        progress=st.sampled_from([None, "ready"]),
    )
    def begin(self, max_nodes, walltime, drain_takes, shared, progress):
        self.sim = Simulation(
            WITH_GPUS, 12, max_nodes=max_nodes, walltime=walltime, start_timeout=60, shared=shared
        )
        self.sim.work.drain_takes, self.sim.slurm.tells_progress = drain_takes, progress
        self.max_nodes, self.walltime = max_nodes, walltime
        self.sim.target(None, 2)
        self.sim.run(0.001)

    @rule(kind=kinds, number=st.integers(0, 40))
    def scale(self, kind, number):
        self.sim.target(kind, number)

    @rule(kind=st.none() | kinds, most=st.integers(0, 40))
    def adapt(self, kind, most):
        self.sim.target(kind, Adapt(maximum=UNLIMITED._replace(workers=most)))

    @rule(kind=kinds, tasks=st.integers(0, 100), waiting=st.integers(0, 100))
    def submit(self, kind, tasks, waiting):
        self.sim.work.demand[kind] = replace(self.sim.work.demand[kind], waiting=waiting)
        self.sim.work.set_tasks(kind, tasks)

    @rule(seconds=st.sampled_from([0.0005, 0.01, 0.3, 2, 45]))
    def wait(self, seconds):
        self.sim.run(seconds)

    @rule(failing=calls, hanging=calls, closed=partitions)
    def disturb_slurm(self, failing, hanging, closed):
        vars(self.sim.slurm).update(failing=failing, hanging=hanging, closed=closed)
        self.sim.do(self.sim.slurm.schedule)

    @precondition(lambda self: self.sim.slurm.shared and not self.sim.slurm.jobs)
    @rule(cores=st.sampled_from([7, 16]), seconds=st.sampled_from([5, 100]))
    def let_others_fill_the_nodes(self, cores, seconds):
        slurm = self.sim.slurm
        if (
            all(size.cores == 16 for size in slurm.free["main"].values())
            and len(slurm.free["main"]) == 12
        ):
            slurm.occupy(cores)
            self.sim.loop.call_later(seconds, slurm.occupy, -cores)

    @rule(refusing=partitions, words=words)
    def refuse_submissions(self, refusing, words):
        self.sim.slurm.refusing = dict.fromkeys(refusing, words)

    @rule()
    def leave_a_submission_unanswered(self):
        self.sim.slurm.submissions.append("unconfirmed")

    @rule(edge=st.sampled_from(EDGES), times=st.integers(1, 3))
    def raise_unexpectedly(self, edge, times):
        self.sim.spoil(*edge, times)

    @rule(events=st.integers(0, 5), drains=st.integers(0, 5))
    def miss_events_and_break_drains(self, events, drains):
        self.sim.work.missed_events, self.sim.work.failing_drains = events, drains

    @rule(number=st.integers(1, 60), kind=kinds)
    def let_a_worker_get_stuck(self, number, kind):
        self.sim.agents.stuck.add(f"{kind}-{number}")

    @precondition(lambda self: self.sim.slurm.jobs)
    @rule(index=st.integers(0, 99), noticed=st.booleans())
    def lose_a_job(self, index, noticed):
        jobs = list(self.sim.slurm.jobs)
        self.sim.do(self.sim.slurm.end, jobs[index % len(jobs)], noticed)

    @precondition(lambda self: self.sim.agents.workers)
    @rule(index=st.integers(0, 99))
    def kill_an_agent(self, index):
        nodes = list(self.sim.agents.workers)
        self.sim.do(self.sim.agents.kill, nodes[index % len(nodes)])

    @invariant()
    def no_job_runs_more_than_it_has(self):
        agents = self.sim.agents
        for node, workers in agents.workers.items():
            if job := self.sim.slurm.jobs.get(agents.job_of.get(node)):
                left = job.size
                for kind in workers.values():
                    left = left.minus(kind.size)
                assert min(left) >= 0

    @invariant()
    def only_successors_exceed_max_nodes(self):
        if self.max_nodes and self.walltime > 150 and not self.sim.slurm.shared:
            assert len(self.sim.jobs.allocations()) <= self.max_nodes

    @invariant()
    def the_planner_changes_nothing_that_it_is_given(self):
        state = self.sim.reconciler._state

        def contents():
            tables = vars(state) | vars(state.ledger)
            return {name: copy.copy(table) for name, table in tables.items() if name != "ledger"}

        before, holdings, now = contents(), state.ledger.holdings(), self.sim.loop.now + 100
        demand = {name: self.sim.work.demand[name] for name in state.kinds}
        wanted = worker_targets(state, holdings, Observation(demand), now)
        list(plan(holdings, wanted, now))
        list(review_walltimes(state, Observation(demand), Margins(), now))
        list(recover(state, holdings, lambda name: "absent", now))
        Diagnostics(state, holdings, wanted, Observation(demand), Diagnosis(), now).run([], 0)
        assert contents() == before

    def teardown(self):
        if self.sim:
            try:
                self.finish()
            finally:
                self.sim.close()

    def finish(self):
        sim = self.sim
        sim.run(1)
        sim.slurm.submissions, sim.slurm.refusing = [], {}
        sim.agents.stuck.clear()
        self.disturb_slurm(set(), set(), set())
        sim.work.finishing = True
        sim.work.failed.clear()
        for kind, workers in {"small": 20, "large": 1, "gpu": 2}.items():
            sim.work.set_tasks(kind, 50)
            sim.target(kind, workers)
        for _ in range(60):
            if any(demand.tasks for demand in sim.work.demand.values()):
                sim.run(10)
        assert not sim.closed
        assert not any(demand.tasks for demand in sim.work.demand.values())
        # Slurm's past refusals are no reason to fail now. A fault that was under way is.
        for error in sim.work.failed.values():
            assert re.search("ZeroDivisionError|still starting|cannot be read", str(error))
        sim.target(None, 0)
        sim.run(100)
        assert (sim.slurm.jobs, sim.ledger.allocations, sim.work.workers) == ({}, (), set())
        assert not any(sim.agents.workers.values())
        sim.target("small", 20)
        sim.run(0.6)
        sim.close_pool()
        sim.run(10)
        assert not sim.slurm.jobs


def test_seeded_runs():
    quick = settings(max_examples=60, stateful_step_count=40, phases=[Phase.generate])
    run_state_machine_as_test(AnythingCanHappen, settings=quick)


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_runs_with_fresh_seeds():
    fresh = settings(max_examples=1500, stateful_step_count=60, derandomize=False, print_blob=True)
    run_state_machine_as_test(AnythingCanHappen, settings=fresh)
