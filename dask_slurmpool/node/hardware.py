"""What this node lets the job use, and the CPUs and GPUs behind the ledger's positions."""

import contextlib
import functools
import math
import os
import re
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

# Holds the type of each of the job's GPUs on this node, with commas between. An agent whose
# workers use none does not have it, and may be kept from seeing them.
GPU_TYPES = "DASK_SLURMPOOL_GPU_TYPES"
AMD_TYPE = re.compile(r"(?<![a-z])mi\d|radeon|instinct|gfx|amd", re.IGNORECASE)
_MIG_PROFILE = re.compile(r"(?:\d+c\.)?\d+g\.\d+gb")
_NVIDIA_SMI_SECONDS = 30
_ROOT = Path("/")  # of /dev, /proc and /sys


def measure() -> dict[str, int | None]:
    """The limits that this process is under, and the node's memory. None is no limit."""
    return {
        "cores": min(_cpu_limits(), default=None),
        "memory": min(_memory_limits(), default=None),
        "gpus": _usable_gpus() if GPU_TYPES in os.environ else None,
        "total_memory": psutil.virtual_memory().total,
    }


def cpus_in_topology_order() -> list[int]:
    """The affinity mask, ordered so that a core's threads and a socket's cores are adjacent."""

    def position(cpu: int) -> tuple[int, ...]:
        topology = _ROOT / f"sys/devices/system/cpu/cpu{cpu}/topology"
        files = topology / "physical_package_id", topology / "core_id"
        return (*(int(file.read_text()) for file in files if file.exists()), cpu)

    return sorted(_mask(), key=position)


def cpus_for(booked: Sequence[int], mask: Sequence[int], cores: int, whole_node: bool) -> list[int]:
    """The CPUs to pin a worker to; none where the mask does not say which are ours."""
    if len(mask) < cores or (len(mask) > cores and not whole_node):
        return []
    each = len(mask) // cores  # more than one where Slurm counts cores, not threads
    return [cpu for core in booked for cpu in mask[core * each : (core + 1) * each]]


def gpu_variables(booked: Sequence[int], granted: Sequence[int]) -> dict[str, str]:
    """Variables that show a worker its own GPUs and no others."""
    name = "ROCR_VISIBLE_DEVICES" if _is_amd() else "CUDA_VISIBLE_DEVICES"
    visible = [device for device in os.environ.get(name, "").split(",") if device]
    if booked and len(visible) != len(granted):  # only srun sets it
        visible = _name_devices(granted)
    ours = ",".join(visible[gpu] for gpu in booked if gpu < len(visible))
    return {name: ours, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def shared_gpu_variables() -> dict[str, str]:
    """Defaults without which JAX and TensorFlow take most of a GPU's memory at first use."""
    defaults = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
    return {name: os.environ.get(name, value) for name, value in defaults.items()}


def oom_kills() -> int:
    """How many processes of this cgroup the kernel has killed for lack of memory."""
    for folder in _cgroups("memory"):
        words = _words(folder, "memory.events", "memory.oom_control")
        if "oom_kill" in words:
            return int(words[words.index("oom_kill") + 1])
    words = _words(_ROOT, "proc/vmstat")  # the whole node's, where a container hides the cgroup
    return int(words[words.index("oom_kill") + 1]) if "oom_kill" in words else 0


def _mask() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()


def _cpu_limits() -> Iterator[int]:
    # A mask of all CPUs is no limit: a site may declare more than a node has, on purpose.
    if 0 < len(_mask()) < (os.cpu_count() or 0):
        yield len(_mask())
    for folder in _cgroups("cpu"):
        words = _words(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(words) == 2 and words[0].isdigit():
            yield math.ceil(int(words[0]) / int(words[1]))


def _memory_limits() -> Iterator[int]:
    # All of the node's memory is no limit either. Slurm 20.11 writes that, rounded, at most.
    whole = psutil.virtual_memory().total - 2**20
    for folder in _cgroups("memory"):
        for word in _words(folder, "memory.max", "memory.limit_in_bytes"):
            if word.isdigit() and int(word) < whole:
                yield int(word)


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's cgroup and all above it: Slurm sets its limits on the job and the step."""
    for line in _words(_ROOT, "proc/self/cgroup"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            mount = _ROOT / "sys/fs/cgroup" / (controllers and controller)
            ours = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (ours, *ours.parents))


def _words(folder: Path, *names: str) -> list[str]:
    found = []
    for name in names:
        with contextlib.suppress(OSError):
            found += (folder / name).read_text().split()
    return found


def _types() -> list[str]:
    return os.environ.get(GPU_TYPES, "").split(",")


def _is_amd() -> bool:
    """A CPU's integrated GPU brings /dev/kfd too, so that alone does not tell."""
    named = any(map(AMD_TYPE.search, _types()))
    return (_ROOT / "dev/kfd").exists() and (named or not _usable_nvidia_devices())


def _usable_gpus() -> int | None:
    """None where the node does not show: only NVIDIA's devices are counted."""
    if _is_amd() or not any(_ROOT.glob("dev/nvidia[0-9]*")):
        return None
    if _may_have_mig() and (listed := _listed_devices()):
        return len(listed)
    # One device file serves all the instances of a card.
    return None if any(map(_MIG_PROFILE.search, _types())) else _usable_nvidia_devices()


def _name_devices(granted: Sequence[int]) -> list[str]:
    listed = _listed_devices() if _may_have_mig() and not _is_amd() else []
    if any(profile for _, profile in listed):
        if len(listed) > max(granted):  # no cgroup hides other jobs' devices
            listed = [listed[index] for index in granted]
        return _in_order_of_types(list(listed))
    # A device cgroup hides other jobs' GPUs, and those that are left count from zero.
    usable = _usable_amd_devices() if _is_amd() else _usable_nvidia_devices()
    return [str(n) for n in (range(usable) if 0 < usable <= len(granted) else granted)]


def _in_order_of_types(listed: list[tuple[str, str]]) -> list[str]:
    """Slurm's type of a MIG instance ends in its profile, as in nvidia_a100_3g.20gb."""
    ordered = []
    for gpu_type in filter(None, _types()[: len(listed)]):
        profile = "".join(_MIG_PROFILE.findall(gpu_type)[:1])
        ordered.append(device := next((one for one in listed if one[1] == profile), listed[0]))
        listed.remove(device)
    return [uuid for uuid, _ in (*ordered, *listed)]


def _may_have_mig() -> bool:
    """Spares other nodes the seconds that nvidia-smi can take."""
    instances = _ROOT.glob("proc/driver/nvidia/capabilities/gpu*/mig/gi*")
    return any(map(_MIG_PROFILE.search, _types())) or any(instances)


@functools.cache
def _listed_devices() -> list[tuple[str, str]]:
    """The UUID and profile of each MIG instance in sight, and of each card that has none."""
    try:
        listing = subprocess.run(
            ["nvidia-smi", "-L"], capture_output=True, text=True, timeout=_NVIDIA_SMI_SECONDS
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        return []
    devices: list[tuple[str, str]] = []
    for card in re.split(r"^(?=GPU \d)", listing, flags=re.M):
        instances = re.findall(r"^ +MIG (\d+[\w.]+).*\(UUID: ([^)]+)\)", card, re.M)
        whole = re.findall(r"^GPU .*\(UUID: ([^)]+)\)", card)
        devices += [(uuid, profile) for profile, uuid in instances] or [(u, "") for u in whole]
    return devices


def _usable_nvidia_devices() -> int:
    return sum(os.access(device, os.R_OK) for device in _ROOT.glob("dev/nvidia[0-9]*"))


def _usable_amd_devices() -> int:
    return sum(os.access(device, os.R_OK) for device in _ROOT.glob("dev/dri/renderD*"))
