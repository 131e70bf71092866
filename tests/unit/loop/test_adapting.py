"""How an adaptive pool grows and shrinks."""

import itertools

import pytest
from simulation import GIB, KINDS
from support import told

from dask_slurmpool import NoRoomError
from dask_slurmpool.model.targets import UNLIMITED, Adapt, Batch, Budget, Demand, Load


def test_new_nodes_at_most_double_and_an_unbounded_adapt_stops_at_eight(simulate):
    sim = simulate(nodes=100)
    sim.work.set_tasks("small", 10_000)
    sim.target("small", Adapt())
    counts = []
    for _ in range(200):
        sim.run(0.1)
        counts.append(len(sim.ledger.allocations))
    assert [count for count, _ in itertools.groupby(counts)] == [1, 2, 4, 8]
    assert told(sim, "stops at 8 nodes")


def test_a_minimum_or_a_maximum_lifts_the_cap_of_eight(simulate):
    sim = simulate(nodes=100)
    sim.target("small", Adapt(minimum=Budget(200, 0, 0)))
    sim.run(20)
    assert sim.running()["small"] == 200
    sim.work.set_tasks("small", 10_000)
    sim.target("small", Adapt(maximum=UNLIMITED._replace(workers=300)))
    sim.run(20)
    assert sim.running()["small"] == 300


def test_measured_task_lengths_limit_new_nodes(simulate):
    sim = simulate(nodes=100)
    sim.work.set_tasks("small", 100_000, duration=0.001)
    sim.target("small", Adapt())
    sim.run(60)
    assert (len(sim.slurm.jobs), sim.running()["small"]) == (1, 16)


def test_shared_bounds_hold_across_kinds_and_starve_none(simulate):
    sim = simulate()
    for kind in KINDS:
        sim.work.set_tasks(kind, 1000)
    sim.target(None, Adapt(maximum=UNLIMITED._replace(cores=32)))
    sim.run(30)
    assert sim.running() == {"small": 16, "large": 2}


def test_idle_workers_go_after_wait_count_and_their_node_after_idle_timeout(simulate):
    sim = simulate(idle_timeout=60)
    sim.work.set_tasks("small", 4)
    sim.target("small", Adapt(interval=1, wait_count=5))
    sim.run(10)
    sim.work.set_tasks("small", 0)
    for seconds, workers, jobs in (4.5, 4, 1), (2, 0, 1), (57, 0, 1), (4, 0, 0):
        sim.run(seconds)
        assert (sim.running()["small"], len(sim.slurm.jobs)) == (workers, jobs)


def test_adaptive_shrinking_spares_busy_workers_and_leaves_room_for_data(simulate):
    sim = simulate()
    sim.work.set_tasks("small", 8)
    sim.target("small", Adapt())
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
    sim.target(None, Adapt(wait_count=600))
    sim.run(5)
    sim.work.set_tasks("small", 0)
    sim.work.set_tasks("large", 1)
    sim.run(3)
    assert (sim.running(), len(sim.calls("submit"))) == ({"small": 0, "large": 1}, 1)


def test_tasks_fail_only_when_no_room_can_be_made(simulate):
    sim = simulate(max_nodes=1)
    sim.target("small", 16)
    sim.run(5)
    sim.work.set_tasks("large", 1)
    sim.target("large", Adapt())
    sim.run(5)
    assert isinstance(sim.work.failed.pop("large"), NoRoomError)
    sim.work.set_tasks("small", 1000)
    sim.target("small", Adapt())
    sim.run(10)
    assert sim.running() == {"small": 8, "large": 1}
    assert not sim.work.failed


def test_the_ledger_shows_the_minimum_that_was_given(simulate):
    sim = simulate()
    sim.work.demand["large"] = Demand(bytes_held=GIB, holds_data=True)
    sim.target(None, Adapt(minimum=Budget(2, 0, 0)))
    sim.run(5)
    assert [kind.minimum for kind in sim.ledger.kinds.values()] == [2, 0]


@pytest.mark.parametrize("maximum", [{"cores": 8}, {"workers": 1}, {"memory": 40 * GIB}], ids=str)
@pytest.mark.parametrize(("first", "second"), [("small", "large"), ("large", "small")])
def test_a_kind_that_only_holds_data_does_not_use_up_the_maximum(simulate, maximum, first, second):
    sim = simulate()
    sim.work.set_tasks(first, 1)
    sim.target(None, Adapt(maximum=UNLIMITED._replace(**maximum)))
    sim.run(5)
    sim.work.demand[first] = Demand(bytes_held=100, holds_data=True)
    sim.work.set_tasks(second, 1)
    sim.run(15)
    assert sim.running() == {first: 0, second: 1}
    assert not sim.work.failed
    assert not told(sim, "call scale() or adapt()")


def test_a_kind_waits_its_turn_under_the_maximum_while_another_has_work(simulate):
    sim = simulate()
    sim.work.set_tasks("small", 1)
    sim.work.set_tasks("large", 100)
    sim.target(None, Adapt(maximum=UNLIMITED._replace(cores=8)))
    sim.run(60)
    assert sim.running() == {"small": 1, "large": 0}
    assert not sim.work.failed
    assert not told(sim, "call scale() or adapt()")


@pytest.mark.parametrize(("minimum", "cores"), [(0, 7), (1, 8)])
def test_a_kind_that_the_maximum_can_never_hold_fails_its_tasks(simulate, minimum, cores):
    sim = simulate()
    sim.work.set_tasks("large", 1)
    sim.target(None, Adapt(Budget(minimum, 0, 0), UNLIMITED._replace(cores=cores)))
    sim.run(5)
    assert "maximum of adapt() leaves no room" in str(sim.work.failed["large"])


@pytest.mark.parametrize("awaited", [True, False])
def test_a_seceded_task_is_taken_to_make_room_unless_it_waits_for_the_kind(simulate, awaited):
    sim = simulate(size=(8, 64 * GIB, 0), max_nodes=1)
    sim.work.demand["small"] = Demand([Batch(1, None)], seceded=1)
    sim.work.loads["small-1"] = Load(tasks=1)
    sim.target(None, Adapt())
    sim.run(5)
    sim.work.demand["large"] = Demand([Batch(1, None)], awaited=awaited)
    sim.run(30)
    assert ("large" in sim.work.failed) == awaited
