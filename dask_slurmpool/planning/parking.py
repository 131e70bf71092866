"""How much may be parked, what goes first, and whose folders may be removed."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

from ..model.parking import Disk, Owner
from ..model.tunables import ABANDONED_AFTER, DISK_RESERVE, DISK_RESERVE_SHARE, HOME_LIMIT

# Scattered values cannot be computed again.
IRREPLACEABLE = 1000

K = TypeVar("K")


def room_on(disk: Disk, in_home: bool) -> int:
    """`in_home` is for a folder in the user's home that they have not chosen."""
    room = disk.free - min(DISK_RESERVE, int(DISK_RESERVE_SHARE * disk.size))
    return max(0, min(room, HOME_LIMIT - disk.parked) if in_home else room)


def rank(cost: float | None) -> int:
    """Results that took about as many seconds share a rank, so that none need be sorted."""
    return IRREPLACEABLE if cost is None else int(2 * math.log2(1 + 10 * min(cost, 1e12)))


def admit(
    candidates: Iterable[tuple[K, int, int]], room: float, waiting: Mapping[int, int]
) -> tuple[list[K], list[K]]:
    """Split candidates, each with its rank and size, into those that fit and those that do not.

    `waiting` has the bytes of each rank that other workers have yet to write. Higher ranks keep
    their room.
    """
    admitted: list[K] = []
    refused: list[K] = []
    reserved: dict[int, int] = {}
    for candidate, its_rank, size in candidates:
        if its_rank not in reserved:
            reserved[its_rank] = sum(n for other, n in waiting.items() if other > its_rank)
        fits = size <= room - reserved[its_rank]
        room -= size * fits
        (admitted if fits else refused).append(candidate)
    return admitted, refused


def is_abandoned(
    owner: Owner, untouched_for: float, host: str, is_alive: Callable[[int], bool]
) -> bool:
    """Nothing tells whether a process lives on another host, but a live pool touches its folder."""
    return not is_alive(owner.pid) if owner.host == host else untouched_for > ABANDONED_AFTER
