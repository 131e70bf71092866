"""What the pool has been billed for, what its workers booked of that, and what they used."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from .sizes import Size


class Amounts(NamedTuple):
    """Cores, bytes and GPUs; or each of them times seconds."""

    cores: float = 0
    memory: float = 0
    gpus: float = 0

    def plus(self, other: "Amounts | Size", times: float = 1) -> "Amounts":
        pairs = zip(self, other, strict=True)
        return Amounts(*(ours + float(theirs) * times for ours, theirs in pairs))


@dataclass(frozen=True)
class KindUsage:
    """One kind's totals. The first three are times seconds."""

    size: Size  # of one worker
    group: int = 1  # workers that the settings `cores` and `memory` are for
    base: str | None = None
    billed: Amounts = Amounts()  # noqa: RUF009
    booked: Amounts = Amounts()  # noqa: RUF009
    used: Amounts = Amounts()  # noqa: RUF009
    peak_memory: int = 0  # these two are of one worker
    peak_cores: float = 0
    loans: int = 0
    retries: int = 0  # of its tasks, on larger workers
    queue_seconds: float = 0  # in which a job for it was waiting
    longest_job: float = 0


class Moment(NamedTuple):
    """All kinds' totals up to a time, in seconds since the first job was granted."""

    time: float
    held: Amounts
    booked: Amounts
    used: Amounts


@dataclass(frozen=True)
class Usage:
    """The pool's use so far."""

    kinds: Mapping[str, KindUsage] = field(default_factory=dict)
    history: tuple[Moment, ...] = ()
