"""What a benchmark is made of.

A row is one workload. A contender runs it once, in a driver of its own, and yields a value for
each measure. A target bounds one of the pool's medians, or its ratio to a peer's.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

Values = Iterator[tuple[str, float]]
Run = Callable[[], Values]

POOL = "pool"
BEST = "jobqueue at its best"
TLS = "jobqueue with TLS"
TCP = "jobqueue with plain TCP"
USUAL = "jobqueue, a worker per job"


@dataclass(frozen=True)
class Contender:
    run: Run
    slow: bool = False  # takes a minute or so, and `--slow-repeats` applies


@dataclass(frozen=True)
class Measure:
    label: str
    unit: str = "s"
    more_is_better: bool = False


@dataclass(frozen=True)
class Gain:
    """The pool is this many times as good as the best of `peers`. No bound: only stated."""

    measure: str
    peers: tuple[str, ...]
    bound: float | None = None
    strictly: bool = False


@dataclass(frozen=True)
class Share:
    """The pool uses at most this part of what the best of `peers` does."""

    measure: str
    peers: tuple[str, ...]
    bound: float


@dataclass(frozen=True)
class Limit:
    """The pool's own figure is at most this."""

    measure: str
    bound: float


Target = Gain | Share | Limit


@dataclass(frozen=True)
class Row:
    method: str | None
    contenders: Mapping[str, Contender]
    measures: Mapping[str, Measure]
    targets: tuple[Target, ...] = ()
    timeout: float = 300
    python: str = sys.executable  # of each driver
