"""The Slurm options of a request."""

import math
import re
from typing import Literal

from ..model import hostlists
from ..model.ledger import Request
from ..settings import directives
from ..settings.cluster import Settings
from ..shell.leases import outlasting_notice
from .site import NotSubmitted

MemoryOption = Literal["mem", "mem-per-cpu"] | None
# In the order to try them. Some sites refuse --mem, and some any word about memory.
MEMORY_OPTIONS: list[MemoryOption] = ["mem", "mem-per-cpu", None]


def job_options(
    request: Request, settings: Settings, memory_option: MemoryOption = "mem"
) -> dict[str, str | None]:
    """Ours, less those that the user skips, under the user's own."""
    kind, theirs = request.kind, dict(request.kind.source)
    ours: dict[str, str | None] = {"nodes": str(request.nodes)}
    # --exclusive brings every core and GPU, but only the memory that is asked for.
    ours |= {"exclusive": None} if request.whole else {}
    size = (kind.size if request.whole else request.expected).rounded_up()
    skip, stated = settings.job_directives_skip, kind.job.stated
    if memory_option and "mem-per-cpu" in stated and directives.is_skipped("mem", "0", skip):
        memory_option = "mem-per-cpu"
    ours |= _memory(request, None if "mem" in theirs else memory_option) | {
        "cpus-per-task": str(size.cores)
    }
    if request.nodes > 1:
        ours["no-kill"] = None
    kept = {k: v for k, v in ours.items() if k in stated or not directives.is_skipped(k, v, skip)}
    options = kept | theirs
    if size.gpus:
        options["gres"] = _joined(gres(int(size.gpus), kind.gpu_type), theirs.get("gres"))
    if request.exclude:
        options["exclude"] = _joined(hostlists.fold(request.exclude), theirs.get("exclude"))
    return {"job-name": settings.pool_name} | options


def _memory(request: Request, option: MemoryOption) -> dict[str, str | None]:
    mebibytes = math.ceil((request.expected.memory + request.own_memory) / 2**20)
    if option is None or request.memory == "unscheduled":
        return {}
    if option == "mem":
        return {"mem": "0" if request.whole and request.memory == "scheduled" else f"{mebibytes}M"}
    if request.whole and option in request.kind.job.stated:  # the user's figure, for every CPU
        return {option: f"{math.ceil(request.kind.size.memory / request.kind.size.cores / 2**20)}M"}
    return {} if request.whole else {option: f"{math.ceil(mebibytes / request.expected.cores)}M"}


def gres(gpus: int, gpu_type: str | None) -> str:
    return f"gpu:{gpu_type}:{gpus}" if gpu_type else f"gpu:{gpus}"


def batch_options(settings: Settings) -> dict[str, str | None]:
    folder = settings.log_directory if settings.on_this_host else None
    output = f"{folder.replace('%', '%%')}/{settings.pool_name}-%j.out" if folder else "/dev/null"
    return {"no-requeue": None, "output": output}


def batch_script(lease: str) -> str:
    return f"#!/bin/bash\n{outlasting_notice(lease)}\n"


def objects_to_memory(error: NotSubmitted) -> bool:
    """Some sites hand out memory by the core, and refuse any --mem."""
    return re.search(r"--mem\b|memory", str(error), re.IGNORECASE) is not None


def _joined(*parts: str | None) -> str:
    return ",".join(filter(None, parts))
