"""Read what Slurm's commands print. Lines of other origin, such as a login's, are passed over."""

import math
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet
from ClusterShell.RangeSet import RangeSet

from ..model.jobs import Grant, JobStatus, TimeLimits
from ..model.ledger import Node
from ..model.offers import NodeClass
from ..model.sizes import Size
from ..settings.values import hosts
from .site import Unavailable

# Unsized, so that nothing is cut short. The last field of each may hold anything.
SQUEUE_FORMAT = "%A|%T|%L|%N|%S|%r|%j"
SINFO_FORMAT = "%P|%c|%m|%G|%N"
MIB = 2**20

_GPUS = re.compile(r"(?:^|,)(?:gres[:/])?gpu(?::([^:(,]+))??(?::(\d+))?(?:\(([^)]*)\))?(?=,|$)")


class NodeFacts(NamedTuple):
    """A whole node, less what the system keeps. Zero is unknown."""

    cpus: int = 0
    memory: int = 0  # MiB
    addresses: tuple[str, ...] = ()
    gres: str = ""


def ordered_hosts(expression: str) -> list[str]:
    """In the order written, which is that of Slurm's lists with an entry for each node."""
    parts = re.findall(r"(?:[^,\[]|\[[^]]*\])+", expression)
    return [name for part in parts for name in NodeSet(part, resolver=RESOLVER_NOGROUP)]


def duration(text: str) -> float | None:
    """Seconds in [days-][hours:]minutes:seconds. None for NOT_SET and INVALID."""
    if text in ("UNLIMITED", "Partition_Limit"):
        return math.inf
    if not (match := re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", text)):
        return None
    return sum(int(n or 0) * s for n, s in zip(match.groups(), (86400, 3600, 60, 1), strict=True))


def gpus(gres: str) -> tuple[int, str | None, tuple[int, ...]]:
    """Their number, their type if they have one only, and their indices where given."""
    number, types, indices = 0, set(), []
    for gpu_type, count, detail in _GPUS.findall(gres):
        listed = re.fullmatch(r"IDX:([\d,-]+)", detail)
        here = list(RangeSet(listed[1]).intiter()) if listed else []
        number += int(count) if count else len(here) or 1
        indices += here
        types.add(gpu_type or None)
    return number, types.pop() if len(types) == 1 else None, tuple(sorted(indices))


def squeue(
    text: str, wanted: Callable[[str, str], bool] = lambda job_id, name: True
) -> Iterator[tuple[str, str, JobStatus]]:
    """The id, name and status of each job that is `wanted`."""
    for job_id, state, left, nodes, start, reason, name in _rows(text, SQUEUE_FORMAT):
        if job_id.isdigit() and wanted(job_id, name):
            start = start if start[:1].isdigit() else ""
            reason = "" if reason == "None" else reason
            yield job_id, name, JobStatus(state, duration(left), hosts(nodes), reason, start)


def sinfo(text: str, partitions: str) -> Iterator[tuple[str, bool, NodeClass]]:
    """Each partition's name, whether it is the default, and one class of its nodes.

    `partitions` is `scontrol -o show partition`: in 26.05, sinfo does not say which are exclusive.
    """
    shareable = {
        _field(line, "PartitionName")
        for line in partitions.splitlines()
        if not re.search(r" (OverSubscribe=EXCLUSIVE|Exclusive=(NODE|TOPO))\b", line)
    }
    for partition, cpus, memory, gres, nodes in _rows(text, SINFO_FORMAT):
        if cpus.isdigit() and memory.isdigit() and (names := hosts(nodes)):
            number, gpu_type, _ = gpus(gres)
            capacity = Size(int(cpus), int(memory) * MIB, number)
            name = partition.removesuffix("*")
            yield (
                name,
                name != partition,
                NodeClass(names, capacity, (gpu_type,) * number, name in shareable),
            )


def record(text: str, job_id: str) -> str:
    """That job's part of `scontrol show job`, which for an array's id shows all of its tasks."""
    records = re.split(r"^(?=JobId=)", text, flags=re.M)
    return next((one for one in records if _field(one, "JobId") == job_id), "")


def time_limits(job: str, partitions: str) -> TimeLimits:
    """From `scontrol show job`, and `scontrol -o show partition`."""
    lines = partitions.splitlines()
    known = {_field(line, "PartitionName"): duration(_field(line, "MaxTime")) for line in lines}
    return TimeLimits(
        duration(_field(job, "TimeMin")) or duration(_field(job, "TimeLimit")) or 0,
        {name: known.get(name) or math.inf for name in _field(job, "Partition").split(",") if name},
    )


def granted_nodes(job: str) -> str:
    """The host list in `scontrol -d show job`."""
    return ",".join(match[0] for match in _grants(job))


def grant(job: str, nodes: str) -> Grant:
    """From `scontrol -d show job`, and `scontrol -o show node` for the job's nodes."""
    facts = {_field(line, "NodeName"): _facts(line) for line in nodes.splitlines()}
    granted = [
        granted_node(name, len(RangeSet(cpu_ids)), int(memory), gres, facts.get(name, NodeFacts()))
        for names, cpu_ids, memory, gres in _grants(job)
        for name in sorted(hosts(names))
    ]
    if _field(job, "JobState") != "RUNNING" or not granted:
        raise Unavailable(f"the job is {_field(job, 'JobState') or 'unknown'}, with no nodes")
    walltime = duration(_field(job, "TimeLimit")) or math.inf
    return Grant(tuple(granted), walltime, walltime - (duration(_field(job, "RunTime")) or 0))


def granted_node(name: str, cpus: int, memory: int, gres: str, facts: NodeFacts) -> Node:
    """A job's share of a node. `memory` is in MiB, and zero where Slurm does not hand it out."""
    number, gpu_type, indices = gpus(gres)
    if number and not gpu_type:  # Slurm 20.11 names a type only if the job did
        gpu_type = gpus(facts.gres)[1]
    total = facts.cpus or cpus
    size = Size(cpus, (memory or facts.memory * min(cpus, total) // total) * MIB, number)
    ids = indices or tuple(range(number))
    return Node(name, size, facts.addresses, (gpu_type,) * number, ids, min(1, cpus / total))


def _facts(line: str) -> NodeFacts:
    return NodeFacts(
        _number(line, "CPUEfctv") or _number(line, "CPUTot"),
        _number(line, "RealMemory") - _number(line, "MemSpecLimit"),
        tuple(filter(None, (_field(line, "NodeHostName"), _field(line, "NodeAddr")))),
        _field(line, "Gres"),
    )


def _grants(job: str) -> list[tuple[str, str, str, str]]:
    return re.findall(r"^ +Nodes=(\S+) CPU_IDs=(\S+) Mem=(\d+) GRES(?:_IDX)?=(\S*)", job, re.M)


def _field(text: str, name: str) -> str:
    match = re.search(rf"(?:^|\s){name}=(\S*)", text)
    return match[1] if match else ""


def _number(text: str, name: str) -> int:
    return int(value) if (value := _field(text, name)).isdigit() else 0


def _rows(text: str, format_: str) -> Iterator[list[str]]:
    separators = format_.count("|")
    rows = (line.split("|", separators) for line in text.splitlines())
    return (row for row in rows if len(row) > separators)
