"""For a machine with an NVIDIA GPU and PyTorch: `pytest tests/gpu`."""

import sys

import pytest
from support import told

from dask_slurmpool import NoRoomError, WorkerKind

KINDS = {
    "gpu": WorkerKind(cores=2, threads=1, memory="8GiB", gpus=1),
    "cpu": WorkerKind(cores=1, memory="4GiB"),
}


def multiply():
    import torch

    return torch.cuda.device_count(), int(
        (torch.ones(8, 8, device="cuda") @ torch.ones(8, device="cuda")).sum()
    )


def test_a_forked_worker_computes_on_its_gpu_and_others_see_none(make):
    cluster, client = make(site="local", kinds=KINDS, imports=["torch"])
    cluster.scale(1, kind="gpu")
    cluster.scale(2, kind="cpu")
    cluster.wait_for_workers(3)
    assert client.submit(lambda: multiply(), resources={"gpu": 1}).result() == (1, 64)
    assert sorted(client.run(lambda: sys.modules["torch"].cuda.is_available()).values()) == [
        0,
        0,
        1,
    ]
    assert len(set(client.run(lambda: float(sys.modules["torch"].rand(1))).values())) == 3
    client.restart()
    assert client.submit(lambda: multiply(), resources={"gpu": 1}).result() == (1, 64)


def test_a_module_that_touches_cuda_is_imported_after_the_fork(make, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "eager.py").write_text("import torch\ntorch.cuda.init()")
    cluster, client = make(
        site="local", kinds={"gpu": KINDS["gpu"]}, imports=["eager"], n_workers=1
    )
    assert client.submit(lambda: multiply()).result() == (1, 64)
    assert told(cluster, "Importing eager starts threads")


def test_gpus_are_not_overbooked(make):
    cluster, _ = make(site="local", kinds=KINDS, n_workers=1)
    cluster.wait_for_workers(1)
    more = cluster.ledger.nodes[0].capacity.gpus + 1
    cluster.scale(more)
    with pytest.raises(NoRoomError, match="1 GPU"):
        cluster.wait_for_workers(more)
