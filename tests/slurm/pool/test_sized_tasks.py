"""Memory, sizes, reserved kinds and the report, where Slurm enforces limits and keeps accounts."""

import os
import subprocess
import sys
import time

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import get_worker, wait
from support import IMAGES, eventually, nodes, sh

from dask_slurmpool import OutOfMemoryError

MIB = 2**20
SMALL = {"cores": 1, "memory": "400MiB"}


def my_memory(*_):
    return get_worker().memory_manager.memory_limit // MIB


def my_kind(*_):
    return get_worker().name.rpartition("-")[0]


def hold(mebibytes, seconds=0.5):
    held = np.ones(mebibytes * MIB, "u1")
    time.sleep(seconds)
    return len(held) and my_memory()


def program(mebibytes, seconds=0.5):
    source = f"import time; held = b'x' * ({mebibytes} << 20); time.sleep({seconds})"
    subprocess.run([sys.executable, "-Sc", source], check=True)
    return my_memory()


def test_a_program_that_is_too_large_does_not_get_its_neighbours_killed(make, folder):
    def neighbour(number):
        with (folder / str(number)).open("a") as file:
            print("ran", file=file)
        return program(280, 6)

    cluster, client = make(**SMALL, n_workers=3, exclusive="auto")
    cluster.wait_for_workers(3)
    neighbours = client.map(neighbour, range(2))
    eventually(lambda: len(list(folder.iterdir())) == 2)
    assert client.submit(program, 1050).result() >= 1200
    assert client.gather(neighbours) == [400, 400]
    assert [file.read_text() for file in folder.iterdir()] == ["ran\n"] * 2


def test_a_task_that_needs_three_times_its_memory_gets_it_and_no_result_is_lost(make):
    def grow():
        held = []
        for _ in range(60):
            held.append(np.ones(20 * MIB, "u1"))
            time.sleep(0.01)
        time.sleep(0.3)
        return my_memory()

    cluster, client = make(**SMALL, n_workers=1, exclusive="auto")
    data, result = client.scatter("irreplaceable"), client.submit(os.urandom, 8)
    before = result.result()
    assert client.submit(grow).result() == 1600
    assert (data.result(), result.result()) == ("irreplaceable", before)
    eventually(lambda: len(cluster.ledger.allocations) == 1, what=lambda: cluster.ledger)


@pytest.mark.parametrize("task", [hold, program])
def test_a_kill_by_the_kernel_is_treated_alike(make, task):
    with dask.config.set({"distributed.worker.memory.terminate": False}):
        cluster, client = make(**SMALL, n_workers=1, exclusive="auto")
    assert client.submit(task, 700).result() == 800
    assert cluster.report().to_dict()["kinds"]["default"]["retries"] == 1


@pytest.mark.parametrize("exclusive", [True, pytest.param("auto", marks=pytest.mark.long)])
def test_a_task_that_leaks_without_end_fails_and_its_neighbours_finish(make, exclusive):
    def leak():
        held = []
        while True:
            held.append(np.ones(10 * MIB, "u1"))

    _, client = make(**SMALL, n_workers=4, max_memory="2GiB", exclusive=exclusive)
    neighbours = client.map(hold, [100] * 12, pure=False)
    with pytest.raises(OutOfMemoryError, match=r"'leak-.*2\.00 GiB\. max_memory is 2\.00 GiB"):
        client.submit(leak).result()
    assert client.gather(neighbours) == [400] * 12


def test_a_sized_task_gets_cores_gpus_and_its_kinds_image_within_max_nodes(make):
    def seen():
        import humanize

        names = "SLURM_CPUS_ON_NODE", "OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES"
        return humanize.__version__, *map(os.getenv, names)

    kinds = {
        "cpu": {**SMALL, "image": f"{IMAGES}/worker.sif", "queue": "gpu"},
        "gpu": {**SMALL, "image": f"{IMAGES}/other.sif", "gpus": 1, "queue": "gpu"},
    }
    cluster, client = make(kinds=kinds, max_nodes=1)
    cluster.adapt()
    found = client.submit(seen, resources={"cores": 8, "memory": 30e9}).result()
    assert found == ("4.12.3", "8", "8", "")
    assert cluster.ledger.workers[0].memory >= 30e9  # which is more than this host really has
    version, *_, gpus = client.submit(seen, resources={"gpus": 2}, pure=False).result()
    assert (version, gpus, len(nodes(cluster))) == ("4.11.0", "0,1", 1)


def test_an_adaptive_gpu_node_is_not_kept_by_work_that_names_no_kind(make):
    kinds = {"cpu": SMALL, "gpu": {**SMALL, "gpus": 1, "queue": "gpu"}}
    cluster, client = make(kinds=kinds, exclusive="auto")
    cluster.scale(2, kind="cpu")
    cluster.adapt(kind="gpu")
    cluster.wait_for_workers(2)
    step = client.submit(my_kind, resources={"gpu": 1})
    wait(step)
    slowly = client.map(lambda *_: time.sleep(0.02) or my_kind(), range(300), [step] * 300)
    assert set(client.gather(slowly)) == {"cpu"}
    eventually(lambda: [held.request.kind.name for held in cluster.ledger.held] == ["cpu"])


@pytest.mark.long
def test_a_converted_array_is_computed_in_one_image(make):
    def version(block):
        import humanize

        return block + int(humanize.__version__.split(".")[1])

    kinds = {name: {**SMALL, "image": f"{IMAGES}/{name}.sif"} for name in ("worker", "other")}
    kinds["other"]["reserved"] = False
    cluster, _ = make(kinds=kinds)
    for kind in kinds:
        cluster.scale(1, kind=kind)
    cluster.wait_for_workers(2)
    with cluster.on("other"):
        array = da.zeros(20, chunks=1, dtype=int).map_blocks(version, dtype=int)
    assert set(np.concatenate(dask.compute(*array.to_delayed()))) == {11}


@pytest.mark.long
def test_a_restart_brings_new_agents_on_the_same_node(make, folder, monkeypatch):
    (folder / "model.py").write_text("VALUE = 1")
    monkeypatch.syspath_prepend(folder)
    cluster, client = make(**SMALL, n_workers=2, imports=["model"], exclusive="auto")
    cluster.wait_for_workers(2)
    jobs = [held.job_id for held in cluster.ledger.held]
    (folder / "model.py").write_text("VALUE = 22")
    client.restart()
    assert list(client.run(lambda: sys.modules["model"].VALUE).values()) == [22, 22]
    assert [held.job_id for held in cluster.ledger.held] == jobs


def test_the_report_is_close_to_the_truth_and_agrees_with_sacct(make):
    def known(in_a_program):
        """Holds 500 MiB for 8 s or more, and computes for 4 s. Returns what it measured."""
        source = (
            "import time; began = time.time(); held = b'x' * (500 << 20)\n"
            "filled, until = time.time(), time.process_time() + 4\n"
            "while time.process_time() < until: sum(range(10000))\n"
            "time.sleep(max(0, filled + 8 - time.time()))\n"
            "seconds = time.time() - (began + filled) / 2\n"
        )
        before, found = sum(os.times()[:4]), {}
        if in_a_program:
            output = subprocess.check_output([sys.executable, "-Sc", f"{source}print(seconds)"])
            found["seconds"] = float(output)
        else:
            exec(source, found)
            del found["held"]
        return sum(os.times()[:4]) - before, 500 * MIB * found["seconds"]

    cluster, client = make(cores=1, memory="1GiB", n_workers=2, exclusive="auto")
    cluster.wait_for_workers(2)
    seconds, byte_seconds = map(sum, zip(*client.gather(client.map(known, [0, 1])), strict=True))
    (job,) = (held.job_id for held in cluster.ledger.held)
    assert "Core-hours" in str(cluster.report())
    client.close()
    cluster.close()
    report = cluster.report().to_dict()["kinds"]["default"]
    assert report["core_hours"]["used"] * 3600 == pytest.approx(seconds, rel=0.15)
    used = report["memory_gib_hours"]["used"] * 3600 * 2**30
    assert used == pytest.approx(byte_seconds, rel=0.15)
    assert report["peak_memory"] == pytest.approx(500 * MIB, rel=0.15)
    assert report["suggested"]["cores"] == 1

    def accounts():
        fields = "--format=State,ElapsedRaw,AllocCPUS,ReqMem"
        state, *figures = sh("sacct", "-nPX", f"--jobs={job}", "--units=M", fields).split("|")
        return state != "RUNNING" and [int(figure.rstrip("Mnc")) for figure in figures]

    elapsed, cpus, mebibytes = eventually(accounts)
    # Slurm counts whole seconds, at both ends.
    assert report["core_hours"]["billed"] * 3600 / cpus == pytest.approx(elapsed, abs=2)
    billed = report["memory_gib_hours"]["billed"] * 3600 * 1024
    assert billed / mebibytes == pytest.approx(elapsed, abs=2)
