"""What `cluster.report()` is: what was billed, booked and used, and what would have done."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from dask.utils import format_bytes

from ..model.sizes import count
from ..model.snapshot import Snapshot
from ..model.usage import Amounts, KindUsage, Usage
from . import html, report_plot, text
from .view import duration

_GIB, _MIB = 2**30, 2**20
_NAMES = ("core_hours", "memory_gib_hours", "gpu_hours")
_LABELS = ("Core-hours", "GiB-hours", "GPU-hours")
_PER_HOUR = (3600, 3600 * _GIB, 3600)
# A suggestion leaves this much to spare. Dask pauses a worker at 80% of its memory, which it counts
# with the pages that workers share, so very small workers do not work.
_SPARE = 1.25
_LEAST_MEMORY = 256 * _MIB
# A worker's own threads take a little beside its tasks'.
_CORE_TOLERANCE = 0.2
_WALLTIME_STEP = 5 * 60

USE_HEADS = ("Kind", "Resource", "Billed", "Booked", "Used", "Used of billed")
KIND_HEADS = ("Kind", "One worker", "Peak memory", "Loans", "Retries", "In the queue", "Would do")


@dataclass(frozen=True, repr=False)
class Report:
    """Print it, display it in a notebook, or call `to_dict`."""

    usage: Usage

    @classmethod
    def of(cls, snapshot: Snapshot) -> "Report":
        return cls(snapshot.usage)

    def to_dict(self) -> dict[str, Any]:
        """Only dicts, lists, text, numbers and None, as JSON takes them. Memory is in bytes."""
        kinds = self.usage.kinds
        return {
            "kinds": {name: _of_kind(name, kinds) for name in kinds},
            "history": [
                {"seconds": step.end}
                | {
                    name: its._asdict()
                    for name, its in zip(report_plot.SERIES, step.rates, strict=True)
                }
                for step in report_plot.steps(self.usage.history)
            ],
        }

    def html(self) -> str:
        return html.fill(
            "report.html",
            tables=[(USE_HEADS, list(self._use_rows())), (KIND_HEADS, list(self._kind_rows()))],
            plot=report_plot.plot(self.usage.history),
        )

    def _repr_html_(self) -> str:
        return self.html()

    def __str__(self) -> str:
        parts = (
            text.table(USE_HEADS, self._use_rows()),
            text.table(KIND_HEADS, self._kind_rows()),
            report_plot.as_text(self.usage.history),
        )
        return "\n\n".join(filter(None, parts)) or "No job has run yet."

    __repr__ = __str__

    def _shown(self) -> dict[str, KindUsage]:
        kinds = self.usage.kinds.items()
        return {name: its for name, its in kinds if any(its.billed) or its.queue_seconds}

    def _use_rows(self) -> Iterator[tuple[str, ...]]:
        for name, its in self._shown().items():
            for which, label in enumerate(_LABELS):
                billed, booked, used = _hours(its, which)
                if billed:
                    figures = map(_figure, (billed, booked, used))
                    yield name * (not which), label, *figures, f"{used / billed:.0%}"

    def _kind_rows(self) -> Iterator[tuple[str, ...]]:
        for name, its in self._shown().items():
            suggested = _suggested(name, self.usage.kinds) or {}
            yield (
                name,
                str(its.size),
                format_bytes(its.peak_memory),
                f"{its.loans:,}",
                f"{its.retries:,}",
                duration(its.queue_seconds),
                ", ".join(f"{setting}={value!r}" for setting, value in suggested.items())
                + f" (for {count(its.group, 'worker')})" * (bool(suggested) and its.group > 1),
            )


def _of_kind(name: str, kinds: Mapping[str, KindUsage]) -> dict[str, Any]:
    its = kinds[name]
    return {
        "base": its.base,
        "worker": Amounts().plus(its.size)._asdict(),
        **{
            key: dict(zip(("billed", "booked", "used"), _hours(its, which), strict=True))
            for which, key in enumerate(_NAMES)
        },
        "peak_memory": its.peak_memory,
        "loans": its.loans,
        "retries": its.retries,
        "queue_seconds": its.queue_seconds,
        "suggested": _suggested(name, kinds),
    }


def _hours(its: KindUsage, which: int) -> list[float]:
    return [amounts[which] / _PER_HOUR[which] for amounts in (its.billed, its.booked, its.used)]


def _suggested(name: str, kinds: Mapping[str, KindUsage]) -> dict[str, Any] | None:
    """The settings with which no task would have had to borrow, or to run again."""
    its = kinds[name]
    if its.base or not its.peak_memory:
        return None
    sizes = [other for other in kinds.values() if other.base == name and its.retries]
    peak = max(one.peak_memory for one in (its, *sizes))
    mebibytes = its.group * max(_LEAST_MEMORY, peak * _SPARE) / _MIB
    step = 10 ** max(0, math.floor(math.log10(mebibytes)) - 1)  # two digits
    minutes = math.ceil(its.longest_job * _SPARE / _WALLTIME_STEP) * _WALLTIME_STEP // 60
    return {
        "cores": its.group * max(1, math.ceil(its.peak_cores - _CORE_TOLERANCE)),
        "memory": f"{math.ceil(mebibytes / step) * step}MiB",
        "walltime": f"{minutes // 60}:{minutes % 60:02}:00",
    }


def _figure(hours: float) -> str:
    """At least three digits, and no exponent."""
    places = max(0, 2 - math.floor(math.log10(hours))) if hours > 0 else 0
    return f"{hours:,.{min(places, 6)}f}"
