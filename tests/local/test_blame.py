"""Deaths that no running task explains, and tasks that no walltime is long enough for."""

import ctypes
import os
import signal
import time

import dask
import numpy as np
import pytest
from distributed import KilledWorker
from support import eventually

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
    task = client.submit(lambda: (tmp_path / "fixed").exists() or os._exit(1))
    with pytest.raises(KilledWorker):
        task.result()
    (tmp_path / "fixed").touch()
    task.retry()
    assert task.result() is True


@pytest.mark.parametrize("library", [ctypes.CDLL, ctypes.PyDLL], ids=["free", "holds the GIL"])
def test_a_task_that_three_walltimes_cut_off_fails(make, tmp_path, library):
    """The local site has no walltime, so each allocation is given one when the task runs."""
    cluster, client = make(site="local", n_workers=1)

    def endless():
        (tmp_path / str(os.getpid())).touch()
        library(None).sleep(999)

    task = client.submit(endless, resources={"default": 1}, priority=1)
    behind = client.submit(abs, -1, resources={"default": 1})
    for runs in (1, 2, 3):
        eventually(lambda: len(list(tmp_path.iterdir())) == runs)  # noqa: B023
        cluster._server._inbox.post(JobRetimed(cluster.ledger.held[0].id, time.monotonic() + 1))
    with pytest.raises(NoRoomError, match=r"3 times\. Raise `walltime`"):
        task.result()
    assert (behind.result(), len(list(tmp_path.iterdir()))) == (1, 3)
