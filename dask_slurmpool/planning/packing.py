"""Choose which workers go into one node's room."""

import functools
from collections.abc import Sequence

from .sizes import Size


def fill(room: Size, sizes: Sequence[Size], wanted: Sequence[int]) -> tuple[int, ...]:
    """How many of each size to put in `room`. `sizes` come hardest to place first."""
    # Cut down to what could fit, the question is the same for node after node.
    possible = tuple(min(n, room.holds(size)) for size, n in zip(sizes, wanted, strict=True))
    if sum(map(bool, possible)) <= 1:
        return possible
    return _mix(room, tuple(sizes), possible)


@functools.lru_cache(maxsize=4096)
def _mix(whole: Size, sizes: tuple[Size, ...], wanted: tuple[int, ...]) -> tuple[int, ...]:
    """Take the hardest first, then always the one whose shape best matches the room left.

    That pairs workers that need cores with workers that need memory.
    """
    room, taken = whole, [0] * len(sizes)

    def match(index: int) -> float:
        dimensions = zip(sizes[index], room, whole, strict=True)
        return sum(need * left / total**2 for need, left, total in dimensions if total)

    while fitting := [i for i, s in enumerate(sizes) if taken[i] < wanted[i] and room.holds(s)]:
        best = max(fitting, key=match) if any(taken) else fitting[0]
        taken[best] += 1
        room = room.minus(sizes[best])
    return tuple(taken)
