"""The pool stays within the driver's limit on open files."""

from simulation import GIB

from dask_slurmpool.planning.adapting import UNLIMITED, Adapt


def test_a_pool_stops_at_the_limit_and_pays_for_no_node_beyond_it(simulate):
    sim = simulate(nodes=100)
    sim.files.most = 1024
    sim.wish("small", 1000)
    sim.run(60)
    assert sim.running()["small"] == 194  # 924 files, at 4 each and 12 for every 16
    assert len(sim.calls("submit")) == len(sim.slurm.jobs) == 13
    assert sim.told("stops at 194 workers")


def test_a_pool_that_fits_hears_nothing_of_it(simulate):
    sim = simulate(nodes=100)
    sim.files.most = 1024
    sim.wish("small", 194)
    sim.run(60)
    assert (sim.running()["small"], sim.files.allowed) == (194, 1022)
    assert not sim.told("stops at")


def test_a_greedy_kind_gives_way_to_a_later_one_and_no_task_fails(simulate):
    sim = simulate(nodes=100, size=(16, 128 * GIB, 0))
    sim.files.most = 1024
    sim.work.set_tasks("small", 10_000)
    sim.wish("small", Adapt(maximum=UNLIMITED._replace(workers=1000)))
    sim.run(60)
    sim.work.set_tasks("large", 80)
    sim.wish("large", Adapt(maximum=UNLIMITED._replace(workers=10)))
    sim.run(60)
    assert sim.running() == {"small": 173, "large": 10}
    assert not sim.work.failed


def test_renewal_does_not_carry_a_pool_past_the_limit(simulate):
    sim = simulate(nodes=100, walltime=600)
    sim.files.most = 1024
    sim.work.set_tasks("small", 1)
    sim.wish("small", 1000)
    sim.run(1500)
    assert len(sim.calls("submit")) == 3 * 13
    assert sim.running()["small"] == 194
