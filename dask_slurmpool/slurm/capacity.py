"""Work out what a job can use of a node, from figures that either kind of site gives."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from ..model.kinds import Kind
from ..model.ledger import Node
from ..model.offers import NodeClass
from ..model.sizes import Size
from .gres import Gpu, gpus

MIB = 2**20
_NO_REAL_MEMORY = 1  # MiB: Slurm's default, where the site gives no RealMemory


class NodeFacts(NamedTuple):
    """A whole node. Zero is unknown."""

    cpus: int = 0  # these two are less what the system keeps
    memory: int = 0  # MiB
    gres: str = ""
    sockets: int = 0
    threads: int = 0  # of each core
    cpus_per_core: int = 0  # one where the site counts cores, else `threads`
    addresses: tuple[str, ...] = ()


class Caps(NamedTuple):
    """The most that one job may have of a node. Memory is in MiB, and zero is no cap."""

    memory_per_cpu: int = 0
    memory_per_node: int = 0
    cpus_per_node: int = 0
    cpus_per_socket: int = 0

    def under(self, cluster: "Caps") -> "Caps":
        """A partition's memory cap of either sort replaces the cluster's."""
        if self.memory_per_cpu or self.memory_per_node:
            return self
        return Caps(*cluster[:2], *self[2:])


class Share(NamedTuple):
    """What a job's record says that it has of one node. Zero is not given."""

    cpus: int  # as Slurm counts and bills them
    memory: int  # MiB
    gres: str
    cores: int = 0


class Asked(NamedTuple):
    """What a job asked for on each node. Zero is nothing."""

    threads_per_core: int = 0
    memory: int = 0  # MiB
    gres: str = ""


def cpus_per_core(cpus: int, cores: int) -> int:
    return max(1, cpus // cores) if cores else 0


def threads_per_core(kind: Kind) -> int:
    """How many threads of each core the kind's jobs may use. Zero is all."""
    options = dict(kind.source)
    if "nomultithread" in (options.get("hint") or ""):
        return 1
    layout = (options.get("extra-node-info") or "").split(":")
    threads = options.get("threads-per-core") or "".join(layout[2:3])
    return int(threads) if threads.isdigit() else 0


def node_classes(
    nodes: Mapping[NodeFacts, frozenset[str]], caps: Caps, shareable: bool, threads: int
) -> list[NodeClass]:
    """Of one partition, for jobs that use so many `threads` of each core."""
    classes: dict[NodeClass, frozenset[str]] = {}
    for facts, names in nodes.items():
        alike = replace(_node_class(facts, caps, threads), shareable=shareable)
        classes[alike] = classes.get(alike, frozenset()) | names
    # Slurm checks --mem=0 against the cap before it has chosen the node.
    capped = any(alike.memory == "capped" for alike in classes)
    return [
        replace(alike, names=names, memory="capped")
        if capped and alike.memory == "scheduled"
        else replace(alike, names=names)
        for alike, names in classes.items()
    ]


def granted_node(name: str, share: Share, asked: Asked, facts: NodeFacts) -> Node:
    portion = min(1, share.cpus / (facts.cpus or share.cpus))
    cpus = _usable(share.cpus, facts.cpus_per_core, asked.threads_per_core)
    if asked.threads_per_core and share.cores:
        cpus = min(cpus, share.cores * asked.threads_per_core)
    # Where Slurm hands no memory out, a job has what it asked for, or its CPUs' share.
    memory = share.memory or max(asked.memory, int(facts.memory * portion))
    known = memory > _NO_REAL_MEMORY
    devices = _granted_gpus(share, asked, facts)
    return Node(
        name,
        Size(cpus, memory * MIB * known, len(devices)),
        facts.addresses,
        tuple(gpu.type for gpu in devices),
        tuple(n if gpu.id is None else gpu.id for n, gpu in enumerate(devices)),
        portion,
        known,
    )


def _node_class(facts: NodeFacts, caps: Caps, threads: int) -> NodeClass:
    limits = facts.cpus, caps.cpus_per_node, caps.cpus_per_socket * facts.sockets
    cpus = _usable(min(filter(None, limits), default=0), facts.cpus_per_core, threads)
    types = tuple(gpu.type for gpu in gpus(facts.gres))
    if facts.memory <= _NO_REAL_MEMORY:
        return NodeClass(frozenset(), Size(cpus, 0, len(types)), types, memory="unscheduled")
    memory = min(filter(None, (facts.memory, caps.memory_per_node, caps.memory_per_cpu * cpus)))
    size = Size(cpus, memory * MIB, len(types))
    nodes = NodeClass(frozenset(), size, types, memory_per_cpu=caps.memory_per_cpu * MIB)
    return replace(nodes, memory="capped") if memory < facts.memory else nodes


def _usable(cpus: int, per_core: int, threads: int) -> int:
    """A job that leaves some threads of each core idle is still given, and billed, all of them."""
    return math.ceil(cpus / per_core) * threads if 0 < threads < per_core else cpus


def _granted_gpus(share: Share, asked: Asked, facts: NodeFacts) -> list[Gpu]:
    installed = gpus(facts.gres)
    # A job's record may leave out devices that it does not consume.
    devices = gpus(share.gres) or gpus(asked.gres)
    types = {gpu.type for gpu in installed}

    def type_of(gpu: Gpu) -> str | None:
        """Slurm 20.11 names a type only if the job did."""
        if len(types) == 1:
            return installed[0].type
        return installed[gpu.id].type if gpu.id is not None and gpu.id < len(installed) else None

    return [gpu._replace(type=gpu.type or type_of(gpu)) for gpu in devices]
