"""The ledger's promises hold, whatever happens."""

from dataclasses import replace

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from simulation import KINDS, Simulation

from dask_slurmpool import JobRefusedError
from dask_slurmpool.model.targets import UNLIMITED, Adapt
from dask_slurmpool.slurm.site import Unavailable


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
