"""Properties of the ledger and the planner."""

import functools
import itertools
import random
from dataclasses import replace
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dask_slurmpool.model import actions
from dask_slurmpool.model.kinds import Kind
from dask_slurmpool.model.ledger import Held, Ledger, Node
from dask_slurmpool.model.offers import Offer
from dask_slurmpool.model.sizes import Size
from dask_slurmpool.model.targets import Load, WorkerTargets
from dask_slurmpool.planning.plan import plan
from dask_slurmpool.planning.walltime import Margins

NODE = Size(16, 64, 2)
sizes = st.builds(Size, st.integers(1, 16), st.integers(1, 64), st.integers(0, 2))


def kinds_of(*sizes):
    return [Kind(f"k{i}", size, size.cores, size.memory, 1) for i, size in enumerate(sizes)]


def settle(ledger, kinds, numbers, load=lambda name: Load(), **limits):
    """Plan and act, with everything granted at once, until there is nothing left to do."""
    wanted = [
        replace(WorkerTargets.exactly(kind, number), offer=Offer(NODE), **limits)
        for kind, number in zip(kinds, numbers, strict=True)
    ]
    asked = 0
    for _ in range(20):
        steps = plan(ledger.holdings(), wanted, 0, load=load)
        if not (steps := [step for step in steps if not isinstance(step, actions.Stuck)]):
            return asked
        for step in steps:
            match step:
                case actions.SubmitJob(request):
                    asked += 1
                    number = ledger.add_pending(request, 0).id
                    node = Node("n", NODE, allocation=number)
                    ledger.add_held(Held(number, request, str(number), ("n",)), [node])
                case actions.StartWorkers(key, kind, number):
                    ledger.move([w.name for w in ledger.book(key, kind, number, 0)], "running", 0)
                case actions.Drain(names):
                    ledger.unbook(names)
                case actions.StopAgent(key, kind):
                    ledger.note_agent(key, kind, there=False)
                case actions.Release(allocation):
                    assert not ledger.remove_node(ledger.nodes_of(allocation)[0].key).workers
                    del ledger.allocations[allocation]
    raise AssertionError("the planner never comes to rest")


def check_bookings(ledger):
    for node in ledger.nodes.values():
        workers = node.workers.values()
        for_agents = sum(kind.size.memory for kind in node.idle_agents) if workers else 0
        assert sum(worker.memory for worker in workers) + for_agents <= node.capacity.memory
        for places, total in ("cores", node.capacity.cores), ("gpus", node.capacity.gpus):
            used = [place for worker in workers for place in getattr(worker, places)]
            assert len(used) == len(set(used))
            assert set(used) <= set(range(total))


@given(st.lists(st.tuples(sizes, st.integers(1, 4), st.booleans()), max_size=30))
def test_the_ledger_never_books_a_core_a_byte_or_a_gpu_twice(steps):
    ledger = Ledger()
    ledger.add_held(Held(1, None, "1", ("n",)), [Node("n", NODE, allocation=1)])
    (key,) = ledger.nodes
    names = []
    for size, number, free_one in steps:
        (kind,), snapshot = kinds_of(size), ledger.holdings()
        before = snapshot.workers
        if all(n * number <= left for n, left in zip(size, ledger.nodes[key].free, strict=True)):
            names += [worker.name for worker in ledger.book(key, kind, number, 0)]
        else:
            with pytest.raises(ValueError, match="overbook"):
                ledger.book(key, kind, number, 0)
        if free_one:
            ledger.unbook(list(ledger.nodes[key].workers)[:1])
        check_bookings(ledger)
        assert snapshot.workers == before
    assert len(names) == len(set(names))


def test_a_worker_gets_neighbouring_cores_where_a_gap_is_wide_enough():
    ledger = Ledger()
    ledger.add_held(Held(1, None, "1", ("n",)), [Node("n", NODE, allocation=1)])
    (key,), (one, four) = ledger.nodes, kinds_of(Size(1, 1), Size(4, 1))
    workers = ledger.book(key, one, 8, 0)
    ledger.unbook(worker.name for worker in workers[::2])
    assert ledger.book(key, four, 1, 0)[0].cores == (8, 9, 10, 11)


@given(st.lists(sizes, min_size=1, max_size=4), st.data())
def test_after_any_series_of_scales_the_pool_has_exactly_what_is_wanted(sizes, data):
    ledger, kinds = Ledger(), kinds_of(*sizes)
    for _ in range(4):
        numbers = [data.draw(st.integers(0, 12)) for _ in kinds]
        before = set(ledger.holdings().workers)
        shrinks = any(
            ledger.holdings().live(k.name) > n for k, n in zip(kinds, numbers, strict=True)
        )
        settle(ledger, kinds, numbers)
        holdings = ledger.holdings()
        assert [holdings.live(kind.name) for kind in kinds] == numbers
        assert all(node.workers for node in holdings.nodes)
        assert shrinks or before <= set(holdings.workers)
        check_bookings(ledger)


@given(st.lists(st.tuples(sizes, st.integers(0, 20)), min_size=1, max_size=4), st.integers(1, 4))
def test_max_nodes_is_kept_and_no_usable_room_is_left(wishes, max_nodes):
    ledger, kinds, numbers = Ledger(), kinds_of(*(s for s, _ in wishes)), [n for _, n in wishes]
    assert settle(ledger, kinds, numbers, max_nodes=max_nodes) <= max_nodes
    holdings = ledger.holdings()
    for kind, number in zip(kinds, numbers, strict=True):
        if holdings.live(kind.name) < number:
            assert not any(node.free.holds(kind.size) for node in holdings.nodes)


def fewest_nodes(sizes, numbers):
    loads = [
        load
        for load in itertools.product(*(range(number + 1) for number in numbers))
        if any(load)
        and all(
            sum(n * s[d] for n, s in zip(load, sizes, strict=True)) <= NODE[d] for d in range(3)
        )
    ]

    @functools.cache
    def best(left):
        rests = {tuple(max(0, a - b) for a, b in zip(left, load, strict=True)) for load in loads}
        return 1 + min(map(best, rests - {left})) if any(left) else 0

    return best(tuple(numbers))


def test_packing_is_close_to_the_optimum_on_small_random_cases():
    draw, excess = random.Random(0), []
    for _ in range(300):
        sizes = [
            Size(draw.choice([1, 2, 3, 4, 6, 8]), draw.randint(1, 32), draw.choice([0, 0, 0, 1]))
            for _ in range(3)
        ]
        numbers, ledger = [draw.randint(1, 6) for _ in sizes], Ledger()
        settle(ledger, kinds_of(*sizes), numbers)
        excess.append(len(ledger.nodes) - fewest_nodes(sizes, numbers))
    assert set(excess) <= {0, 1}
    assert excess.count(0) >= 290


def test_shrinking_empties_whole_allocations_first_and_takes_the_least_busy():
    ledger, kinds = Ledger(), kinds_of(Size(1, 1), Size(1, 1))
    settle(ledger, kinds, [40, 0])
    settle(ledger, kinds, [40, 1])  # it shares the third node with eight of the others
    busy = {f"k0-{number}" for number in range(1, 41, 2)}
    settle(ledger, kinds, [20, 1], lambda name: Load(tasks=name in busy))
    assert sorted(len(node.workers) for node in ledger.nodes.values()) == [9, 12]
    fullest = max(ledger.nodes.values(), key=lambda node: len(node.workers))
    assert len(busy & fullest.workers.keys()) == 8


def test_small_workers_go_where_a_large_one_would_not_fit_anyway():
    ledger, kinds = Ledger(), kinds_of(Size(12, 1), Size(6, 1), Size(1, 1), Size(10, 1))
    for numbers in [1, 1, 0, 0], [1, 1, 4, 0], [1, 1, 4, 1]:
        settle(ledger, kinds, numbers)
    assert len(ledger.nodes) == 2


@given(st.floats(60, 10**6), st.floats(0, 10**6), st.floats(0, 10**6))
def test_a_successor_is_asked_for_before_draining_and_never_in_an_allocations_youth(
    walltime, longest_task, queue_wait
):
    held = Held(1, object(), "1", (), walltime, ends_at=walltime)
    margins = Margins(
        queue_wait=queue_wait, parking_takes=longest_task, longest_runnable=longest_task
    )
    assert 0.39 * walltime <= margins.renew_at(held) < margins.drain_at(held) < walltime
    assert walltime - margins.drain_at(held) >= min(longest_task, 0.49 * walltime)


def node_with(capacity, gpu_types=()):
    ledger = Ledger()
    ledger.add_held(Held(1, None, "1", ("n",)), [Node("n", capacity, (), gpu_types, allocation=1)])
    return ledger, next(iter(ledger.nodes))


def test_workers_share_as_few_cores_and_gpus_as_their_fractions_need():
    ledger, key = node_with(Size(6, 64, 2))
    (kind,) = kinds_of(Size(Fraction(3, 2), 1, Fraction(1, 2)))
    workers = ledger.book(key, kind, 4, 0)
    assert [worker.cores for worker in workers] == [(0, 1), (1, 2), (3, 4), (4, 5)]
    assert [worker.gpus for worker in workers] == [(0,), (0,), (1,), (1,)]
    assert ledger.nodes[key].free == Size(0, 60, 0)


@given(st.lists(st.tuples(st.fractions(Fraction(1, 4), 3, max_denominator=4), st.booleans())))
def test_no_core_is_shared_out_beyond_the_whole_of_it(steps):
    ledger, key = node_with(NODE)
    for cores, free_one in steps:
        (kind,) = kinds_of(Size(cores, 1))
        if ledger.nodes[key].free.holds(kind.size):
            (worker,) = ledger.book(key, kind, 1, 0)
            assert sum(share for _, share in worker.core_shares) == cores
        ledger.unbook(list(ledger.nodes[key].workers)[:free_one])
        shares = [
            one for worker in ledger.nodes[key].workers.values() for one in worker.core_shares
        ]
        assert all(sum(n for at, n in shares if at == core) <= 1 for core in range(16))


def test_each_gpu_is_booked_with_its_type():
    ledger, _ = node_with(Size(16, 64, 3), ("a100", "v100", "v100"))
    kinds = [replace(kinds_of(Size(1, 1, 1))[0], name=n, gpu_type=n) for n in ("v100", "a100")]
    wanted = [WorkerTargets.exactly(kind, 2) for kind in kinds]
    for step in plan(ledger.holdings(), wanted, 0):
        ledger.book(step.node, step.kind, step.number, 0)
    booked = [(worker.kind, worker.gpus) for worker in ledger.holdings().workers]
    assert booked == [("v100", (1,)), ("v100", (2,)), ("a100", (0,))]
