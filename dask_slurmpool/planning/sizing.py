"""Choose a worker for a task that asks for a size.

Where its kind's own workers will not do, the pool makes a *size* of that kind: another kind with
the same software, whose workers run one task at a time and come and go with those tasks.
"""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from dask.utils import format_bytes

from ..errors import NoRoomError, SettingsError, SlurmPoolError, nearest
from ..model.kinds import Kind
from ..model.routes import ALONE, Needs
from ..model.sizes import Size, digits
from ..model.state import PoolState
from ..model.targets import UNLIMITED, Adapt, Demand, Target, Targets, WorkerTargets
from ..model.tunables import MANY_SIZES, MOST_KINDS

_MIB = 2**20
_LEAST_MEMORY = 10**6
_SYNONYMS = {"cpu": "cores", "cpus": "cores", "threads": "cores", "mem": "memory", "ram": "memory"}


class Choice(NamedTuple):
    """The kind that a task goes to, which may be new, and the resources that take it there."""

    kind: Kind
    needs: Needs


def choose(
    needs: Needs, sizes: Collection[str], state: PoolState, kinds: Mapping[str, Kind]
) -> Choice | SlurmPoolError | None:
    """`sizes` are the resources that ask for a size. None means that it is too early to say."""
    asked = {name: amount for name, amount in needs if name in sizes}
    named = [kinds[name] for name, _ in needs if name in kinds]
    others = tuple(need for need in needs if need[0] not in asked and need[0] not in kinds)
    offered = {name for kind in kinds.values() for name in kind.extra_resources}
    unknown = [] if state.config.hidden_resources else [n for n, _ in others if n not in offered]
    if unknown or len(named) > 1:
        hint = meant(unknown[0], [*kinds, *sizes]) if unknown else " It can name only one kind."
        return NoRoomError(f"No kind of worker offers the resources {dict(needs)}.{hint}")
    if 0 < asked.get("memory", 0) < _LEAST_MEMORY:
        return SettingsError(
            f"resources: memory={asked['memory']}: that is a number of bytes. Give one such as "
            "30e9, or text such as '30GB'."
        )
    like = named[0] if named else _unnamed(asked, state, kinds)
    base = kinds[like.base or like.name]
    its = state.kinds[base.name]
    if its.offer is None:
        return its.failures.error
    if (threads := _threads_taken(asked, like)) and (like.base or _has_target(base, state)):
        return Choice(like, ((like.name, threads), *others))
    least = _least_size(asked, like)
    nodes = [node for node in its.offer.sizes if node.holds(least)]
    # A site may send a job that asks for GPUs to other nodes, which the new kind will find out.
    if its.offer.sizes and not nodes and least.gpus <= base.size.gpus:
        return _too_large(least, base, its.offer.sizes)
    library_threads = None if "cores" in asked else like.software.library_threads
    kind = _existing(least, base, library_threads, kinds.values()) or _derive(
        base, _rounded(least, base, nodes, state.targets.adapt(base.name)), library_threads
    )
    if kind.name not in kinds and sum(bool(other.base) for other in kinds.values()) >= MOST_KINDS:
        return SettingsError(f"Tasks can ask for {MOST_KINDS} sizes of worker at most. Use fewer.")
    return Choice(kinds.get(kind.name, kind), ((kind.name, 1), *others))


def meant(resource: str, known: Collection[str]) -> str:
    """A suggestion for a resource that nothing offers."""
    word = resource.lower()
    return nearest(_SYNONYMS.get(word, word), known) or nearest(resource, known)


def targets_of_sizes(kinds: Mapping[str, Kind], by_kind: Mapping[str, Target]) -> dict[str, Target]:
    """A size shares its base's `adapt()`. A fixed base's sizes have as many workers, at most."""
    found = {}
    places = {name: place for place, name in enumerate(kinds, 1)}
    for name, kind in kinds.items():
        if kind.base is None:
            continue
        target = by_kind[kind.base]
        if isinstance(target.workers, int):
            bounds = Adapt(maximum=UNLIMITED._replace(workers=max(1, target.workers)))
            scaled_to_zero = target.id and not target.workers
            target = Target(-places[kind.base], 0 if scaled_to_zero else bounds)
        found[name] = by_kind[name] if by_kind.get(name) == target else target
    return found


def give_way(
    wanted: Mapping[str, WorkerTargets], targets: Targets, demand: Mapping[str, Demand]
) -> dict[str, WorkerTargets]:
    """Where there is no other room, a kind's workers can be drained for one of its sizes."""
    found = dict(wanted)
    for name, want in wanted.items():
        if (base := want.kind.base) and demand[name].tasks:
            found[base] = replace(found[base], min_workers=0)
        if base and not targets.adapt(base):  # a fixed pool keeps no empty node
            found[name] = replace(want, linger=0)
    return found


def _unnamed(asked: Mapping[str, float], state: PoolState, kinds: Mapping[str, Kind]) -> Kind:
    """The first kind that is to have workers; for GPUs, the first that has any."""
    bases = [kind for kind in kinds.values() if kind.base is None]
    if asked.get("gpus") and (with_gpus := [kind for kind in bases if kind.size.gpus]):
        return min(with_gpus, key=lambda kind: not _has_target(kind, state))
    return min(bases, key=lambda k: (not _has_target(k, state), k.is_reserved(bases[0])))


def _has_target(kind: Kind, state: PoolState) -> bool:
    return bool(state.targets.by_kind[kind.name].workers)


def _threads_taken(asked: Mapping[str, float], kind: Kind) -> int:
    """How many of a worker's threads stand for what the task asks; zero if it is too small."""
    if ALONE in asked or asked.get("cores", 0) > max(1, kind.cores // kind.threads):
        return 0
    if (gpus := asked.get("gpus", 0)) > kind.size.gpus:
        return 0
    share = max(asked.get("memory", 0) / kind.memory_limit, gpus and gpus / kind.size.gpus)
    return max(1, math.ceil(share * kind.threads)) if share <= 1 else 0


def _least_size(asked: Mapping[str, float], kind: Kind) -> Size:
    """What is not asked for is what one of the kind's tasks would have had."""
    ranks = kind.job.ntasks > 1  # they run on the whole group's CPUs
    cores = kind.size.cores * kind.group if ranks else kind.size.cores / kind.threads
    memory = max(asked.get("memory", 0), kind.memory_limit // kind.threads)
    if "memory" not in asked:
        memory = asked.get(ALONE, kind.memory_allowed)
    gpus = asked.get("gpus", 0)
    return Size(
        math.ceil(max(asked.get("cores", 0), cores)),
        math.ceil(memory),
        math.ceil(gpus) if gpus > kind.size.gpus else kind.size.gpus,
    )


def _rounded(least: Size, base: Kind, nodes: Collection[Size], bounds: Adapt | None) -> Size:
    """Up to a step, but never past the nodes that could hold it, or a limit that it is within."""
    cores, memory = _step_up(int(least.cores), 1), _step_up(least.memory, base.memory_limit)
    if nodes and not any(node.holds(Size(cores, memory, least.gpus)) for node in nodes):
        node = max(nodes, key=lambda node: (node.memory, node.cores))
        cores, memory = min(cores, int(node.cores)), min(memory, node.memory)
    if base.max_memory and least.memory <= base.max_memory:
        memory = min(memory, base.max_memory)
    most = bounds.maximum if bounds else UNLIMITED
    cores = int(max(least.cores, min(cores, most.cores)))
    return Size(cores, int(max(least.memory, min(memory, most.memory))), least.gpus)


def _step_up(amount: float, unit: int) -> int:
    """The steps are `unit` times a power of two, and half as much again."""
    power = unit * 2.0 ** math.floor(math.log2(amount / unit))
    return math.ceil(next(step for step in (power, 1.5 * power, 2 * power) if step >= amount))


def _existing(
    least: Size, base: Kind, library_threads: int | None, kinds: Iterable[Kind]
) -> Kind | None:
    """Once there are many sizes, one that is up to twice as large will do."""
    sizes = [kind for kind in kinds if kind.base == base.name]
    fitting = [
        kind
        for kind in sizes
        if kind.size.holds(least)
        and least.times(2).holds(kind.size)
        and kind.size.gpus == least.gpus
        and kind.software.library_threads == (library_threads or kind.cores)
    ]
    return min(fitting, key=lambda k: k.size) if fitting and len(sizes) >= MANY_SIZES else None


def _derive(base: Kind, size: Size, library_threads: int | None) -> Kind:
    cores, threads = int(size.cores), library_threads or int(size.cores)
    name = f"{base.name}:{cores}c:{format_bytes(size.memory).replace(' ', '')}"
    name += f":{digits(size.gpus)}gpu" * (size.gpus != base.size.gpus)
    name += f":{threads}t" * (threads != cores)
    variables = _job_variables(base, size)
    start = base.software.start
    return replace(
        base,
        name=name,
        size=size,
        cores=cores,
        memory_limit=size.memory,
        threads=1,
        group=1,
        job=replace(base.job, variables=variables),
        software=replace(
            base.software,
            library_threads=threads,
            uses_gpus=size.gpus > 0,
            start=replace(start, variables=variables) if start.variables else start,
        ),
        base=base.name,
    )


def _job_variables(base: Kind, size: Size) -> tuple[tuple[str, str], ...]:
    """The base's, with the figures that sbatch would give a job of this size."""
    gpus, mebibytes = math.ceil(size.gpus), math.ceil(size.memory / _MIB)
    figures = {
        **dict.fromkeys(("SLURM_CPUS_ON_NODE", "SLURM_JOB_CPUS_PER_NODE"), size.cores),
        **dict.fromkeys(("SLURM_GPUS_ON_NODE", "SLURM_GPUS", "SLURM_GPUS_PER_NODE"), gpus),
        "SLURM_CPUS_PER_TASK": max(1, size.cores // base.job.ntasks),
        "SLURM_MEM_PER_NODE": mebibytes,
        "SLURM_MEM_PER_CPU": mebibytes // size.cores,
        "SLURM_MEM_PER_GPU": mebibytes // max(1, gpus),
    }
    return tuple((name, str(figures.get(name, value))) for name, value in base.job.variables)


def _too_large(size: Size, base: Kind, nodes: Collection[Size]) -> NoRoomError:
    largest = "; ".join(map(str, sorted(nodes, reverse=True)[:4]))
    return NoRoomError(
        f"A task asks for a worker of {size}, which no node of kind {base.name!r} has. "
        f"Nodes offer: {largest}. Ask for less, or name a kind whose `queue` has larger nodes."
    )
