"""Memory is counted whole, borrowed from the node, and given in larger workers."""

import multiprocessing
import os
import subprocess
import sys
import time

import dask
import numpy as np
import pytest
from distributed import Event, KilledWorker, get_worker, wait
from support import eventually, told

from dask_slurmpool import OutOfMemoryError

MIB = 2**20


def my_memory():
    return get_worker().memory_manager.memory_limit // MIB


def hold(mebibytes, seconds=0.5, log=None):
    """Returns the memory of the worker that it finished on."""
    if log:
        with log.open("a") as file:
            print(my_memory(), file=file)
    held = []
    for _ in range(mebibytes // 20):
        held.append(np.ones(20 * MIB, "u1"))
        time.sleep(0.005)
    time.sleep(seconds)
    return my_memory()


def hold_in_a_program(mebibytes, log=None):
    hold(0, 0, log)
    program = f"import time; held = b'x' * ({mebibytes} << 20); time.sleep(0.7)"
    subprocess.run([sys.executable, "-c", program], check=True)
    return my_memory()


def leak():
    held = []
    while True:
        held.append(np.ones(10 * MIB, "u1"))
        time.sleep(0.01)


def runs(log):
    return [int(line) for line in log.read_text().split()]


def loans(cluster):
    return sum(worker.loan for worker in cluster.ledger.workers)


def warnings(cluster):
    return [entry.text for entry in cluster.ledger.events if entry.level >= 30]


def test_a_task_that_forks_eight_helpers_is_not_killed_for_the_pages_that_they_share(make):
    def fork_helpers():
        shared = np.ones(200 * MIB, "u1")
        context = multiprocessing.get_context("fork")
        helpers = [
            context.Process(target=lambda: [shared.sum(), time.sleep(1.5)]) for _ in range(8)
        ]
        for step in ("start", "join"):
            for helper in helpers:
                getattr(helper, step)()
        return [helper.exitcode for helper in helpers], os.getpid()

    cluster, client = make(site="local", memory="400MiB", max_memory="400MiB", n_workers=1)
    pid = client.submit(os.getpid).result()
    assert client.submit(fork_helpers).result() == ([0] * 8, pid)
    assert 200 * MIB < cluster.report().to_dict()["kinds"]["default"]["peak_memory"] < 380 * MIB


@pytest.mark.parametrize("how", ["child", "new session", "orphan"])
def test_with_growing_off_a_program_that_is_too_large_ends_its_own_task(make, how):
    def run():
        program = f"{sys.executable} -c \"import time; held = b'x' * (500 << 20); time.sleep(9)\""
        command = f"({program} &); sleep 9" if how == "orphan" else program
        subprocess.run(command, shell=True, start_new_session=how == "new session")

    with dask.config.set({"distributed.scheduler.allowed-failures": 0}):
        cluster, client = make(site="local", memory="400MiB", max_memory="400MiB", n_workers=1)
    with pytest.raises(KilledWorker, match=r"run.* of 400.00 MiB\. max_memory is 400.00 MiB"):
        client.submit(run).result()
    assert list(cluster.ledger.kinds) == ["default"]


@pytest.mark.parametrize("task", [hold_in_a_program, pytest.param(hold, marks=pytest.mark.long)])
def test_a_task_carries_on_with_borrowed_memory_which_then_goes_back(make, tmp_path, task):
    cluster, client = make(site="local", memory="400MiB", n_workers=1)
    kept = client.submit(os.getpid, pure=False)
    wait(kept)
    for _ in range(2):
        future = client.submit(task, 800, log=tmp_path / "log", pure=False)
        eventually(lambda: loans(cluster) > 400 * MIB)
        assert cluster.ledger.nodes[0].booked.memory > 800 * MIB
        assert future.result() == 400  # which is what Dask spills by
        eventually(lambda: not loans(cluster))
    assert runs(tmp_path / "log") == [400, 400]
    assert client.submit(os.getpid, pure=False).result() == kept.result()
    (warning,) = warnings(cluster)
    assert "needs more than the 400.00 MiB" in warning


@pytest.mark.parametrize("task", [hold, hold_in_a_program])
def test_with_none_to_borrow_it_runs_again_on_a_larger_worker_and_results_are_saved(
    make, machine, tmp_path, task
):
    machine(4, 1200)
    cluster, client = make(site="local", memory="400MiB", n_workers=3)
    cluster.wait_for_workers(3)
    data = client.scatter(list(range(6)))
    results = client.map(lambda _: os.urandom(8), range(6))
    before = client.gather(results)
    assert client.submit(task, 500, log=tmp_path / "log").result() == 800
    assert runs(tmp_path / "log") == [400, 800]
    assert (client.gather(data), client.gather(results)) == (list(range(6)), before)
    eventually(lambda: [w.kind for w in cluster.ledger.workers] == ["default"] * 3)
    assert len(warnings(cluster)) == 1, warnings(cluster)
    assert cluster.report().to_dict()["kinds"]["default"]["retries"] == 1


def test_a_task_that_leaks_fails_at_the_limit_and_its_neighbours_finish(make, machine):
    machine(4, 4000)
    cluster, client = make(site="local", cores=2, processes=1, memory="400MiB", max_memory="600MiB")
    cluster.scale(1)
    event = Event()
    neighbour = client.submit(lambda: event.wait() and "done")
    eventually(lambda: client.call_stack())
    leaky = client.submit(leak)
    words = r"'leak-.* 600.00 MiB, 600.00 MiB\. max_memory is 600.00 MiB"
    eventually(lambda: cluster.report().to_dict()["kinds"]["default"]["retries"])
    event.set()
    with pytest.raises(OutOfMemoryError, match=words) as caught:
        leaky.result()
    assert (caught.value.task, neighbour.result()) == (leaky.key, "done")
    assert client.submit(my_memory).result() == 400


@pytest.mark.parametrize("max_memory", [None, "400MiB"], ids=["borrows", "is replaced"])
def test_a_worker_that_stays_paused_with_nothing_to_spill_goes_on(make, machine, max_memory):
    def fill_a_cache():
        worker = get_worker()
        worker.cache = np.ones(340 * MIB - worker.monitor.get_process_memory(), "u1")
        while worker.status.name != "paused":
            time.sleep(0.01)
        return os.getpid()

    machine(2, 4000)
    cluster, client = make(site="local", memory="400MiB", max_memory=max_memory, n_workers=1)
    first = client.submit(fill_a_cache)
    pid = first.result()
    same = client.submit(os.getpid).result(timeout=30) == pid
    assert (same, bool(loans(cluster))) == (max_memory is None,) * 2
    assert first.result() == pid


@pytest.mark.parametrize(
    ("small_calls", "then"), [(0, 600), pytest.param(5, 300, marks=pytest.mark.long)]
)
def test_later_calls_start_larger_only_if_most_have_needed_it(
    make, machine, tmp_path, small_calls, then
):
    machine(2, 600)
    cluster, client = make(site="local", memory="300MiB", n_workers=2)

    def sizes_tried(mebibytes):
        eventually(lambda: cluster.ledger.kinds["default"].running == 2 or mebibytes == 0)
        (log := tmp_path / "log").unlink(missing_ok=True)
        client.submit(hold, mebibytes, 0.3 * bool(mebibytes), log, pure=False).result()
        return runs(log)

    assert [sizes_tried(0) for _ in range(small_calls)] == [[300]] * small_calls
    assert [sizes_tried(360) for _ in range(3)] == [[300, 600]] * 3
    assert sizes_tried(0) == [then]


def test_a_task_whose_inputs_exceed_its_workers_memory_gets_more_up_to_the_limit(make, machine):
    machine(2, 1200)
    cluster, client = make(site="local", memory="300MiB", max_memory="900MiB", n_workers=2)
    parts = client.map(lambda n: np.full(40 * MIB, n, "u1"), range(9))
    assert client.submit(lambda parts: sum(int(p[0]) for p in parts), parts).result() == 36
    assert told(cluster, "needs more than the 300.00 MiB")
    parts += client.map(lambda n: np.full(40 * MIB, n, "u1"), range(9, 24))
    with pytest.raises(MemoryError, match="worth of input"):
        client.submit(len, parts).result()


def test_a_task_that_may_run_only_on_its_worker_says_so(make, machine):
    machine(1, 400)
    with dask.config.set({"distributed.scheduler.allowed-failures": 0}):
        cluster, client = make(site="local", memory="300MiB", n_workers=1)
    cluster.wait_for_workers(1)
    with pytest.raises(OutOfMemoryError, match="only on certain workers"):
        client.submit(hold, 500, workers=["127.0.0.1"]).result(timeout=30)


def test_memory_that_a_job_asks_for_beyond_the_workers_is_for_its_programs(make, machine):
    machine(1, 1000)
    cluster, client = make(site="local", memory="300MiB", job_mem="1000MiB", n_workers=1)
    assert client.submit(hold_in_a_program, 600).result() == 300
    assert not warnings(cluster)


@pytest.mark.long
def test_tasks_that_only_together_exceed_a_whole_node_run_again_one_by_one(make, machine):
    machine(4, 500)
    _, client = make(site="local", cores=3, processes=1, memory="500MiB", n_workers=1)
    assert client.gather(client.map(hold, [200] * 3, pure=False)) == [500] * 3
