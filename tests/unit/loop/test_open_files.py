"""The pool stays within the driver's limit on open files."""

import pytest
from support import told

from dask_slurmpool.model.targets import UNLIMITED, Adapt

FIT = 205  # in 1,024 files: 50 for the pool, 4 for each worker and 12 for every 16


@pytest.fixture
def limited(simulate):
    def limited(**arguments):
        sim = simulate(nodes=100, **arguments)
        sim.files.limit = 1024
        return sim

    return limited


def test_a_pool_stops_at_the_limit_and_pays_for_no_node_beyond_it(limited):
    sim = limited()
    sim.target("small", 1000)
    sim.run(60)
    assert (sim.running()["small"], sim.ledger.kinds["small"].wanted) == (FIT, 1000)
    assert len(sim.calls("submit")) == len(sim.slurm.jobs) == 13
    assert told(sim, f"stops at {FIT} workers: more could take the driver past its limit of 1024")


@pytest.mark.parametrize(("workers", "max_nodes", "running"), [(FIT, None, FIT), (1000, 2, 32)])
def test_a_pool_that_stays_below_the_limit_hears_nothing_of_it(
    limited, workers, max_nodes, running
):
    sim = limited(max_nodes=max_nodes)
    sim.target("small", workers)
    sim.run(60)
    assert sim.running()["small"] == running
    assert 4 * running < sim.files.claimed <= 1024
    assert not told(sim, "open files")


def test_a_later_kind_takes_no_worker_from_another_and_grows_as_that_shrinks(limited):
    sim = limited()
    sim.work.set_tasks("small", 10_000)
    sim.target("small", Adapt(maximum=UNLIMITED._replace(workers=1000)))
    sim.run(60)
    sim.work.set_tasks("large", 80)
    sim.target("large", Adapt(maximum=UNLIMITED._replace(workers=10)))
    sim.run(60)
    assert sim.running() == {"small": FIT, "large": 1}
    assert told(sim, "Kind 'large' stops at 1 worker")
    sim.work.set_tasks("small", 16)
    sim.run(60)
    assert sim.running() == {"small": 16, "large": 10}
    assert not sim.work.failed


def test_renewal_does_not_carry_a_pool_past_the_limit(limited):
    sim = limited(walltime=600)
    sim.work.set_tasks("small", 1)
    sim.target("small", 1000)
    sim.run(1500)
    assert len(sim.calls("submit")) == 3 * 13
    assert sim.running()["small"] == FIT


def test_one_cap_covers_all_kinds(limited):
    sim = limited()
    sim.target(None, 1000)
    sim.run(60)
    assert sim.running() == {"small": 201, "large": 1}
    assert sim.files.claimed <= 1024
    assert told(sim, "Kind 'small' stops at 201 workers")
