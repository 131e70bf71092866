"""Read what Slurm's commands print. Lines of other origin, such as a login's, are passed over."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator

from ClusterShell.RangeSet import RangeSet

from ..model.jobs import Grant, JobStatus, TimeLimits
from ..model.offers import NodeClass
from ..settings.values import hosts
from . import capacity
from .capacity import Asked, Caps, NodeFacts, Share
from .site import Unavailable

# Unsized, so that nothing is cut short. The last field of each may hold anything.
SQUEUE_FORMAT = "%A|%T|%L|%N|%S|%r|%j"
SINFO_FORMAT = "%P|%c|%m|%G|%N|%z"

_SINFO_ROW = re.compile(
    r"^([^|\n]+)\|(\d+)\|(\d+)\|(.*?)\|([^|\s]+)(?:\|(\d+):(\d+):(\d+))?$", re.M
)
_MIB_IN = {"M": 1, "G": 2**10, "T": 2**20}


def duration(text: str) -> float | None:
    """Seconds in [days-][hours:]minutes:seconds. None for NOT_SET and INVALID."""
    if text in ("UNLIMITED", "Partition_Limit"):
        return math.inf
    if not (match := re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", text)):
        return None
    return sum(int(n or 0) * s for n, s in zip(match.groups(), (86400, 3600, 60, 1), strict=True))


def squeue(
    text: str, wanted: Callable[[str, str], bool] = lambda job_id, name: True
) -> Iterator[tuple[str, str, JobStatus]]:
    """The id, name and status of each job that is `wanted`."""
    for job_id, state, left, nodes, start, reason, name in _rows(text, SQUEUE_FORMAT):
        if job_id.isdigit() and wanted(job_id, name):
            start = start if start[:1].isdigit() else ""
            reason = "" if reason == "None" else reason
            yield job_id, name, JobStatus(state, duration(left), hosts(nodes), reason, start)


def sinfo(
    text: str, partitions: str, config: str = "", threads: int = 0
) -> Iterator[tuple[str, bool, NodeClass]]:
    """Each partition's name, whether it is the default, and one class of its nodes.

    `partitions` is `scontrol -o show partition`: in 26.05, sinfo does not say which are exclusive.
    `config` is `scontrol show config`. The classes are for jobs that use so many `threads` a core.
    """
    records = {_field(line, "PartitionName"): line for line in partitions.splitlines()}
    cluster = _caps(re.sub(r" += ", "=", config))
    found: defaultdict[str, dict[NodeFacts, frozenset[str]]] = defaultdict(dict)
    for partition, cpus, memory, gres, nodes, *layout in _SINFO_ROW.findall(text):
        sockets, cores, per_core = (int(number or 0) for number in layout)
        counted = capacity.cpus_per_core(int(cpus), sockets * cores)
        facts = NodeFacts(int(cpus), int(memory), gres, sockets, per_core, counted)
        found[partition][facts] = found[partition].get(facts, frozenset()) | hosts(nodes)
    for partition, alike in found.items():
        line = records.get(name := partition.removesuffix("*"), "")
        whole = re.search(r" (OverSubscribe=EXCLUSIVE|Exclusive=(NODE|TOPO))\b", line)
        for one in capacity.node_classes(alike, _caps(line).under(cluster), not whole, threads):
            yield name, name != partition, one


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
    asked = Asked(
        _number(_field(job, "ReqB:S:C:T").rpartition(":")[2]),
        _mebibytes(_field(job, "MinMemoryNode")),
        _field(job, "TresPerNode"),
    )
    granted = [
        capacity.granted_node(name, share, asked, facts.get(name, NodeFacts()))
        for name, share in _shares(job, facts)
    ]
    if _field(job, "JobState") != "RUNNING" or not granted:
        raise Unavailable(f"the job is {_field(job, 'JobState') or 'unknown'}, with no nodes")
    walltime = duration(_field(job, "TimeLimit")) or math.inf
    return Grant(tuple(granted), walltime, walltime - (duration(_field(job, "RunTime")) or 0))


def _shares(job: str, facts: dict[str, NodeFacts]) -> Iterator[tuple[str, Share]]:
    """CPU_IDs lists every thread of each core, whether or not the site counts threads as CPUs.

    Where nodes are private it lists cores. NumCPUs is what Slurm counts, but only as a total.
    """
    shares = {}
    for names, cpu_ids, memory, gres in _grants(job):
        for name in sorted(hosts(names)):
            node = facts.get(name, NodeFacts())
            cores = max(1, len(RangeSet(cpu_ids)) // (node.threads or 1))
            shares[name] = Share(cores * (node.cpus_per_core or 1), int(memory), gres, cores)
    listed = sum(share.cpus for share in shares.values())
    total = _number(_field(job, "NumCPUs")) or listed
    if shares.keys() <= facts.keys():
        total = min(total, listed)
    for name, share in shares.items():
        yield name, share._replace(cpus=max(1, share.cpus * total // listed))


def _facts(line: str) -> NodeFacts:
    def number(name: str) -> int:
        return _number(_field(line, name))

    counted = capacity.cpus_per_core(number("CPUTot"), number("Sockets") * number("CoresPerSocket"))
    return NodeFacts(
        number("CPUEfctv") or number("CPUTot") - number("CoreSpecCount") * counted,
        number("RealMemory") - number("MemSpecLimit"),
        _field(line, "Gres"),
        number("Sockets"),
        number("ThreadsPerCore"),
        counted,
        tuple(filter(None, (_field(line, "NodeHostName"), _field(line, "NodeAddr")))),
    )


def _caps(text: str) -> Caps:
    names = "MaxMemPerCPU", "MaxMemPerNode", "MaxCPUsPerNode", "MaxCPUsPerSocket"
    return Caps(*(_number(_field(text, name)) for name in names))


def _grants(job: str) -> list[tuple[str, str, str, str]]:
    return re.findall(r"^ +Nodes=(\S+) CPU_IDs=(\S+) Mem=(\d+) GRES(?:_IDX)?=(\S*)", job, re.M)


def _field(text: str, name: str) -> str:
    match = re.search(rf"(?:^|\s){name}=(\S*)", text)
    return match[1] if match else ""


def _number(text: str) -> int:
    return int(text) if text.isdigit() else 0


def _mebibytes(text: str) -> int:
    match = re.fullmatch(r"([\d.]+)([MGT])", text)
    return int(float(match[1]) * _MIB_IN[match[2]]) if match else 0


def _rows(text: str, format_: str) -> Iterator[list[str]]:
    separators = format_.count("|")
    rows = (line.split("|", separators) for line in text.splitlines())
    return (row for row in rows if len(row) > separators)
