"""Read slurmrestd's replies, whose shape changes from one version of the API to the next."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from ..model import hostlists
from ..model.jobs import Grant, JobStatus, TimeLimits, phase_of
from ..model.offers import NodeClass
from ..settings.values import hosts
from . import capacity
from .capacity import Asked, Caps, NodeFacts, Share
from .site import Unavailable

Json = Mapping[str, Any]
_NO_VALUE = 0xFFFFFFFE  # Slurm's "not set", and one more is "infinite"
_PER_CPU = 2**63  # set in an amount of memory that is for each CPU


def status(job: Json, now: float) -> JobStatus:
    state = _state(job)
    start, reason = _number(job.get("start_time")), job.get("state_reason") or "None"
    waiting = phase_of(state) == "pending"
    return JobStatus(
        state,
        None if waiting else _time_left(job, now),
        hosts(job.get("nodes") or ""),
        "" if reason == "None" else reason,
        time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(start)) if waiting and start else "",
    )


def grant(job: Json, nodes: Mapping[str, Json], now: float) -> Grant:
    """`nodes` has the records of those of the job's nodes that the site tells of."""
    names = hostlists.expand(job.get("nodes") or "")
    if _state(job) != "RUNNING" or not names:
        raise Unavailable(f"the job is {_state(job)}, with no nodes")
    gres = dict(zip(names, job.get("gres_detail") or (), strict=False))
    asked = Asked(
        _finite(job.get("threads_per_core")),
        _finite(job.get("memory_per_node")),
        job.get("tres_per_node") or "",
    )
    shares = list(_shares(job["job_resources"], names))
    all_cores = sum(cores for _, _, cores, _ in shares)
    # Slurm 20.11 leaves the threads that a job does not use out of each node's CPUs.
    listed = sum(cpus for _, cpus, _, _ in shares)
    scale = max(1, _finite(job["cpus"]) // listed) if asked.threads_per_core and listed else 1
    granted = []
    for name, cpus, cores, memory in shares:
        node = nodes.get(name, {})
        addresses = tuple(filter(None, (node.get("hostname"), node.get("address"))))
        facts = _facts(node)._replace(addresses=addresses)
        cpus = cpus or cores * (facts.cpus_per_core or max(1, _finite(job["cpus"]) // all_cores))
        share = Share(cpus * scale, memory, gres.get(name) or "", cores)
        granted.append(capacity.granted_node(name, share, asked, facts))
    walltime = _number(job.get("time_limit")) * 60 or math.inf
    return Grant(tuple(granted), walltime, _time_left(job, now))


def time_limits(job: Json, partitions: list[Json]) -> TimeLimits:
    known = {
        one["name"]: _number(one.get("max_time_limit") or one.get("maximums", {}).get("time"))
        for one in partitions
    }
    return TimeLimits(
        60 * (_number(job.get("time_minimum")) or _number(job.get("time_limit"))),
        {name: 60 * (known.get(name) or math.inf) for name in job["partition"].split(",")},
    )


def node_classes(
    partitions: list[Json], nodes: list[Json], threads: int = 0
) -> list[tuple[str, bool, NodeClass]]:
    """As `parsers.sinfo`. Few versions of the API say which partition is the default."""
    facts = {node["name"]: _facts(node) for node in nodes}
    classes = []
    for partition in partitions:
        listed = partition.get("nodes") or ""
        alike = defaultdict(set)
        for name in hosts(listed if isinstance(listed, str) else listed["configured"]):
            if name in facts:
                alike[facts[name]].add(name)
        default = "default" in [flag.lower() for flag in partition.get("flags") or ()]
        frozen = {node: frozenset(names) for node, names in alike.items()}
        found = capacity.node_classes(frozen, _caps(partition), _is_shareable(partition), threads)
        classes += [(partition["name"], default, one) for one in found]
    return classes


def _caps(partition: Json) -> Caps:
    """The partition's own: the API does not tell the cluster's."""
    if most := partition.get("maximums"):  # from v0.0.39
        names = "partition_memory_per_cpu", "partition_memory_per_node"
        return Caps(*(_finite(most.get(n)) for n in (*names, "cpus_per_node", "cpus_per_socket")))
    per_cpu = _finite(partition.get("maximum_memory_per_cpu"))
    per_node = (partition.get("maximum_memory_per_node") or 0) % (2 * _PER_CPU)
    if per_node > _PER_CPU:  # up to v0.0.37, one field has either
        per_cpu, per_node = per_node - _PER_CPU, 0
    return Caps(per_cpu, per_node, _finite(partition.get("maximum_cpus_per_node")))


def _is_shareable(partition: Json) -> bool:
    """True too where the version does not tell: the first grant then does."""
    if exclusive := partition.get("partition", {}).get("exclusive"):  # from v0.0.45
        return exclusive in ("NO", "USER")
    return bool(partition.get("maximums", {}).get("oversubscribe", {}).get("jobs", 1))


def _shares(resources: Json, names: list[str]) -> Iterator[tuple[str, int, int, int]]:
    """Each node's name, CPUs, cores and MiB. Some versions give only CPUs, or only cores."""
    if isinstance(resources.get("nodes"), Mapping):  # from v0.0.41
        for node in resources["nodes"]["allocation"]:
            uses = [core["status"] for socket in node["sockets"] for core in socket["cores"]]
            cores = sum("ALLOCATED" in use for use in uses)
            yield node["name"], node["cpus"]["count"], cores, node["memory"]["allocated"]
    elif isinstance(nodes := resources["allocated_nodes"], Mapping):  # up to v0.0.37
        for index, node in nodes.items():
            yield names[int(index)], node["cpus"], 0, node["memory"]
    else:
        for node in nodes:
            uses = [use for socket in node["sockets"].values() for use in socket["cores"].values()]
            cores = sum(use.startswith("allocated") for use in uses)
            yield node["nodename"], 0, cores, node["memory_allocated"]


def _facts(node: Json) -> NodeFacts:
    cpus, sockets = node.get("cpus", 0), node.get("sockets", 0)
    return NodeFacts(
        node.get("effective_cpus") or cpus,
        node.get("real_memory", 0) - node.get("specialized_memory", 0),
        node.get("gres") or "",
        sockets,
        node.get("threads", 0),
        capacity.cpus_per_core(cpus, sockets * node.get("cores", 0)),
    )


def _state(job: Json) -> str:
    """As squeue has it: a flag such as CONFIGURING or COMPLETING hides the base state."""
    if isinstance(words := job["job_state"], str):
        return words
    return str(next((word for word in words[1:] if phase_of(word) != "unknown"), words[0]))


def _time_left(job: Json, now: float) -> float:
    limit, end = _number(job.get("time_limit")), _number(job.get("end_time"))
    return max(0, end - now) if 0 < limit < math.inf else math.inf


def _finite(value: Any) -> int:
    return int(number) if (number := _number(value)) < math.inf else 0


def _number(value: Any) -> float:
    """Zero where it is not set."""
    if isinstance(value, Mapping):
        return math.inf if value.get("infinite") else value["number"] * value.get("set", True)
    return 0 if not value or value < 0 or value in (_NO_VALUE, _NO_VALUE + 1) else value
