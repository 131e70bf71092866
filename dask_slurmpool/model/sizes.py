"""Cores, memory and GPUs: the three things that the ledger books."""

from typing import NamedTuple

from dask.utils import format_bytes


class Size(NamedTuple):
    """An amount of each: of a worker, of a node, or of what is left of one."""

    cores: int = 0
    memory: int = 0
    gpus: int = 0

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
        return max((part / all_ for part, all_ in zip(self, whole, strict=True) if all_), default=0)

    def __str__(self) -> str:
        gpus = f", {count(self.gpus, 'GPU')}" if self.gpus else ""
        return f"{count(self.cores, 'core')}, {format_bytes(self.memory)}{gpus}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
