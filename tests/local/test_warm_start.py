"""A forked worker is as good as a fresh one."""

import asyncio
import multiprocessing
import os
import random
import re
import sys
import time
import uuid
from concurrent.futures import ProcessPoolExecutor

import dask
import numpy as np
import psutil
import pytest
import threadpoolctl
from distributed import Environ, UploadDirectory, WorkerPlugin, get_worker
from support import eventually, running, told

from dask_slurmpool import LaunchError, NoRoomError, SettingsError, SlurmCluster


@pytest.fixture
def pair(make):
    def pair(**arguments):
        cluster, client = make(site="local", n_workers=2, **arguments)
        cluster.wait_for_workers(2)
        return cluster, client

    return pair


@pytest.fixture
def module(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda name, source: (tmp_path / f"{name}.py").write_text(source)


def test_what_differs_between_fresh_processes_differs_and_what_agrees_agrees(pair, module):
    module(
        "generators",
        "import random, numpy as np\n"
        "free = [random.Random(), np.random.default_rng(), np.random.RandomState()]\n"
        "seeded = [random.Random(1), np.random.default_rng(2**100), np.random.RandomState(1)]",
    )
    _, client = pair(imports=["generators"])

    def draw():
        generators = sys.modules["generators"]
        free = [g.random() for g in (random, np.random, *generators.free)]
        free += [uuid.uuid4(), os.getpid(), generators.free[1].spawn(1)[0].random()]
        return free, [g.random() for g in generators.seeded] + [hash("text")]

    (free_a, seeded_a), (free_b, seeded_b) = client.run(draw).values()
    assert all(a != b for a, b in zip(free_a, free_b, strict=True))
    assert seeded_a == seeded_b


def test_imports_happen_once_and_the_process_that_forks_has_one_thread(pair, module, tmp_path):
    module("counted", "open('imports', 'a').write('x')")
    _, client = pair(imports=["counted"])
    assert all(client.run(lambda: {"counted", "pandas"} <= sys.modules.keys()).values())
    assert (tmp_path / "imports").read_text() == "x"
    (parent,) = set(client.run(os.getppid).values())
    assert psutil.Process(parent).num_threads() == 1


def test_a_module_that_starts_a_thread_is_imported_after_the_fork(pair, module):
    module(
        "ticking",
        "import threading, time\n"
        "thread = threading.Thread(target=time.sleep, args=(99,), daemon=True)\n"
        "thread.start()",
    )
    cluster, client = pair(imports=["ticking"])
    assert all(client.run(lambda: sys.modules["ticking"].thread.is_alive()).values())
    assert told(cluster, "Importing ticking starts threads")


def test_each_worker_is_pinned_to_its_own_cores(pair):
    _, client = pair()
    first, second = client.run(os.sched_getaffinity, 0).values()
    assert len(first) == len(second) == 1
    assert first != second


@pytest.mark.parametrize("threads", [1, 2])
def test_blas_really_runs_cores_over_threads(make, threads):
    _, client = make(site="local", cores=2, processes=1, threads=threads, n_workers=1)

    def multiply():
        before = psutil.Process().num_threads()
        np.ones((600, 600)) @ np.ones((600, 600))
        found = threadpoolctl.ThreadpoolController().select(user_api="blas").info()
        (blas,) = (one for one in found if "scipy.libs" not in one["filepath"])
        return blas["num_threads"], psutil.Process().num_threads() - before

    assert client.submit(multiply).result() == (2 // threads, 2 // threads - 1)


def test_restarts_and_nanny_plugins_work(pair, module, tmp_path):
    cluster, client = pair()
    names, pids = running(cluster), set(client.run(os.getpid).values())
    client.restart()
    assert not pids & set(client.run(os.getpid).values())
    (tmp_path / "package").mkdir()
    (tmp_path / "package" / "uploaded.py").write_text("answer = 42")
    client.register_plugin(Environ({"FROM": "plugin"}))
    client.register_plugin(
        UploadDirectory("package", update_path=True, restart_workers=True, mode="workers")
    )
    cluster.wait_for_workers(2)
    seen = client.run(lambda: (os.environ["FROM"], __import__("uploaded").answer))
    assert list(seen.values()) == [("plugin", 42)] * 2
    assert running(cluster) == names


def test_a_worker_that_goes_tears_its_plugins_down_and_takes_its_children(pair, tmp_path):
    class Farewell(WorkerPlugin):
        def teardown(self, worker):
            (tmp_path / worker.name).touch()

    cluster, client = pair()
    client.register_plugin(Farewell())
    children = client.run(lambda: psutil.Popen(["sleep", "99"]).pid).values()
    cluster.scale(1)
    eventually(lambda: len(cluster.ledger.workers) == 1)
    assert len(list(tmp_path.iterdir())) == 1
    eventually(lambda: sum(map(psutil.pid_exists, children)) == 1)


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_tasks_can_use_multiprocessing_and_asyncio(make, method):
    def task():
        with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
            return pool.submit(abs, -1).result(), asyncio.run(asyncio.sleep(0, 2))

    _, client = make(site="local", n_workers=1)
    assert client.submit(task).result() == (1, 2)


def test_a_retired_or_expired_worker_is_replaced_under_a_new_name(pair):
    cluster, client = pair(worker_extra_args=["--lifetime 1s --lifetime-stagger 0"])
    first = running(cluster)
    eventually(lambda: len(running(cluster) - first) == 2)
    assert cluster.ledger.kinds["default"].failure is None
    assert client.submit(abs, -1).result() == 1


def test_every_worker_has_a_log_file_that_is_complete_at_close(pair, tmp_path):
    cluster, client = pair(log_directory=tmp_path)
    client.run(lambda dask_worker: print("I am", dask_worker.name))
    names = running(cluster)
    cluster.close()
    for name in names:
        assert f"I am {name}\n" in (tmp_path / f"{cluster.job_name}-{name}.log").read_text()


def test_a_flood_of_output_blocks_nothing_and_is_not_kept_whole(make):
    cluster, client = make(site="local", n_workers=1)

    def flood():
        for _ in range(200):
            print("x" * 10**6)
        print("the end")
        return get_worker().name

    name = client.submit(flood).result()
    cluster.scale(0)
    log = eventually(lambda: cluster.get_logs().get(name))
    assert "the end" in log
    assert len(log) <= 2**14


def test_this_machine_is_the_only_node(make):
    cluster, _ = make(site="local")
    cluster.scale(os.cpu_count() + 1)
    with pytest.raises(NoRoomError, match="This machine is the only node"):
        cluster.wait_for_workers(os.cpu_count() + 1)


def test_the_local_site_is_never_chosen_silently(monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")
    with pytest.raises(SettingsError, match=r"Slurm's commands are not on this host.*site='local'"):
        SlurmCluster(cores=1, memory="1GiB")


@pytest.mark.parametrize("killed", [False, True])
def test_the_next_worker_is_forked_ahead_and_forked_again_if_that_one_is_killed(make, killed):
    cluster, client = make(site="local", n_workers=1)
    first = psutil.Process(client.submit(os.getpid).result())
    eventually(lambda: len(first.parent().children()) == 2)
    (spare,) = set(first.parent().children()) - {first}
    if killed:
        spare.kill()
        spare.wait(10)
    cluster.scale(2)
    cluster.wait_for_workers(2)
    assert (spare.pid in client.run(os.getpid).values()) != killed
    assert not told(cluster, "killed")


def test_closing_leaves_no_process(make):
    cluster, client = make(site="local", n_workers=1)
    task = client.submit(time.sleep, 99)
    cluster.wait_for_workers(1)
    family = psutil.Process().children(recursive=True)
    ours = [p for p in family if re.search("lease|agent", " ".join(p.cmdline()))]
    assert len(ours) >= 5
    cluster.close()
    assert not psutil.wait_procs(ours, 10)[1]
    assert not task.done() or task.cancelled()


def test_dasks_setting_for_start_up_variables_is_honoured(make):
    with dask.config.set({"distributed.nanny.pre-spawn-environ.OMP_NUM_THREADS": 3}):
        _, client = make(site="local", n_workers=1)
    assert client.submit(os.getenv, "OMP_NUM_THREADS").result() == "3"


def test_a_home_that_cannot_be_written_does_not_stop_a_cluster(make, monkeypatch, caplog):
    monkeypatch.setenv("HOME", "/proc/nowhere")
    caplog.set_level("WARNING")
    _, client = make(site="local", n_workers=1, silence_logs=False)
    assert client.submit(abs, -1).result() == 1
    assert "the keys cannot be saved" in caplog.text


def test_another_version_of_distributed_is_refused(make, monkeypatch):
    monkeypatch.setattr("distributed.__version__", "2001.1.0")
    cluster, _ = make(site="local", n_workers=1)
    with pytest.raises(LaunchError, match=r"but the client has 2001\.1\.0"):
        cluster.wait_for_workers(1)


def test_a_memory_limit_of_zero_lifts_the_workers_limit_and_not_its_booking(make):
    cluster, client = make(site="local", n_workers=1, worker_extra_args=["--memory-limit", "0"])
    assert client.submit(lambda: get_worker().memory_manager.memory_limit).result() is None
    assert cluster.ledger.workers[0].memory == 2**30
