"""For a machine with one NVIDIA GPU, PyTorch, JAX and CuPy: `pytest tests/gpu`."""

import importlib
import sys

import pytest
from distributed import wait
from support import eventually, sh, told

from dask_slurmpool import NoRoomError, WorkerKind

KINDS = {
    "gpu": WorkerKind(cores=2, threads=1, memory="8GiB", gpus=1),
    "cpu": WorkerKind(cores=1, memory="4GiB"),
}
ON_GPU = {"resources": {"gpu": 1}, "pure": False}
each_library = pytest.mark.parametrize("library", ["torch", "jax", "cupy"])


def ones(library, size=8):
    """Of four bytes each, on the GPU."""
    module = importlib.import_module(library)
    if library == "torch":
        return module.ones(size, device="cuda")
    if library == "jax":
        return module.numpy.ones(size, device=module.devices("gpu")[0]).block_until_ready()
    return module.ones(size, dtype="float32")


def square(array):
    assert "cuda" in str(array.device).lower()
    return int(array @ array)


def compute(library):
    return square(ones(library))


def count_gpus(library):
    module = importlib.import_module(library)
    if library == "torch":
        return module.cuda.device_count()
    return len(module.devices("gpu")) if library == "jax" else module.cuda.runtime.getDeviceCount()


def sees_a_gpu(library):
    try:
        return compute(library) == 8
    except RuntimeError:
        return False


def gpu_bytes(which):
    """`which` is "used" or "total"."""
    return (
        int(sh("nvidia-smi", f"--query-gpu=memory.{which}", "--format=csv,noheader,nounits")) << 20
    )


def fill(client, library, share, **options):
    """Futures of arrays that take this part of the GPU's memory, a GiB each."""
    number = int(share * gpu_bytes("total")) >> 30
    arrays = [client.submit(ones, library, 2**28, pure=False, **options) for _ in range(number)]
    wait(arrays)
    assert not [array.exception() for array in arrays if array.status != "finished"]
    return arrays


@each_library
@pytest.mark.parametrize("before_the_fork", [True, False])
def test_a_worker_computes_on_its_gpu_and_others_see_none(make, library, before_the_fork):
    cluster, client = make(site="local", kinds=KINDS, imports=[library] * before_the_fork)
    cluster.scale(1, kind="gpu")
    cluster.scale(2, kind="cpu")
    cluster.wait_for_workers(3)
    if before_the_fork:
        assert all(client.run(lambda: library in sys.modules).values())
        assert not told(cluster, "starts threads")
    assert client.submit(compute, library, **ON_GPU).result() == 8
    assert client.submit(count_gpus, library, **ON_GPU).result() == 1
    assert sorted(client.run(sees_a_gpu, library).values()) == [False, False, True]
    client.restart()
    assert client.submit(count_gpus, library, **ON_GPU).result() == 1
    assert client.submit(compute, library, **ON_GPU).result() == 8


@pytest.mark.parametrize("library", ["torch", "cupy"])  # JAX has no generator of its own
def test_forked_workers_draw_different_numbers(make, library):
    def draw():
        module = sys.modules[library]
        return float(module.rand((), device="cuda") if library == "torch" else module.random.rand())

    cluster, client = make(site="local", memory="4GiB", gpus=0.25, imports=[library], n_workers=3)
    cluster.wait_for_workers(3)
    assert len(set(client.run(draw).values())) == 3
    if library == "torch":  # its CPU has a generator of its own
        assert len(set(client.run(lambda: float(sys.modules["torch"].rand(1))).values())) == 3


@each_library
def test_a_module_that_touches_the_gpu_is_imported_after_the_fork(
    make, tmp_path, monkeypatch, library
):
    touch = {"torch": "cuda.init()", "jax": "devices()", "cupy": "ones(1)"}[library]
    monkeypatch.chdir(tmp_path)
    (tmp_path / "eager.py").write_text(f"import {library}\n{library}.{touch}")
    cluster, client = make(
        site="local", kinds={"gpu": KINDS["gpu"]}, imports=["eager"], n_workers=1
    )
    assert client.submit(compute, library).result() == 8
    assert client.submit(count_gpus, library).result() == 1
    assert told(cluster, "Importing eager starts threads")


@each_library
def test_workers_that_share_a_gpu_can_each_use_their_part(make, library):
    cluster, client = make(site="local", memory="8GiB", gpus=0.5, n_workers=2)
    cluster.wait_for_workers(2)
    first, second = client.nthreads()
    held = [fill(client, library, 1 / 3, workers=[worker]) for worker in (first, second)]
    assert client.submit(square, held[0][0], workers=[second]).result() == pytest.approx(2**28)


@each_library
def test_a_gpus_results_are_parked_and_its_memory_is_given_back(make, tmp_path, library):
    before = gpu_bytes("used")
    cluster, client = make(site="local", kinds=KINDS, park_directory=tmp_path, n_workers=1)
    array = client.submit(ones, library, 2**20, **ON_GPU)
    wait(array)
    assert gpu_bytes("used") > before
    cluster.scale(0)
    eventually(lambda: not cluster.ledger.nodes and gpu_bytes("used") <= before)
    assert cluster.ledger.parked.results == 1
    cluster.scale(1)
    assert client.submit(square, array, **ON_GPU).result() == 2**20


@each_library
def test_a_task_that_overfills_the_gpu_fails_alone(make, library):
    cluster, client = make(site="local", kinds=KINDS, n_workers=1)
    cluster.wait_for_workers(1)
    workers = client.nthreads()
    with pytest.raises(Exception, match=r"(?i)out of memory|RESOURCE_EXHAUSTED"):
        client.submit(ones, library, gpu_bytes("total") // 2, **ON_GPU).result()
    assert client.submit(compute, library, **ON_GPU).result() == 8
    assert client.nthreads() == workers


def test_gpus_are_not_overbooked(make):
    cluster, _ = make(site="local", kinds=KINDS, n_workers=1)
    cluster.wait_for_workers(1)
    more = cluster.ledger.nodes[0].capacity.gpus + 1
    cluster.scale(more)
    with pytest.raises(NoRoomError, match="1 GPU"):
        cluster.wait_for_workers(more)
