"""Adaptive scaling, and shrinking that loses nothing."""

import itertools
import tempfile
import time
import uuid
from pathlib import Path

import pytest
from distributed import Adaptive, Event, get_worker, wait, worker_client
from docker_slurm import NODES, as_root
from support import IMAGES, eventually, live_jobs, nodes, queue, running, sh, told

from dask_slurmpool import NoRoomError, WorkerKind

SMALL = WorkerKind(cores=1, memory="1GiB")
QUICK = {"interval": "200ms", "wait_count": 2}


def until_set(_, event):
    Event(event).wait()
    return get_worker().name


def jobs_ever(cluster):
    return len(sh("squeue", "-h", "--states=all", f"--name={cluster.job_name}").splitlines())


def executing(client):
    return sum(
        client.run(lambda dask_worker: len(dask_worker.state.executing), on_error="ignore").values()
    )


def test_long_tasks_never_seen_before_get_workers_before_the_first_one_ends(make):
    cluster, client = make(idle_timeout=1)
    cluster.adapt(**QUICK)
    tasks = client.map(until_set, range(20), event="go")
    eventually(lambda: len(running(cluster)) == 20 and executing(client) == 20)
    assert jobs_ever(cluster) == 2
    last = client.submit(until_set, 0, "last")
    Event("go").set()
    assert len(set(client.gather(tasks))) == 20
    del tasks
    # One long task remains.
    eventually(lambda: len(live_jobs()) == len(running(cluster)) == 1, what=queue)
    assert jobs_ever(cluster) == 2
    Event("last").set()
    last.result()


def test_a_maximum_below_one_node_makes_one_allocation_which_outlasts_a_pause(make):
    cluster, client = make()
    cluster.adapt(maximum=3, **QUICK)
    for _ in range(2):
        names = client.gather(
            client.map(lambda _: time.sleep(0.1) or get_worker().name, range(40), pure=False)
        )
        assert len(set(names)) == 3
        eventually(lambda: not cluster.ledger.workers)
        assert len(nodes(cluster)) == jobs_ever(cluster) == 1


def test_a_pending_job_keeps_its_place_through_a_lull(make, occupy):
    occupy(*NODES)
    cluster, client = make(idle_timeout=3)
    cluster.adapt(**QUICK)
    task = client.submit(abs, 1)
    job = eventually(lambda: [p.job_id for p in cluster.ledger.pending if p.job_id])
    task.cancel()
    eventually(lambda: cluster.ledger.pending[0].idle_since)
    task = client.submit(abs, 2)
    eventually(lambda: cluster.ledger.pending[0].idle_since is None)
    assert [p.job_id for p in cluster.ledger.pending] == job
    task.cancel()
    eventually(lambda: len(live_jobs()) == len(NODES))


@pytest.mark.parametrize(
    "tasks", [10_000, pytest.param(100_000, marks=[pytest.mark.long, pytest.mark.timeout(900)])]
)
def test_a_flood_of_tiny_tasks_takes_a_node_or_two(make, tasks):
    cluster, client = make()
    cluster.adapt()
    wait(client.map(lambda _: time.sleep(0.001), range(tasks)))
    assert jobs_ever(cluster) <= 2


def test_under_max_nodes_one_kind_makes_room_for_the_next(make):
    kinds = {"etl": SMALL, "train": WorkerKind(cores=8, threads=1, memory="8GiB")}
    cluster, client = make(kinds=kinds, max_nodes=1, idle_timeout=2)
    cluster.adapt(wait_count=600)  # so idle workers go only to make room
    parts = client.map(until_set, range(16), event="go", resources={"etl": 1})
    models = [client.submit(len, parts[i::2], resources={"train": 1}) for i in range(2)]
    eventually(lambda: len(running(cluster, "etl")) == 16 and executing(client) == 16)
    Event("go").set()
    assert client.gather(models) == [8, 8]
    assert not told(cluster, "stays for now")
    assert jobs_ever(cluster) == 1
    del parts, models
    cluster.adapt(wait_count=1)
    eventually(lambda: cluster.ledger.held[0].idle_since)
    eventually(lambda: not live_jobs(), 10)


def test_a_large_worker_is_not_starved_by_small_ones_with_endless_work(make):
    cluster, client = make(
        kinds={"small": SMALL, "large": {"cores": 8, "memory": "1GiB"}}, max_nodes=1
    )
    cluster.adapt()
    endless = client.map(lambda _: time.sleep(0.5), range(5000), resources={"small": 1})
    cluster.wait_for_workers(16, kind="small")
    assert client.submit(abs, -1, resources={"large": 1}).result() == 1
    assert not all(task.done() for task in endless)


def test_where_no_room_can_ever_be_made_the_task_says_so(make):
    cluster, client = make(
        kinds={"small": SMALL, "whole": {"cores": 16, "memory": "1GiB"}}, max_nodes=1
    )
    cluster.scale(1, kind="small")
    cluster.wait_for_workers(1)
    cluster.adapt(kind="whole")
    with pytest.raises(NoRoomError, match=r"max_nodes=1 leaves no room .* 'whole'"):
        client.submit(abs, -1, resources={"whole": 1}).result(timeout=20)


def test_work_that_names_no_kind_grows_the_first_and_scale_stops_adapting(make):
    cluster, client = make(kinds={"first": SMALL, "second": SMALL})
    cluster.adapt(maximum=4)
    tasks = client.map(until_set, range(9), event="go")
    cluster.wait_for_workers(4)
    assert running(cluster) == running(cluster, "first")
    cluster.scale(6, kind="first")
    cluster.wait_for_workers(6)
    assert [kind.adaptive for kind in cluster.ledger.kinds.values()] == [False, True]
    Event("go").set()
    wait(tasks)


def test_an_adaptive_class_of_the_users_own_sets_the_number(make):
    class Fixed(Adaptive):
        async def target(self):
            return 3

    cluster, _ = make()
    adaptation = cluster.adapt(Adaptive=Fixed, maximum=2)
    cluster.wait_for_workers(2)
    adaptation.stop()
    eventually(lambda: not cluster.ledger.kinds["default"].adaptive)
    assert cluster.ledger.kinds["default"].wanted == 2


def test_shrinking_keeps_results_and_scattered_values_and_runs_no_task_twice(make, tmp_path):
    cluster, client = make(n_workers=4)
    cluster.wait_for_workers(4)
    addresses = list(client.nthreads())
    scattered = [client.scatter(f"value {i}", workers=a) for i, a in enumerate(addresses)]
    results = [client.submit(uuid.uuid4, workers=a, pure=False) for a in addresses]
    before = client.gather(results)

    def logged(number):
        get_worker().log_event("ran", number)
        time.sleep(0.2)

    tasks = client.map(logged, range(30))
    wait(tasks, return_when="FIRST_COMPLETED")
    cluster.scale(1)
    eventually(lambda: len(cluster.ledger.workers) == 1)
    wait(tasks)
    assert client.gather(scattered) == [f"value {i}" for i in range(4)]
    assert client.gather(results) == before
    eventually(lambda: len(client.get_events("ran")) >= 30)
    assert sorted(number for _, number in client.get_events("ran")) == list(range(30))


def test_adapting_keeps_the_last_holder_of_data_until_it_is_released(make):
    cluster, client = make(idle_timeout=0)
    cluster.adapt(**QUICK)
    results = client.map(lambda _: time.sleep(0.5) or uuid.uuid4(), range(6))
    before = client.gather(results)
    eventually(lambda: len(cluster.ledger.workers) == 1)
    seen_at = cluster.ledger.now
    eventually(lambda: cluster.ledger.now > seen_at + 2)  # many times its wait_count
    assert client.gather(results) == before
    del results
    eventually(lambda: not live_jobs())


def test_data_moves_to_a_worker_of_the_same_image_first(make):
    other = {"cores": 1, "memory": "9GiB", "image": f"{IMAGES}/worker.sif"}
    cluster, client = make(kinds={"old": SMALL, "other": other, "same": SMALL})
    for kind in cluster.ledger.kinds:
        cluster.scale(1, kind=kind)
    cluster.wait_for_workers(3)
    results = client.map(str, range(9), resources={"old": 1})
    wait(results)
    cluster.scale(0, kind="old")
    eventually(lambda: len(cluster.ledger.workers) == 2)
    holders = set(itertools.chain(*client.who_has(results).values()))
    assert {cluster.scheduler.workers[a].name for a in holders} == running(cluster, "same")


def test_scale_zero_does_not_wait_for_a_running_task(make):
    cluster, client = make(n_workers=1)
    task = client.submit(time.sleep, 999)
    eventually(lambda: executing(client))
    cluster.scale(0)
    eventually(lambda: not queue(), 5, queue)
    eventually(lambda: told(cluster, "Tasks are waiting for kind 'default'"))
    assert task.status == "pending"


@pytest.mark.parametrize("mended", [False, True])
def test_a_later_stage_imports_while_its_tasks_wait(make, mended):
    """If that fails, it is no fault yet: the earlier stage may be making what it needs."""
    with tempfile.TemporaryDirectory(dir=Path.home()) as folder:
        module, mark = Path(folder, "stage.py"), Path(folder, "imported")
        note = f"open({str(mark)!r}, 'a').write('x')\n"
        # It fails only after its workers have been booked.
        module.write_text(note + "import time; time.sleep(2); raise ValueError" * mended)
        late = WorkerKind(cores=2, memory="1GiB", imports=["stage"], env={"PYTHONPATH": folder})
        cluster, client = make(kinds={"early": SMALL, "late": late}, max_nodes=1)
        cluster.adapt()
        first = client.submit(until_set, 0, "go", resources={"early": 1})
        second = client.submit(lambda _: get_worker().name, first, resources={"late": 1})
        eventually(mark.exists)
        assert not cluster.ledger.kinds["late"].wanted
        if mended:
            module.write_text(note)
        Event("go", client=client).set()
        assert second.result().startswith("late")
        assert mark.read_text() == "x" * (1 + mended)


def _count_agents(node):
    """Each is the command of an ssh session."""
    return int(as_root(node, "pgrep -cu user -P $(pgrep -d, -u user sshd) || true"))


def test_an_agent_without_workers_gives_its_memory_to_others(make):
    heavy = WorkerKind(cores=1, memory="1GiB", imports=["json"])
    job = sh("sbatch", "--parsable", "-c4", "--mem=2600M", "-o/dev/null", "--wrap=sleep 300")
    eventually(lambda: live_jobs()[0].state == "RUNNING")
    cluster, _ = make(kinds={"a": SMALL, "b": heavy}, job_id=job, max_nodes=1)
    cluster.scale(1, kind="a")
    cluster.scale(1, kind="b")
    cluster.wait_for_workers(2)
    (node,) = nodes(cluster)
    cluster.scale(0, kind="b")
    eventually(lambda: len(cluster.ledger.workers) == 1)
    assert _count_agents(node) == 2
    cluster.scale(2, kind="a")
    cluster.wait_for_workers(2)
    eventually(lambda: _count_agents(node) == 1)
    assert nodes(cluster) == [node]
    cluster.close()
    sh("scancel", job)


def test_a_result_is_handed_to_a_kind_that_needs_the_whole_maximum(make):
    cluster, client = make(kinds={"one": SMALL, "four": {"cores": 4, "memory": "1GiB"}})
    cluster.adapt(maximum_cores=4)
    first = client.submit(abs, -1, resources={"one": 1})
    second = client.submit(str, first, resources={"four": 1})
    assert client.submit(len, second, resources={"one": 1}).result(timeout=60) == 1
    eventually(lambda: sum(len(worker.cores) for worker in cluster.ledger.workers) <= 4)


@pytest.mark.parametrize("limit", ["max_nodes", "maximum"])
def test_a_task_that_waits_for_a_kind_that_it_keeps_out_does_not_hang(make, limit):
    kinds = {"small": SMALL, "whole": {"cores": 16, "memory": "1GiB"}}
    cluster, client = make(kinds=kinds, max_nodes=1 if limit == "max_nodes" else None)
    cluster.adapt(maximum_cores=16 if limit == "maximum" else None)

    def parent():
        with worker_client() as inner:
            child = inner.submit(abs, -1, resources={"whole": 1})
            return inner.submit(str, child).result()

    task = client.submit(parent, resources={"small": 1})
    if limit == "maximum":
        assert task.result(timeout=60) == "1"
    else:
        with pytest.raises(NoRoomError, match=r"max_nodes=1 leaves no room .* 'whole'"):
            task.result(timeout=60)
