"""What a site has, and what to expect when nodes are asked for on behalf of a kind."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from ..errors import NoRoomError
from ..model.kinds import Kind
from ..model.ledger import Node
from ..model.offers import NodeClass, Offer
from ..model.sizes import Size
from ..model.tunables import OWN_MEMORY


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
    if any(suits(kind, usable(nodes.capacity), nodes.gpu_types) for nodes in default):
        return default
    # The site may send the job elsewhere, as many do with those that ask for GPUs.
    return tuple(nodes for _, _, nodes in partitions)


def offer(kind: Kind, classes: Sequence[NodeClass], exclusive: bool) -> Offer:
    group = kind.size.times(kind.group)
    if not classes:
        return Offer(group, guessed=exclusive)
    classes = [replace(c, capacity=usable(c.capacity)) for c in classes]
    suitable = [c for c in classes if suits(kind, c.capacity, c.gpu_types)]
    if not suitable:
        raise _too_large(kind, [(c.capacity, c.gpu_types) for c in classes])
    if not exclusive:
        return Offer(group)
    commonness: Counter[Size] = Counter()
    for node_class in suitable:
        commonness[expectation(kind, node_class.capacity)] += len(node_class.names)
    return Offer(
        commonness.most_common(1)[0][0],
        frozenset().union(*(c.names for c in classes if c not in suitable)),
        any(c.shareable for c in suitable),
    )


def expectation(kind: Kind, capacity: Size) -> Size:
    """A request that asks for no GPU cannot be counted on to bring one."""
    return capacity if kind.size.gpus else capacity._replace(gpus=0)


def granted_too_little(kind: Kind, node: Node) -> NoRoomError:
    return NoRoomError(
        f"A worker of kind {kind.name!r} needs {kind.size}, but on {node.name} Slurm granted room "
        f"for {node.capacity}. Make the worker smaller, or have the job ask for more: see "
        "`job_directives_skip`, and --mem-per-cpu in `job_extra_directives`."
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
