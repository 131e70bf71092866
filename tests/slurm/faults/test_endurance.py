"""Many faults, many cycles, many clusters."""

import contextlib
import gc
import logging
import os
import random
import resource
import socket
import threading
import time
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import psutil
import pytest
from docker_slurm import as_root
from support import eventually, live_jobs, nodes, sh

from dask_slurmpool import NoRoomError, SlurmCluster

pytestmark = [pytest.mark.long, pytest.mark.timeout(1800)]


@pytest.mark.timeout(3600)
def test_no_series_of_faults_and_scales_gives_a_wrong_result_a_hang_or_a_leak(make, folder):
    kinds = {"a": {"cores": 4, "threads": 1, "memory": "1GiB"}, "b": {"cores": 6, "memory": "9GiB"}}
    # Killing a worker is blamed on its task, rightly, and may strike one task again and again.
    with dask.config.set({"distributed.scheduler.allowed-failures": 50}):
        cluster, client = make(kinds=kinds, idle_timeout=2, park_directory=folder)
    draw, results, over = random.Random(0), [], threading.Event()
    kept = deque(maxlen=20)  # results that live through many faults

    def compute():
        while not over.is_set():
            size = 10 + len(results) % 40
            with cluster.on("a"):
                array = da.arange(size * size, chunks=size).map_blocks(
                    lambda x: time.sleep(0.02) or x, dtype=int
                )
                array = array.reshape(size, size).rechunk((size, 4), method="p2p")
            with cluster.on("b"):
                total = client.compute((array * 2).sum())
            try:
                right = total.result() == size**2 * (size**2 - 1)
            except NoRoomError as error:  # faults can come faster than a shuffle finishes
                assert "got further" in str(error)
                continue
            with cluster.on("a"):
                kept.append((size, client.submit(np.arange, size * 100)))
            number, old = kept[len(kept) // 2]
            results.append(
                right and client.submit(np.sum, old).result() == sum(range(number * 100))
            )
            results.append(kept[0][1].result().tolist() == list(range(kept[0][0] * 100)))

    def kill(which):
        if workers := list(cluster.scheduler.workers):
            pids = client.run(which, workers=[draw.choice(workers)], on_error="ignore")
            for host, pid in pids.values():
                as_root(host, f"kill -KILL {pid} || true")

    def gap():
        for kind in "ab":
            cluster.scale(0, kind=kind)
        eventually(lambda: not cluster.ledger.workers, 60, lambda: cluster.ledger)
        cluster.adapt(maximum=6)

    def fill_disk():
        """No file that these workers write can grow, as under a full quota."""
        limit = resource.RLIMIT_FSIZE, (4096, resource.RLIM_INFINITY)
        client.run(resource.setrlimit, *limit, on_error="ignore")

    def damage(how):
        with contextlib.suppress(FileNotFoundError):
            how(draw.choice(sorted(folder.glob("*/*"))))

    def change_a_byte(path):
        with path.open("r+b") as file:
            file.seek(draw.randrange(1 + path.stat().st_size))
            file.write(b"?")

    offered = {}
    for line in sh("sinfo", "--noheader", "--Node", "--format=%N %c %m").splitlines():
        node, cores, mebibytes = line.split()
        offered[socket.gethostbyname(node)] = int(cores), int(mebibytes) * 2**20

    def overbooked():
        """Hosts where the scheduler sees more workers than fit on the node that Slurm describes."""
        cores, memory = Counter(), Counter()
        for worker in list(cluster.scheduler.workers.values()):
            cores[worker.host] += kinds[worker.name.rpartition("-")[0]]["cores"]
            memory[worker.host] += worker.memory_limit
        return {
            host: (cores[host], memory[host])
            for host in cores
            if cores[host] > offered[host][0] or memory[host] > offered[host][1]
        }

    faults = [
        gap,
        fill_disk,
        lambda: damage(change_a_byte),
        lambda: damage(Path.unlink),
        lambda: cluster.scale(draw.randint(0, 8), kind="a"),
        lambda: cluster.scale(draw.randint(1, 8), kind="a"),
        lambda: cluster.scale(draw.randint(1, 3), kind="b"),
        lambda: cluster.adapt(kind=draw.choice("ab"), maximum=draw.randint(1, 5)),
        lambda: sh("scancel", draw.choice(live_jobs()).id),
        lambda: sh(
            "srun", "-p", "urgent", "--exclusive", "-w", draw.choice(nodes(cluster)), "true"
        ),
        lambda: kill(lambda: (os.environ["SLURMD_NODENAME"], os.getpid())),
        lambda: kill(lambda: (os.environ["SLURMD_NODENAME"], os.getppid())),
    ]
    cluster.adapt(maximum=6)
    with ThreadPoolExecutor(1) as thread:
        computing = thread.submit(compute)
        try:
            for _ in range(1000):
                with contextlib.suppress(IndexError):  # just now there is nothing to strike
                    draw.choice(faults)()
                time.sleep(draw.uniform(0, 1))  # the spacing of faults is part of the input
                # The scheduler lists a killed worker for a moment, beside its replacement.
                eventually(lambda: not overbooked(), 10, overbooked)
                assert not computing.done(), computing.result()
        finally:
            over.set()
            cluster.scale(2, kind="a")
            cluster.scale(1, kind="b")
        computing.result(timeout=120)
    assert len(results) >= 10
    assert all(results)
    eventually(lambda: len(cluster.ledger.workers) == len(client.nthreads()) == 3, 60)
    eventually(lambda: sorted(job.nodes for job in live_jobs()) == nodes(cluster))
    print(f"{len(results)} results were right.")
    cluster.close()
    assert not list(folder.iterdir())


@pytest.fixture
def _no_logs():
    """pytest would keep every log record, and all that it refers to."""
    logging.disable()
    yield
    logging.disable(logging.NOTSET)


def footprint():
    gc.collect()
    me = psutil.Process()
    threads = [t for t in threading.enumerate() if not t.name.startswith("asyncio_")]  # a pool's
    return me.num_fds(), len(threads), me.memory_info().rss / 2**20


def assert_flat(before, mebibytes):
    def flat():
        now = footprint()
        return now[0] <= before[0] + 2 and now[1] <= before[1] and now[2] <= before[2] + mebibytes

    eventually(flat, what=lambda: (before, footprint()))
    print(f"Descriptors, threads and MiB went from {before} to {footprint()}.")


@pytest.mark.usefixtures("_no_logs")
def test_five_hundred_cycles_leave_descriptors_threads_and_memory_flat(make):
    # Dask keeps a lost worker's events for an hour, and logs of fixed length.
    limits = {
        "scheduler.events-cleanup-delay": "1s",
        "admin.log-length": 100,
        "admin.low-level-log-length": 100,
    }
    with dask.config.set({f"distributed.{name}": value for name, value in limits.items()}):
        cluster, client = make()

        def cycle(number):
            cluster.scale(3)
            cluster.wait_for_workers(3)
            assert client.submit(abs, -number).result() == number
            left = 0 if number % 10 == 0 else 1  # every tenth time, the node goes too
            cluster.scale(left)
            eventually(lambda: len(cluster.ledger.workers) == left)

        def agents_descriptors():
            (number,) = client.run(lambda: psutil.Process().num_fds(), nanny=True).values()
            return number

        for number in range(100):
            cycle(number)
        in_agent, before = agents_descriptors(), footprint()
        for number in range(100, 500):
            cycle(number)
        assert agents_descriptors() <= in_agent + 2
        assert_flat(before, 15)


@pytest.mark.usefixtures("_no_logs")
def test_fifty_clusters_in_one_process_leave_descriptors_threads_and_memory_flat():
    for number in range(50):
        options = {"dashboard_address": None}
        with (
            SlurmCluster(cores=1, memory="1GiB", n_workers=1, scheduler_options=options) as cluster,
            cluster.get_client() as client,
        ):
            assert client.submit(abs, -number).result() == number
        if number == 9:
            before = footprint()
    assert_flat(before, 15)
