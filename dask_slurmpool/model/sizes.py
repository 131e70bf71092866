"""Cores, memory and GPUs: the three things that the ledger books."""

import math
from collections.abc import Collection
from fractions import Fraction
from itertools import islice
from typing import NamedTuple

from dask.utils import format_bytes

Amount = int | Fraction


class Size(NamedTuple):
    """An amount of each: of a worker, of a node, or of what is left of one.

    Workers can share cores and GPUs. Their amounts are then fractions, which add up exactly.
    """

    cores: Amount = 0
    memory: int = 0
    gpus: Amount = 0

    def plus(self, other: "Size", times: int = 1) -> "Size":
        return Size(
            self.cores + other.cores * times,
            self.memory + other.memory * times,
            self.gpus + other.gpus * times,
        )

    def minus(self, other: "Size", times: int = 1) -> "Size":
        return self.plus(other, -times)

    def times(self, count: int) -> "Size":
        return Size().plus(self, count)

    def holds(self, other: "Size") -> int:
        """How many of `other` fit in this."""
        count = min(self.cores // other.cores, self.memory // other.memory)
        return max(0, min(count, self.gpus // other.gpus) if other.gpus else count)

    def share_of(self, whole: "Size") -> float:
        """The largest fraction of `whole` that this takes in any of the three."""
        pairs = zip(self, whole, strict=True)
        return float(max((part / all_ for part, all_ in pairs if all_), default=0))

    def rounded_up(self) -> "Size":
        """Slurm grants only whole cores and GPUs."""
        return Size(math.ceil(self.cores), self.memory, math.ceil(self.gpus))

    def __str__(self) -> str:
        gpus = f", {count(self.gpus, 'GPU')}" if self.gpus else ""
        return f"{count(self.cores, 'core')}, {format_bytes(self.memory)}{gpus}"


def digits(number: Amount) -> str:
    return f"{int(number):,}" if number == int(number) else f"{float(number):,.2f}".rstrip("0")


def count(number: Amount, noun: str) -> str:
    return f"{digits(number)} {noun}{'' if number == 1 else 's'}"


def listed(keys: Collection[object], most: int = 5) -> str:
    """The first few by name, and how many more there are."""
    names = ", ".join(map(repr, islice(keys, most)))
    return names if len(keys) <= most else f"{names} and {len(keys) - most:,} more"
