"""The Slurm options of a request."""

import math
import re

from ClusterShell.NodeSet import NodeSet

from ..model.ledger import Request
from ..model.tunables import OWN_MEMORY
from ..settings import directives
from ..settings.cluster import Settings
from .site import NotSubmitted

_MEMORY = ("mem", "mem-per-cpu", "mem-per-gpu")


def job_options(request: Request, settings: Settings, ask_memory: bool) -> dict[str, str | None]:
    """Ours, less those that the user skips, under the user's own."""
    kind, theirs = request.kind, dict(request.kind.source)
    ours: dict[str, str | None] = {"nodes": str(request.nodes)}
    if settings.exclusive is not False:
        # --exclusive brings every core and GPU, but only the memory that is asked for.
        ours |= {"exclusive": None, "mem": "0"}
        size = kind.size
    else:
        size = request.expected
        ours["mem"] = f"{math.ceil((size.memory + OWN_MEMORY) / 2**20)}M"
    tasks = theirs.get("ntasks-per-node") or theirs.get("ntasks") or "1"
    if tasks.isdigit():  # Slurm will object to anything else
        ours["cpus-per-task"] = str(math.ceil(size.cores / max(1, int(tasks))))
    if not ask_memory or theirs.keys() & _MEMORY:
        del ours["mem"]
    if request.nodes > 1:
        ours["no-kill"] = None
    skip = settings.job_directives_skip
    options = {k: v for k, v in ours.items() if not directives.is_skipped(k, v, skip)} | theirs
    if size.gpus:
        options["gres"] = _joined(gres(size.gpus, kind.gpu_type), theirs.get("gres"))
    if request.exclude:
        options["exclude"] = _joined(str(NodeSet.fromlist(request.exclude)), theirs.get("exclude"))
    return {"job-name": settings.pool_name} | options


def gres(gpus: int, gpu_type: str | None) -> str:
    return f"gpu:{gpu_type}:{gpus}" if gpu_type else f"gpu:{gpus}"


def batch_options(settings: Settings) -> dict[str, str | None]:
    folder = settings.log_directory if settings.on_this_host else None
    output = f"{folder.replace('%', '%%')}/{settings.pool_name}-%j.out" if folder else "/dev/null"
    return {"no-requeue": None, "output": output}


def batch_script(lease: str) -> str:
    return f"#!/bin/bash\n{lease}\n"


def objects_to_memory(error: NotSubmitted) -> bool:
    """Some sites hand out memory by the core, and refuse any --mem."""
    return re.search(r"--mem\b|memory", str(error), re.IGNORECASE) is not None


def _joined(*parts: str | None) -> str:
    return ",".join(filter(None, parts))
