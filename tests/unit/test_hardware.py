"""From the ledger's positions to CPUs and GPUs, for nodes that the test cluster does not have."""

import os
import subprocess

import pytest

from dask_slurmpool.cli.worker_check import scratch_trouble
from dask_slurmpool.launch import apptainer
from dask_slurmpool.model.kinds import Software
from dask_slurmpool.node import hardware

# Written in the form that `nvidia-smi -L` has; no such card was at hand.
CARD = "GPU {0}: NVIDIA A100-SXM4-40GB (UUID: GPU-{0})\n"
INSTANCE = "  MIG {0}      Device  0: (UUID: MIG-{1})\n"
SMALL, OTHER, LARGE = (
    INSTANCE.format(*x) for x in (("1g.5gb", "a"), ("1g.5gb", "b"), ("3g.20gb", "c"))
)


@pytest.fixture(autouse=True)
def write(tmp_path, monkeypatch):
    """Writes files of a made-up node."""
    monkeypatch.setattr(hardware, "_ROOT", tmp_path)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    for name in ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", hardware.GPU_TYPES):
        monkeypatch.delenv(name, raising=False)

    def write(name, text=""):
        (file := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        file.chmod(0o755)

    yield write
    hardware._listed_devices.cache_clear()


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


@pytest.mark.parametrize(
    ("listing", "types", "granted", "expected"),
    [
        (CARD.format(0) + SMALL + OTHER, "1g.5gb,1g.5gb", [3, 4], ["MIG-a", "MIG-b"]),
        (CARD.format(0) + LARGE + SMALL, "a100_1g.5gb,a100_3g.20gb", [1, 6], ["MIG-a", "MIG-c"]),
        (CARD.format(0) + CARD.format(1) + SMALL + OTHER, "1g.5gb", [2], ["MIG-b"]),
        (CARD.format(0) + CARD.format(1) + SMALL, "a100,1g.5gb", [0, 1], ["GPU-0", "MIG-a"]),
        (CARD.format(0) + SMALL, "", [5], ["MIG-a"]),
    ],
    ids=["in a cgroup", "two sizes", "no cgroup", "beside a whole card", "no type"],
)
def test_without_srun_mig_instances_are_named_by_uuid(
    write, monkeypatch, listing, types, granted, expected
):
    write("dev/nvidia0")
    write("nvidia-smi", f"#!/bin/sh\ncat <<END\n{listing}END\n")
    if not types:
        write("proc/driver/nvidia/capabilities/gpu0/mig/gi7/access")
    monkeypatch.setenv(hardware.GPU_TYPES, types)
    names = [hardware.gpu_variables([n], granted) for n in range(len(granted))]
    assert [one["CUDA_VISIBLE_DEVICES"] for one in names] == expected
    assert hardware.measure()["gpus"] >= len(granted)


@pytest.mark.parametrize(
    ("devices", "types", "variable", "option"),
    [
        (["kfd", "nvidia0"], "a100", "CUDA_VISIBLE_DEVICES", "--nv"),
        (["kfd", "nvidia0"], "", "CUDA_VISIBLE_DEVICES", "--nv"),
        (["kfd", "nvidia0"], "mi210", "ROCR_VISIBLE_DEVICES", "--rocm"),
        (["kfd"], "", "ROCR_VISIBLE_DEVICES", "--rocm"),
        ([], "", "CUDA_VISIBLE_DEVICES", "--nv"),
    ],
)
def test_the_granted_devices_decide_between_cuda_and_rocm(
    write, monkeypatch, tmp_path, devices, types, variable, option
):
    for device in devices:
        write(f"dev/{device}")
    monkeypatch.setenv(hardware.GPU_TYPES, types)
    assert hardware.gpu_variables([0], [0])[variable] == "0"
    shell = apptainer.prefix(Software(uses_gpus=True), bool(hardware.AMD_TYPE.search(types)))
    script = "apptainer=(echo)\n" + shell.replace("/dev/", f"{tmp_path}/dev/")
    assert subprocess.check_output(["bash", "-c", script], text=True).split() == ["exec", option]


@pytest.mark.parametrize(
    ("types", "devices", "found"), [(",", 1, 1), (",", 0, None), (None, 1, None)]
)
def test_gpus_are_counted_only_by_an_agent_that_uses_them_and_where_the_node_shows_them(
    write, monkeypatch, types, devices, found
):
    for number in range(devices):
        write(f"dev/nvidia{number}")
    if types:
        monkeypatch.setenv(hardware.GPU_TYPES, types)
    assert hardware.measure()["gpus"] == found


@pytest.mark.parametrize(
    "files",
    [
        {
            "job/memory.max": "5000",
            "job/step/memory.max": "max",
            "job/cpu.max": "250000 100000",
            "job/step/cpu.max": "max 100000",
        },
        {
            "memory/job/memory.limit_in_bytes": "5000",
            "memory/job/step/memory.limit_in_bytes": "9223372036854771712",
            "cpu/job/cpu.cfs_quota_us": "250000",
            "cpu/job/cpu.cfs_period_us": "100000",
            "cpu/cpu.cfs_quota_us": "-1",
            "cpu/cpu.cfs_period_us": "100000",
        },
    ],
    ids=["v2", "v1"],
)
def test_the_tightest_limit_of_any_enclosing_cgroup_counts(write, monkeypatch, files):
    monkeypatch.setattr(hardware, "_mask", set)
    assert [hardware.measure()[name] for name in ("cores", "memory")] == [None, None]
    write("proc/self/cgroup", "4:memory:/job/step\n1:cpu,cpuacct:/job/step\n0::/job/step\n")
    for name, text in files.items():
        write(f"sys/fs/cgroup/{name}", text)
    assert [hardware.measure()[name] for name in ("cores", "memory")] == [3, 5000]


def test_a_limit_of_all_the_nodes_memory_is_none(write):
    write("proc/self/cgroup", "0::/job\n")
    write("sys/fs/cgroup/job/memory.max", str(hardware.measure()["total_memory"] // 2**20 * 2**20))
    assert hardware.measure()["memory"] is None


@pytest.mark.parametrize(("mask", "cores"), [({2, 3}, 2), ({0, 1, 2, 3}, None)])
def test_the_affinity_mask_is_a_limit_only_if_it_leaves_cpus_out(monkeypatch, mask, cores):
    monkeypatch.setattr(hardware, "_mask", lambda: mask)
    monkeypatch.setattr(os, "cpu_count", lambda: 4)
    assert hardware.measure()["cores"] == cores


@pytest.mark.parametrize(
    ("fstype", "words"),
    [
        ("lustre", "shared"),
        ("nfs4", "shared"),
        ("fuse.glusterfs", "shared"),
        ("tmpfs", "in memory"),
    ],
)
def test_scratch_space_is_judged_by_its_nearest_mount(fstype, words):
    mounts = {"/": "ext4", "/scratch": fstype, "/scratch/local": "xfs"}
    assert words in scratch_trouble("/scratch/me/dask-scratch-space/w", mounts, False)
    assert not scratch_trouble("/scratch/local/me", mounts, False)
