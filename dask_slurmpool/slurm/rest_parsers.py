"""Read slurmrestd's replies, whose shape changes from one version of the API to the next."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from ..model.jobs import Grant, JobStatus, TimeLimits, phase_of
from ..model.offers import NodeClass
from ..model.sizes import Size
from ..settings.values import hosts
from . import parsers
from .site import Unavailable

Json = Mapping[str, Any]
_NO_VALUE = 0xFFFFFFFE  # Slurm's "not set", and one more is "infinite"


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
    names = parsers.ordered_hosts(job.get("nodes") or "")
    if _state(job) != "RUNNING" or not names:
        raise Unavailable(f"the job is {_state(job)}, with no nodes")
    gres = dict(zip(names, job.get("gres_detail") or (), strict=False))
    granted = []
    for name, cpus, cores, memory in _shares(job["job_resources"], names):
        node = nodes.get(name, {})
        addresses = tuple(filter(None, (node.get("hostname"), node.get("address"))))
        facts = parsers.NodeFacts(*_capacity(node), addresses, node.get("gres") or "")
        cpus = cpus or cores * node.get("threads", 1)
        granted.append(parsers.granted_node(name, cpus, memory, gres.get(name) or "", facts))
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


def node_classes(partitions: list[Json], nodes: list[Json]) -> list[tuple[str, bool, NodeClass]]:
    """As `parsers.sinfo`. Few versions of the API say which partition is the default."""
    records = {node["name"]: node for node in nodes}
    classes = []
    for partition in partitions:
        listed = partition.get("nodes") or ""
        alike = defaultdict(set)
        for name in hosts(listed if isinstance(listed, str) else listed["configured"]):
            if node := records.get(name):
                cpus, memory = _capacity(node)
                number, gpu_type, _ = parsers.gpus(node.get("gres") or "")
                alike[Size(cpus, memory * parsers.MIB, number), gpu_type].add(name)
        default = "default" in [flag.lower() for flag in partition.get("flags") or ()]
        shareable = _is_shareable(partition)
        classes += [
            (
                partition["name"],
                default,
                NodeClass(frozenset(names), size, (gpu_type,) * int(size.gpus), shareable),
            )
            for (size, gpu_type), names in alike.items()
        ]
    return classes


def _is_shareable(partition: Json) -> bool:
    """False too where the version does not tell, so that the user gets no wrong advice."""
    if exclusive := partition.get("partition", {}).get("exclusive"):  # from v0.0.45
        return exclusive in ("NO", "USER")
    return bool(partition.get("maximums", {}).get("oversubscribe", {}).get("jobs"))


def _shares(resources: Json, names: list[str]) -> Iterator[tuple[str, int, int, int]]:
    """Each node's name, CPUs, cores and MiB. A version gives either CPUs or cores."""
    if isinstance(resources.get("nodes"), Mapping):  # from v0.0.41
        for node in resources["nodes"]["allocation"]:
            yield node["name"], node["cpus"]["count"], 0, node["memory"]["allocated"]
    elif isinstance(nodes := resources["allocated_nodes"], Mapping):  # up to v0.0.37
        for index, node in nodes.items():
            yield names[int(index)], node["cpus"], 0, node["memory"]
    else:
        for node in nodes:
            uses = [use for socket in node["sockets"].values() for use in socket["cores"].values()]
            cores = sum(use.startswith("allocated") for use in uses)
            yield node["nodename"], 0, cores, node["memory_allocated"]


def _capacity(node: Json) -> tuple[int, int]:
    """CPUs and MiB, less what the system keeps."""
    cpus = node.get("effective_cpus") or node.get("cpus", 0)
    return cpus, node.get("real_memory", 0) - node.get("specialized_memory", 0)


def _state(job: Json) -> str:
    """As squeue has it: a flag such as CONFIGURING or COMPLETING hides the base state."""
    if isinstance(words := job["job_state"], str):
        return words
    return str(next((word for word in words[1:] if phase_of(word) != "unknown"), words[0]))


def _time_left(job: Json, now: float) -> float:
    limit, end = _number(job.get("time_limit")), _number(job.get("end_time"))
    return max(0, end - now) if 0 < limit < math.inf else math.inf


def _number(value: Any) -> float:
    """Zero where it is not set."""
    if isinstance(value, Mapping):
        return math.inf if value.get("infinite") else value["number"] * value.get("set", True)
    return 0 if not value or value < 0 or value in (_NO_VALUE, _NO_VALUE + 1) else value
