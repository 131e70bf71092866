"""What nodes a site has."""

from dataclasses import dataclass

from .sizes import Size


@dataclass(frozen=True)
class NodeClass:
    """Nodes of one partition that are alike."""

    names: frozenset[str]
    capacity: Size
    gpu_type: str | None = None
    shareable: bool = True


@dataclass(frozen=True)
class Offer:
    """What to expect of a node that is asked for on behalf of a kind."""

    expected: Size
    too_small: frozenset[str] = frozenset()
    shareable: bool = False
    # Where the site does not tell its nodes' sizes, one is asked for, to see.
    guessed: bool = False
