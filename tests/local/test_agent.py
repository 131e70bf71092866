"""An agent, driven through its protocol, with a plain scheduler."""

import ctypes
import json
import os
import queue
import socket
import subprocess
import sys
import threading
import time

import distributed
import psutil
import pytest
from distributed import Client, LocalCluster
from support import eventually

from dask_slurmpool.node.protocol import MARK, AgentConfig, Booking, encode

MAIN = (
    "import json, sys; from dask_slurmpool.node import agent; agent.main(json.loads(sys.argv[1]))"
)


class Agent:
    """The driver's end of an agent that runs on this host."""

    def __init__(self, scheduler, folder, prelude="", nanny=True, options=None):
        config = AgentConfig(
            distributed=distributed.__version__,
            config={},
            inherited={},
            path=[],
            imports=[],
            optional_imports=[],
            libraries=[],
            late_imports=[],
            expected_modules=[],
            keys=None,
            plain_within_host=False,
            key_directory=None,
            cores=4096,  # more than the host has, so that no worker is pinned
            whole_node=False,
            gpu_ids=[0, 1, 2, 3],
            output_limit=2**14,
            nanny=nanny,
            command=None,
            options=options or {},
        )
        devices = dict.fromkeys(("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"), "0,1,2,3")
        self.process = subprocess.Popen(
            [sys.executable, "-c", f"{prelude}\n{MAIN}", json.dumps(config)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, **devices, "DASK_TEMPORARY_DIRECTORY": str(folder)},
        )
        self._scheduler, self._messages = scheduler, queue.SimpleQueue()
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self):
        for line in self.process.stdout:
            if line.startswith(MARK):
                self._messages.put(json.loads(line.removeprefix(MARK)))

    def send(self, *messages):
        self.process.stdin.write(b"".join(map(encode, messages)))
        self.process.stdin.flush()

    def start(self, count=1, then=()):
        workers = [
            Booking(
                name=f"w-{n}",
                threads=1,
                memory=2**30,
                allowed=2**30,
                resources={},
                cores=[n],
                gpus=[n],
                shares_gpu=False,
            )
            for n in range(count)
        ]
        probe = ["127.0.0.1", 0]
        self.send(
            {"op": "start", "workers": workers, "scheduler": self._scheduler, "probe": probe}, *then
        )

    def expect(self, op, seconds=30):
        deadline = time.monotonic() + seconds
        while (message := self._messages.get(timeout=deadline - time.monotonic()))["op"] != op:
            pass
        return message

    def tasks(self):
        self.send({"op": "list"})
        return self.expect("running")["tasks"]


STOP = {"op": "stop", "name": "w-0"}


@pytest.fixture
def client():
    with (
        LocalCluster(
            n_workers=0,
            processes=False,
            protocol="tcp",
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client


@pytest.fixture
def launch(client, tmp_path):
    agents = []

    def launch(scheduler=client.scheduler.address, **arguments):
        agents.append(Agent(scheduler, tmp_path, **arguments))
        agents[-1].expect("ready")
        return agents[-1]

    yield launch
    for agent in agents:
        agent.process.stdin.close()
        agent.process.wait(30)


def gil_holder(flag):
    """A task that makes the file `flag` while it holds the GIL, and never lets go."""
    return lambda: ctypes.PyDLL(None).system(f"touch '{flag}'; sleep 600".encode())


def test_each_worker_gets_its_own_gpus_even_if_dask_awaits_before_making_the_process(
    launch, client
):
    prelude = (
        "import asyncio, distributed\n"
        "base, everyone = distributed.Nanny.instantiate, asyncio.Barrier(4)\n"
        "async def instantiate(self):\n"
        "    await everyone.wait()\n"
        "    return await base(self)\n"
        "distributed.Nanny.instantiate = instantiate"
    )
    launch(prelude=prelude).start(4)
    client.wait_for_workers(4, timeout=20)

    def devices(dask_worker):
        name = "ROCR" if os.path.exists("/dev/kfd") else "CUDA"  # noqa: PTH110
        return dask_worker.name, os.environ[f"{name}_VISIBLE_DEVICES"]

    assert dict(client.run(devices).values()) == {f"w-{n}": str(n) for n in range(4)}


@pytest.mark.parametrize("nanny", [True, False])
def test_a_task_that_holds_the_gil_is_listed_and_is_a_suspect_when_stopped(
    launch, client, tmp_path, nanny
):
    agent = launch(nanny=nanny)
    assert agent.tasks() == {}
    agent.start(2)
    client.wait_for_workers(2)
    assert agent.tasks() == {"w-0": [], "w-1": []}
    task = client.submit(gil_holder(tmp_path / "held"), key=("stuck", 1), workers="w-0")
    eventually((tmp_path / "held").exists)
    assert agent.tasks() == {"w-0": [str(task.key)], "w-1": []}
    agent.send(STOP)
    assert agent.expect("died")["suspects"] == [str(task.key)]
    assert agent.tasks() == {"w-1": []}


def test_a_task_that_holds_the_gil_is_a_suspect_when_dask_restarts_its_worker(
    launch, client, tmp_path
):
    agent = launch()
    agent.start()
    client.wait_for_workers(1)
    task = client.submit(gil_holder(tmp_path / "held"))
    eventually((tmp_path / "held").exists)
    scheduler = client.cluster.scheduler
    client.sync(scheduler.restart_workers, wait_for_workers=False, timeout=5, stimulus_id="test")
    assert agent.expect("died")["suspects"] == [task.key]


def test_a_long_task_on_a_worker_that_answers_is_no_suspect(launch, client):
    agent = launch()
    agent.start()
    task = client.submit(time.sleep, 600)
    eventually(lambda: agent.tasks() == {"w-0": [task.key]})
    agent.send(STOP)
    assert agent.expect("died")["suspects"] == []


def test_a_worker_that_keeps_crashing_is_not_retryable(launch):
    source = (
        "import os\n"
        "def dask_setup(worker): worker.loop.call_later(0.5, os._exit, 1)\n"  # once it has started
    )
    agent = launch(options={"preload": [source]})
    agent.start()
    ended = agent.expect("ended", 60)
    assert "5 times in a row" in ended["error"]
    assert ended["retryable"] is False


HANGS = {
    "deaf to SIGTERM": "signal.signal(signal.SIGTERM, signal.SIG_IGN); flag(); time.sleep(600)",
    "in dask_setup": "async def dask_setup(worker): flag(); await asyncio.sleep(600)",
}


@pytest.mark.parametrize("nanny", [True, False])
@pytest.mark.parametrize("how", HANGS)
def test_a_worker_that_is_stuck_starting_can_be_stopped(launch, tmp_path, nanny, how):
    flag = tmp_path / "pid"
    source = (
        "import asyncio, os, signal, time\n"
        f"def flag(): os.symlink(str(os.getpid()), {str(flag)!r})\n{HANGS[how]}"
    )
    agent = launch(nanny=nanny, options={"preload": [source]})
    agent.start()
    eventually(flag.is_symlink)
    agent.send(STOP)
    ended = agent.expect("ended", 8)
    assert ended == {"op": "ended", "name": "w-0", "error": None, "retryable": True}
    assert not psutil.pid_exists(int(flag.readlink().name))


@pytest.mark.parametrize("nanny", [True, False])
def test_a_worker_whose_scheduler_never_answers_can_be_stopped(launch, nanny):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        agent = launch(f"tcp://127.0.0.1:{silent.getsockname()[1]}", nanny=nanny)
        agent.start()
        with silent.accept()[0]:
            agent.send(STOP)
            assert agent.expect("ended", 8)["error"] is None


@pytest.mark.parametrize("nanny", [True, False])
def test_a_worker_that_is_stopped_as_it_is_started_ends(launch, nanny):
    prelude = (  # a busy agent, which finds both messages waiting
        "import asyncio; get = asyncio.Queue.get\n"
        "async def get_late(self):\n"
        "    asyncio.Queue.get = get\n"
        "    while self.qsize() < 2: await asyncio.sleep(0.01)\n"
        "    return await get(self)\n"
        "asyncio.Queue.get = get_late"
    )
    agent = launch(
        prelude=prelude, nanny=nanny, options={"preload": ["import time\ntime.sleep(600)"]}
    )
    agent.start(then=[STOP])
    assert agent.expect("ended", 8)["error"] is None
