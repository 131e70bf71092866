"""Turn the ledger's positions into the CPUs and GPUs that this node really has."""

import os
from collections.abc import Sequence
from pathlib import Path


def cpus_in_topology_order() -> list[int]:
    """The affinity mask, ordered so that a core's threads and a socket's cores are adjacent."""

    def position(cpu: int) -> tuple[int, ...]:
        topology = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology")
        files = topology / "physical_package_id", topology / "core_id"
        return (*(int(file.read_text()) for file in files if file.exists()), cpu)

    return sorted(os.sched_getaffinity(0), key=position) if hasattr(os, "sched_getaffinity") else []


def cpus_for(booked: Sequence[int], mask: Sequence[int], cores: int, whole_node: bool) -> list[int]:
    """The CPUs to pin a worker to; none where the mask does not say which are ours."""
    if len(mask) < cores or (len(mask) > cores and not whole_node):
        return []
    each = len(mask) // cores  # more than one where Slurm counts cores, not threads
    return [cpu for core in booked for cpu in mask[core * each : (core + 1) * each]]


def gpu_variables(booked: Sequence[int], granted: Sequence[int]) -> dict[str, str]:
    """Variables that show a worker its own GPUs and no others."""
    name = "ROCR_VISIBLE_DEVICES" if Path("/dev/kfd").exists() else "CUDA_VISIBLE_DEVICES"
    visible = [device for device in os.environ.get(name, "").split(",") if device]
    if booked and len(visible) != len(granted):
        # A device cgroup hides other jobs' GPUs, and those that are left count from zero.
        renumbered = _usable_nvidia_devices() == len(granted)
        visible = [str(n) for n in (range(len(granted)) if renumbered else granted)]
    return {name: ",".join(visible[gpu] for gpu in booked), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def _usable_nvidia_devices() -> int:
    return sum(os.access(device, os.R_OK) for device in Path("/dev").glob("nvidia[0-9]*"))
