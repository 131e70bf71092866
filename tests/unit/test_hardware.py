"""From the ledger's positions to CPUs and GPUs, for nodes that the test cluster does not have."""

import pytest

from dask_slurmpool.node import hardware


@pytest.mark.parametrize(
    ("mask", "whole_node", "expected"),
    [
        ([4, 36, 5, 37], False, [5, 37]),  # Slurm's cgroup has set the mask
        ([0, 4, 1, 5, 2, 6, 3, 7], True, [2, 6, 3, 7]),  # Slurm counts cores, the mask threads
        ([0, 4, 1, 5, 2, 6, 3, 7], False, []),  # other jobs have some of these
        ([0, 1], True, []),
    ],
)
def test_a_worker_is_pinned_only_where_the_mask_says_which_cpus_are_ours(
    mask, whole_node, expected
):
    assert hardware.cpus_for([2, 3], mask, 4, whole_node) == expected


@pytest.mark.parametrize(
    ("variable", "usable", "expected"),
    [("GPU-a,GPU-b", 2, "GPU-b"), ("", 2, "1"), ("", 8, "5")],
    ids=["set by srun", "renumbered by a cgroup", "all of the node's in sight"],
)
def test_a_gpu_is_named_as_the_worker_would_see_it(monkeypatch, variable, usable, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", variable)
    monkeypatch.setattr(hardware, "_usable_nvidia_devices", lambda: usable)
    assert hardware.gpu_variables([1], granted=[3, 5])["CUDA_VISIBLE_DEVICES"] == expected
