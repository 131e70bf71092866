"""Deaths that no running task explains, and tasks that no walltime is long enough for."""

import os
import signal
import time

import dask
import numpy as np
import pytest
from distributed import Event, KilledWorker
from support import eventually, running

from dask_slurmpool import NoRoomError
from dask_slurmpool.model.events import JobRetimed


def test_a_worker_killed_from_outside_while_idle_marks_nothing(make):
    with dask.config.set({"distributed.scheduler.allowed-failures": 0}):
        cluster, client = make(site="local", n_workers=1)
    cluster.wait_for_workers(1)
    (pid,) = client.run(os.getpid).values()
    os.kill(pid, signal.SIGSTOP)
    task = client.submit(abs, -1)
    eventually(lambda: any(client.processing().values()))
    os.kill(pid, signal.SIGKILL)
    assert task.result() == 1


def test_a_task_whose_inputs_kill_the_worker_ends_too(make):
    class Bomb:
        def __reduce__(self):
            return os._exit, (1,)

    kinds = {name: {"cores": 1, "memory": "1GiB"} for name in "ab"}
    with dask.config.set({"distributed.scheduler.allowed-failures": 1}):
        cluster, client = make(site="local", kinds=kinds)
    for kind in kinds:
        cluster.scale(1, kind=kind)
    bomb = client.submit(lambda: Bomb(), resources={"a": 1})
    with pytest.raises(KilledWorker):
        client.submit(id, bomb, resources={"b": 1}).result()
    assert client.submit(np.sum, [1, 2], resources={"b": 1}).result() == 3


def test_a_failed_task_can_be_retried(make, tmp_path):
    with dask.config.set({"distributed.scheduler.allowed-failures": 0}):
        _, client = make(site="local", n_workers=1)
    task = client.submit(lambda: (tmp_path / "mended").exists() or os._exit(1))
    with pytest.raises(KilledWorker):
        task.result()
    (tmp_path / "mended").touch()
    task.retry()
    assert task.result() is True


def test_a_task_that_three_walltimes_cut_off_fails(make):
    """The local site has no walltime, so each allocation is given one when the task runs."""
    cluster, client = make(site="local", n_workers=1)
    task = client.submit(lambda: Event("never").wait())
    for _ in range(3):
        before = eventually(lambda: running(cluster))
        eventually(lambda: any(w.executing for w in cluster.scheduler.workers.values()))
        cluster._server._inbox.post(JobRetimed(cluster.ledger.held[0].id, time.monotonic()))
        eventually(lambda: running(cluster).isdisjoint(before))  # noqa: B023
    with pytest.raises(NoRoomError, match=r"3 times\. Raise `walltime`"):
        task.result()
