"""What a site has, and what to expect when nodes are asked for on behalf of a kind."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from ..errors import NoRoomError
from ..model.events import NodeMeasured
from ..model.kinds import Kind
from ..model.ledger import Node, Request
from ..model.offers import MemoryPolicy, NodeClass, Offer
from ..model.sizes import Size
from ..model.tunables import OWN_MEMORY, UNKNOWN_MEMORY


def usable(granted: Size) -> Size:
    return granted._replace(memory=max(0, granted.memory - OWN_MEMORY))


def suits(kind: Kind, capacity: Size, gpu_types: Sequence[str | None]) -> bool:
    typed = kind.gpu_type is None or gpu_types.count(kind.gpu_type) >= kind.size.gpus
    return typed and capacity.holds(kind.size) > 0


def for_kind(
    kind: Kind, partitions: Sequence[tuple[str, bool, NodeClass]]
) -> tuple[NodeClass, ...]:
    """Of each (partition, whether it is the default, nodes), those that the kind's jobs can get."""
    options = dict(kind.source)
    if named := options.get("partition"):
        return tuple(nodes for name, _, nodes in partitions if name in named.split(","))
    default = tuple(nodes for _, is_default, nodes in partitions if is_default)
    if any(suits(kind, _usable_of(nodes), nodes.gpu_types) for nodes in default):
        return default
    # The site may send the job elsewhere, as many do with those that ask for GPUs.
    return tuple(nodes for _, _, nodes in partitions)


def offer(kind: Kind, classes: Sequence[NodeClass]) -> Offer:
    if not classes:
        return Offer(group_size(kind), shareable=True, guessed=True)
    classes = [replace(c, capacity=_usable_of(c)) for c in classes]
    suitable = [c for c in classes if suits(kind, c.capacity, c.gpu_types)]
    if not suitable:
        raise _too_large(kind, [(c.capacity, c.gpu_types) for c in classes])
    commonness: Counter[tuple[Size, MemoryPolicy]] = Counter()
    for c in suitable:
        commonness[expectation(kind, c.capacity, c.gpu_types), c.memory] += len(c.names)
    expected, memory = commonness.most_common(1)[0][0]
    names = frozenset[str]().union(*(c.names for c in suitable))
    too_small = frozenset[str]().union(*(c.names for c in classes)) - names
    shareable, cap = any(c.shareable for c in suitable), min(c.memory_per_cpu for c in suitable)
    sizes = frozenset(c.capacity for c in suitable)
    return Offer(expected, names, too_small, shareable, False, memory, cap, sizes)


def after_grant(before: Offer, request: Request, node: Node) -> Offer:
    """What a node that has been granted tells of the next ones."""
    asked, got = request.expected, expectation(request.kind, node.capacity, node.gpu_types)
    if request.whole:
        return replace(before, expected=got, guessed=False)
    # More than rounding up to whole cores and sockets explains: the site gives only whole nodes.
    if node.whole and got.cores > 2 * asked.cores:
        expected = got if before.guessed else before.expected
        return replace(before, expected=expected, shareable=False, guessed=False)
    return replace(before, guessed=False)


def part_size(kind: Kind, workers: int) -> Size:
    """Whole cores and GPUs for them, and room for the other workers that could share those."""
    size, rounded = kind.size, kind.size.times(workers).rounded_up()
    shared = [n // each for n, each in zip(rounded, size, strict=True) if each != int(each)]
    return size.times(int(max(shared, default=workers))).rounded_up()


def group_size(kind: Kind) -> Size:
    return kind.size.times(kind.group).rounded_up()


def _usable_of(nodes: NodeClass) -> Size:
    if nodes.memory == "unscheduled":
        return nodes.capacity._replace(memory=UNKNOWN_MEMORY)
    return usable(nodes.capacity)


def expectation(kind: Kind, capacity: Size, gpu_types: Sequence[str | None]) -> Size:
    """A request can be counted on to bring only GPUs of the type that it asks for."""
    if not kind.size.gpus:
        return capacity._replace(gpus=0)
    return capacity._replace(gpus=gpu_types.count(kind.gpu_type)) if kind.gpu_type else capacity


def granted_too_little(kind: Kind, node: Node) -> NoRoomError:
    return NoRoomError(
        f"A worker of kind {kind.name!r} needs {kind.size}, but on {node.name} Slurm granted room "
        f"for {node.capacity}. Make the worker smaller, or check `job_directives_skip`."
    )


def _too_large(kind: Kind, nodes: Sequence[tuple[Size, tuple[str | None, ...]]]) -> NoRoomError:
    def describe(size: Size, gpu_types: Sequence[str | None]) -> str:
        named = ", ".join(dict.fromkeys(filter(None, gpu_types)))
        return f"{size} ({named})" if named else str(size)

    largest = sorted(set(nodes), key=lambda node: node[0], reverse=True)[:4]
    return NoRoomError(
        f"A worker of kind {kind.name!r} needs {describe(kind.size, [kind.gpu_type])}, which no "
        f"node has. Nodes offer: {'; '.join(describe(*node) for node in largest)}. "
        "Make the worker smaller (cores, memory, gpus, processes) or choose another queue."
    )


def capacity_of(granted: Node, request: Request | None) -> Size:
    """What the ledger may book of a node that Slurm has granted."""
    memory = usable(granted.capacity).memory if granted.memory_known else UNKNOWN_MEMORY
    return granted.capacity._replace(memory=max(memory, _taken_on_trust(request)))


def measured_capacity(node: Node, request: Request | None, found: NodeMeasured) -> Size:
    cores, memory, gpus = node.capacity
    if found.memory is not None:
        memory = min(memory, usable(Size(memory=found.memory)).memory)
    if not node.memory_known and request and not request.whole:
        memory = min(memory, request.expected.memory)  # the rest is for other people's jobs
    return Size(
        cores if found.cores is None else min(cores, found.cores),
        max(memory, _taken_on_trust(request)) if node.memory_known else memory,
        gpus if found.gpus is None else min(gpus, found.gpus),
    )


def _taken_on_trust(request: Request | None) -> int:
    """A part may have had to do without the pool's own memory, or have only the site's default.

    As under dask-jobqueue, its workers run all the same: asking for more would cost or wait more.
    """
    return request.expected.memory if request and request.flexible and not request.whole else 0
