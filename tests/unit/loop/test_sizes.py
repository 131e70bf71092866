"""Loans of memory, sizes of worker, and the accounts."""

import json
import pickle
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from simulation import GIB, KINDS, WITH_GPUS, Simulation

from dask_slurmpool import SettingsError
from dask_slurmpool.model.events import LoanAsked, LoanRepaid, Used
from dask_slurmpool.model.sizes import Size
from dask_slurmpool.model.targets import UNLIMITED, Adapt, Budget
from dask_slurmpool.ui.report import Report

SMALL = {"small": KINDS["small"]}


def borrow(sim, worker, least, most=None):
    sim.post(LoanAsked(worker, least, most or least, frozenset(["task"]), stuck=False))
    sim.run(0.1)
    return sim.agents.answers[-1][1:]


def kind_for(sim, **resources):
    sim.work.router.asked.append(needs := tuple(resources.items()))
    sim.run(1)
    return sim.work.router.resolved[needs][0][0]


@given(st.lists(st.tuples(st.integers(0, 7), st.integers(0, 30), st.booleans()), max_size=30))
@settings(max_examples=25)
def test_no_order_of_loans_and_repayments_overbooks_a_node(steps):
    sim = Simulation(SMALL, max_nodes=1)
    sim.target("small", 8)
    sim.run(5)
    for index, gibibytes, repays in steps:
        workers, (node,) = sim.ledger.workers, sim.ledger.nodes
        worker = workers[index % len(workers)]
        if repays:
            sim.post(LoanRepaid(worker.name, gibibytes * GIB))
        else:
            loan, refused = borrow(sim, worker.name, gibibytes * GIB, 2 * gibibytes * GIB)
            assert refused == (gibibytes * GIB > worker.loan + node.free.memory)
            assert refused or loan >= gibibytes * GIB
        sim.run(2)
        assert sum(worker.memory for worker in sim.ledger.workers) <= 64 * GIB
        assert all(w.memory == 2 * GIB + w.loan for w in sim.ledger.workers)
    sim.close()


def test_a_loan_stops_at_max_memory_and_a_refused_worker_is_replaced(simulate):
    sim = simulate(SMALL, max_memory="5GiB")
    sim.target("small", 1)
    sim.run(5)
    (worker,) = sim.ledger.workers
    assert borrow(sim, worker.name, GIB, 9 * GIB) == (3 * GIB, False)
    assert sim.work.router.plan(worker.name).memory_for() == 5 * GIB
    assert borrow(sim, worker.name, 4 * GIB) == (3 * GIB, True)
    sim.run(5)
    assert [(w.name != worker.name, w.loan) for w in sim.ledger.workers] == [(True, 0)]


@pytest.mark.parametrize(
    ("arguments", "next_size"),
    [
        ({}, 4 * GIB),
        ({"max_memory": "3GiB"}, 3 * GIB),
        ({"max_memory": "2GiB"}, None),
        ({"max_memory": "1GiB"}, None),
        ({"size": (16, 3 * GIB, 0)}, 3 * GIB),
    ],
)
def test_the_next_worker_is_twice_as_large_up_to_the_limit(simulate, arguments, next_size):
    sim = simulate(SMALL, **arguments)
    sim.run(1)
    assert sim.work.router.plan("small-1").memory_for() == next_size


def test_max_memory_is_for_one_worker_but_equal_to_a_groups_memory_it_turns_growing_off(simulate):
    def limit(max_memory):
        sim = simulate({}, cores=4, processes=4, memory="8GiB", max_memory=max_memory)
        return sim.inbox.targets.kinds["default"].max_memory // GIB

    assert [limit(f"{n}GiB") for n in (2, 4, 8, 16)] == [2, 4, 2, 16]
    for wrong, words in [("1GiB", "less than one worker's memory"), (5, "Give a unit")]:
        with pytest.raises(SettingsError, match=words):
            limit(wrong)


def test_a_thousand_requests_make_few_kinds_and_each_is_large_enough(simulate):
    sim, draw = simulate(SMALL), random.Random(0)
    sim.target(None, Adapt())
    sizes = [Size(draw.randint(1, 16), draw.randint(GIB, 64 * GIB)) for _ in range(1000)]
    asked = [(("cores", size.cores), ("memory", size.memory)) for size in sizes]
    sim.work.router.asked += asked
    sim.run(5)
    assert len(sim.ledger.kinds) <= 50
    for size, needs in zip(sizes, asked, strict=True):
        given = sim.ledger.kinds[sim.work.router.resolved[needs][0][0]].size
        assert given.holds(size)
        assert size.plus(Size(memory=GIB)).times(2).holds(given)


def test_sizes_keep_within_the_bounds_of_their_base_and_end_with_it(simulate):
    sim = simulate(SMALL)
    sim.target("small", 2)
    name = kind_for(sim, cores=8, memory=30e9)
    sim.work.set_tasks(name, 50)
    sim.run(20)
    assert sim.running() == {"small": 2, name: 2}
    sim.target("small", Adapt(Budget(1, 0, 0), UNLIMITED._replace(cores=41)))
    sim.run(20)
    assert sim.running() == {"small": 1, name: 5}
    sim.target("small", 0)
    sim.run(5)
    assert not sim.ledger.allocations


@pytest.mark.parametrize("bound", [1, 3])
def test_a_size_takes_the_place_of_a_worker_where_the_minimum_is_the_maximum(simulate, bound):
    sim = simulate(SMALL)
    sim.target("small", Adapt(Budget(bound, 0, 0), UNLIMITED._replace(workers=bound)))
    name = kind_for(sim, cores=2)
    sim.work.set_tasks(name, 1)
    sim.run(20)
    assert sim.running() == {"small": bound - 1, name: 1}
    sim.work.set_tasks(name, 0)
    sim.run(20)
    assert sim.running() == {"small": bound, name: 0}


def test_a_full_pool_at_max_nodes_makes_room_for_a_size_and_takes_it_back(simulate):
    sim = simulate(SMALL, max_nodes=1)
    sim.target("small", 16)
    name = kind_for(sim, memory=64 * GIB)
    sim.work.set_tasks(name, 1)
    sim.run(20)
    assert sim.running() == {"small": 0, name: 1}
    sim.work.set_tasks(name, 0)
    sim.run(20)
    assert (sim.running(), sim.work.failed) == ({"small": 16, name: 0}, {})


@pytest.mark.parametrize("after_a_sized_task", [False, True])
def test_a_size_that_needs_the_only_node_gets_it_and_max_nodes_holds(simulate, after_a_sized_task):
    sim = simulate(SMALL, max_nodes=1, shared=True)
    sim.run(1)
    name = kind_for(sim, cores=13)
    sim.work.set_tasks(name, int(after_a_sized_task))
    sim.run(5)
    sim.work.set_tasks(name, 0)
    sim.target("small", 1)
    sim.run(8)
    sim.work.set_tasks(name, 1)
    sim.run(60)
    assert (sim.running(), sim.work.failed) == ({"small": 0, name: 1}, {})
    assert len(sim.slurm.jobs) == 1
    sim.work.set_tasks(name, 0)
    sim.run(60)
    assert sim.running() == {"small": 1, name: 0}
    assert [job.size.cores for job in sim.slurm.jobs.values()] == [1]


def test_a_size_is_not_rounded_past_adapts_maximum(simulate):
    sim = simulate(SMALL)
    sim.target("small", Adapt(maximum=Budget(9, 5, 7 * GIB)))
    name = kind_for(sim, cores=5, memory=6.5 * GIB)
    assert sim.ledger.kinds[name].size == Size(5, 7 * GIB)


def test_gpus_come_from_the_kind_that_has_them(simulate):
    sim = simulate(WITH_GPUS, size=(16, 64 * GIB, 4))
    sim.target(None, Adapt())
    assert kind_for(sim, gpus=1) == "gpu"
    name = kind_for(sim, gpus=3)
    assert (sim.ledger.kinds[name].base, sim.ledger.kinds[name].size.gpus) == ("gpu", 3)
    assert sim.work.router.routes.reserved >= {"gpu"}


def test_the_report_shares_a_nodes_bill_between_kinds_and_outlives_the_pool(simulate):
    kinds = {"<a>": {"cores": 2, "memory": "2GiB"}, "b": {"cores": 6, "memory": "2GiB", "gpus": 1}}
    sim = simulate(kinds, size=(16, 64 * GIB, 4), exclusive=True)
    assert "No job" in str(Report.of(sim.ledger))
    sim.target("b", 1)
    sim.run(5)
    sim.target("<a>", 1)
    sim.run(3595)
    sim.post(Used("<a>", 1800, 1800 * GIB, 1800, GIB, 1.1))
    sim.post(Used("b", 0, 0, 900, 0, 0))
    sim.close_pool()
    report = Report.of(pickle.loads(pickle.dumps(sim.ledger)))
    data = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    a, b = data["kinds"].values()
    close = {"rel": 0.01}
    assert a["core_hours"] == pytest.approx({"billed": 4, "booked": 2, "used": 0.5}, **close)
    assert b["gpu_hours"] == pytest.approx({"billed": 3, "booked": 1, "used": 0.25}, **close)
    assert a["suggested"] == {"cores": 1, "memory": "1300MiB", "walltime": "1:15:00"}
    assert 100 < len(data["history"]) <= 241
    assert data["history"][50]["booked"]["cores"] == pytest.approx(8)
    assert "memory='1300MiB'" in str(report)
    html = report._repr_html_()
    assert ("<a>" in html, "&lt;a&gt;" in html, html.count("<polygon")) == (False, True, 9)
