"""Read the GPUs out of a list of generic resources, as nodes and jobs show it."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from ClusterShell.RangeSet import RangeSet

_GPUS = re.compile(r"(?:^|,)(?:gres[:/])?gpu((?:[:=][^:=(,]+)*)((?:\([^)]*\))*)(?=,|$)")


class Gpu(NamedTuple):
    """One device."""

    type: str | None
    id: int | None = None  # Slurm's index on the node, where it is given


def gpus(gres: str) -> list[Gpu]:
    """In the order of their indices, which is that of CUDA_VISIBLE_DEVICES."""
    found: list[Gpu] = []
    for fields, detail in _GPUS.findall(gres):
        words = [word for word in re.split("[:=]", fields)[1:] if word != "no_consume"]
        counted = re.search(r"\(CNT:(\d+)", detail)
        listed = re.search(r"\(IDX:([\d,-]+)\)", detail)
        indices = list(RangeSet(listed[1]).intiter()) if listed else []
        number = int(counted[1]) if counted else 1
        # A type can be all digits too, as in gpu:2080(IDX:0).
        only_type = len(words) == 1 and indices and words[0] not in ("0", str(len(indices)))
        if words and words[-1].isdigit() and not counted and not only_type:
            number = int(words.pop())
        gpu_type = words[0] if words else None
        # A job's count is zero for devices that it does not consume, so the indices come first.
        ids: Sequence[int | None] = indices or [None] * number
        found += [Gpu(gpu_type, index) for index in ids]
    return sorted(found, key=lambda gpu: gpu.id or 0)
