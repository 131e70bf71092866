"""Choose which workers go into one node's room."""

import functools
import math
import operator
from collections.abc import Iterator, Sequence

from ..model.sizes import Size

# Mixes that are compared for one node. With many kinds, that leaves only the greedy one.
_MIXES = 500


def fill(room: Size, sizes: Sequence[Size], wanted: Sequence[int]) -> tuple[int, ...]:
    """How many of each size to put in `room`. `sizes` come hardest to place first.

    The hardest that fits gets a place. The rest are chosen to use up most of whatever the wanted
    workers are shortest of, since that decides how many nodes they need.
    """
    # Cut down to what could fit, and rounded, the question is the same for node after node.
    possible = tuple(min(n, room.holds(size)) for size, n in zip(sizes, wanted, strict=True))
    if sum(map(bool, possible)) <= 1:
        return possible
    total = Size()
    for size, number in zip(sizes, wanted, strict=True):
        total = total.plus(size, number)
    nodes = [float(need / have) if have else 0 for need, have in zip(total, room, strict=True)]
    scarcity = tuple(round(need / max(nodes), 1) ** 3 for need in nodes)
    return _best_mix(room, tuple(sizes), possible, scarcity)


@functools.lru_cache(maxsize=4096)
def _best_mix(
    room: Size, sizes: tuple[Size, ...], possible: tuple[int, ...], scarcity: tuple[float, ...]
) -> tuple[int, ...]:
    # A power above one favours a large worker over small ones that add up to it.
    worth = [
        sum(
            s * (need / have) ** 1.2
            for s, need, have in zip(scarcity, size, room, strict=True)
            if have
        )
        for size in sizes
    ]
    present = [index for index, number in enumerate(possible) if number]
    choices = int(_MIXES ** (1 / (len(present) - 1)))

    def mixes(left: Size, index: int) -> Iterator[tuple[int, ...]]:
        most = min(possible[index], left.holds(sizes[index]))
        if index == len(sizes) - 1:
            yield (most,)
            return
        least = 1 if index == present[0] else 0
        for number in range(most, least - 1, -math.ceil((most + 1) / choices)):
            for rest in mixes(left.minus(sizes[index], number), index + 1):
                yield number, *rest

    best = list(max(mixes(room, 0), key=lambda mix: sum(map(operator.mul, worth, mix))))
    # Counts were tried in steps, so there may be room for a few more.
    for size, number in zip(sizes, best, strict=True):
        room = room.minus(size, number)
    for index, size in enumerate(sizes):
        more = min(possible[index] - best[index], room.holds(size))
        best[index] += more
        room = room.minus(size, more)
    return tuple(best)
