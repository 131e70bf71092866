"""What other jobs have left free of each node."""

import re
from collections.abc import Collection, Mapping

from ..model.kinds import Kind
from ..model.sizes import Size
from ..model.tunables import UNKNOWN_MEMORY

# No job starts on such a node. One that is only completing a job will be free in a moment.
_UNUSABLE = re.compile("DOWN|DRAIN|FAIL|MAINT|RESERVED|NOT_RESPONDING|FUTURE|UNKNOWN|INVAL", re.I)


def from_scontrol(text: str, kind: Kind, names: Collection[str]) -> list[Size]:
    """From `scontrol --oneliner --details show node`."""
    found = []
    for line in text.splitlines():
        node = dict(re.findall(r"(?:^|\s)(\w+)=(\S*)", line)[::-1])  # a comment may repeat a name

        def number(name: str, node: Mapping[str, str] = node) -> int:
            return int(value) if (value := node.get(name, "")).isdigit() else 0

        if node.get("NodeName") in names and not _UNUSABLE.search(node.get("State", "")):
            cpus = (number("CPUEfctv") or number("CPUTot")) - number("CPUAlloc")
            memory = number("RealMemory") - number("MemSpecLimit")
            gpus = node.get("Gres", ""), node.get("GresUsed", "")
            found.append(_vacancy(kind, cpus, memory, number("AllocMem"), *gpus))
    return found


def _vacancy(kind: Kind, cpus: int, memory: int, booked: int, gres: str, gres_used: str) -> Size:
    """Memory is in MiB. A node that has 1 has none that Slurm schedules."""
    free = (memory - booked) * 2**20 if memory > 1 else 2 * UNKNOWN_MEMORY
    return Size(max(0, cpus), max(0, free), max(0, _gpus(gres, kind) - _gpus(gres_used, kind)))


def _gpus(gres: str, kind: Kind) -> int:
    counts = re.findall(r"(?:^|,)gpu:(?:([^:,]+):)?(\d+)\b", re.sub(r"\((?!null).*?\)", "", gres))
    return sum(int(number) for of_type, number in counts if kind.gpu_type in (None, of_type))
