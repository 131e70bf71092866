"""Silent nodes, dead agents, missed events and unexpected errors."""

import pytest
from simulation import EDGES
from support import told

from dask_slurmpool import SlurmPoolError
from dask_slurmpool.model.ledger import NodeKey


@pytest.fixture
def pool(simulate):
    def pool(nodes, **arguments):
        sim = simulate(**arguments)
        sim.work.set_tasks("small", 1)
        sim.target("small", 16 * nodes)
        sim.run(5)
        return sim

    return pool


def jobs(sim):
    return [held.job_id for held in sim.ledger.held]


def silence(sim, *nodes):
    sim.leases.silent_since = dict.fromkeys(nodes, sim.loop.now)


@pytest.mark.parametrize("nodes", [1, 3])
@pytest.mark.parametrize("seconds", [20, 110])
def test_when_the_servers_host_is_cut_off_jobs_are_kept(pool, nodes, seconds):
    sim = pool(nodes)
    before = jobs(sim)
    silence(sim, *sim.slurm.names)
    sim.slurm.down = True
    sim.run(seconds)
    sim.slurm.down = False
    for name in sorted(sim.slurm.names):  # each is heard again at its own next probe
        del sim.leases.silent_since[name]
        sim.run(1.5)
    sim.run(60)
    assert jobs(sim) == before
    assert told(sim, "this host may have lost the network")


def test_they_are_given_up_at_lease_timeout(pool):
    sim = pool(3, lease_timeout=300)
    silence(sim, *sim.slurm.names)
    sim.slurm.down = True
    sim.run(298)
    assert len(sim.ledger.nodes) == 3
    sim.run(4)
    assert not sim.ledger.nodes


@pytest.mark.parametrize("nodes", [1, 3])
def test_one_silent_node_gets_thirty_seconds(pool, nodes):
    sim = pool(nodes)
    silence(sim, "n0000")
    sim.run(28)
    assert "1" in jobs(sim)
    sim.run(2.5)
    assert "1" not in jobs(sim)


def test_a_task_may_be_blamed_for_its_agent_or_its_jobs_memory_but_not_for_a_lost_job(pool):
    sim = pool(3)
    sim.do(sim.slurm.end, "1", True, "PREEMPTED")
    sim.do(sim.slurm.end, "2", False, "CANCELLED")
    sim.run(100)
    assert not sim.work.blamed
    sim.do(sim.agents.kill, NodeKey(3, "n0002"))
    sim.run(5)
    sim.do(sim.slurm.end, "3", True, "OUT_OF_MEMORY")
    sim.run(5)
    assert sim.work.blamed == ["The agent on n0002 ended", "Job 3 ran out of memory"]
    assert told(sim, "The agent on n0002 ended, with 16 workers.")


def test_each_loss_is_reported(pool):
    sim = pool(1)
    for _ in range(4):
        sim.do(sim.agents.kill, NodeKey(1, "n0000"))
        sim.run(10)
    assert sum("The agent on n0000 ended" in entry.text for entry in sim.ledger.events) == 4


def test_missed_events_are_made_up_for(simulate):
    sim = simulate()
    sim.work.missed_events = 10**6
    sim.target("small", 20)
    sim.run(10)
    assert sim.running()["small"] == 20
    sim.do(sim.work.disconnect, "small-1")
    sim.run(10)
    assert sim.running()["small"] == 19
    sim.target("small", 0)
    sim.run(10)
    assert not sim.slurm.jobs


@pytest.mark.parametrize("failures", [1, 10**6])
def test_a_drain_that_raises_does_not_hold_its_node(pool, failures):
    sim = pool(2)
    sim.work.failing_drains = failures
    sim.target("small", 16)
    sim.run(30)
    assert len(sim.slurm.jobs) == 1
    assert told(sim, "The drain broke")


@pytest.mark.parametrize(("backend", "method"), EDGES)
def test_one_unexpected_error_costs_neither_the_run_nor_a_job(simulate, backend, method):
    sim = simulate()
    sim.slurm.tells_progress = "ready"
    sim.spoil(backend, method)
    sim.target("small", 20)
    sim.run(10)
    if method == "prepare":
        assert "ZeroDivisionError" in sim.ledger.kinds["small"].failure
        sim.target("small", 20)
    sim.do(sim.slurm.end, "1")
    sim.run(10)
    assert sim.running()["small"] == 20
    sim.target("small", 4)
    sim.run(15)
    assert (sim.running()["small"], len(sim.slurm.jobs)) == (4, 1)
    sim.close_pool()
    sim.run(10)
    assert not sim.slurm.jobs


@pytest.mark.parametrize("step", ["agents.leave_all", "agents.have_left", "slurm.query"])
def test_close_cancels_the_jobs_whatever_fails_before(pool, step):
    sim = pool(2)
    sim.slurm.self_cancel_takes = 10**6
    sim.spoil(*step.split("."))
    sim.close_pool()
    assert not sim.slurm.jobs


def test_a_loop_that_keeps_failing_closes_the_pool_and_says_why(pool):
    sim = pool(2)
    sim.spoil("work", "observe", 10**6)
    sim.run(50)
    assert len(sim.slurm.jobs) == 2
    sim.run(20)
    assert not sim.slurm.jobs
    with pytest.raises(SlurmPoolError, match=r"kept failing with ZeroDivisionError\('work.observe"):
        sim.loop.run_until_complete(sim.reconciler.next_snapshot(at_once=True))
