"""The report's plot: what was held, booked and used over time."""

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from dask.utils import format_bytes

from ..model.usage import Amounts, Moment
from .view import duration

SERIES = ("held", "booked", "used")
WIDTH, HEIGHT = 1000, 100  # of a panel, in the units of its SVG
_TITLES = ("Cores", "Memory", "GPUs")
_BLOCKS = " ▁▂▃▄▅▆▇█"
_COLUMNS = 60


class Step(NamedTuple):
    """The mean of each series between two times."""

    start: float
    end: float
    rates: tuple[Amounts, ...]


class Panel(NamedTuple):
    """One resource, with a polygon's points for each series."""

    title: str
    top: str
    areas: dict[str, str]


class Plot(NamedTuple):
    """Panels that share their time axis."""

    panels: list[Panel]
    length: str
    view_box: str = f"0 0 {WIDTH} {HEIGHT}"


def steps(history: Sequence[Moment]) -> list[Step]:
    """Use is reported in bursts, so a last step that is very short joins the one before."""
    moments = [Moment(0, Amounts(), Amounts(), Amounts()), *history]
    if len(moments) > 2 and moments[-1].time - moments[-2].time < 1:
        del moments[-2]
    return [
        Step(a.time, b.time, tuple(map(partial(_rate, b.time - a.time), a[1:], b[1:])))
        for a, b in itertools.pairwise(moments)
        if b.time > a.time
    ]


def plot(history: Sequence[Moment]) -> Plot | None:
    if not (found := steps(history)):
        return None
    panels, length = [], found[-1].end
    for which, top in _tops(found).items():
        areas = {}
        for series, name in enumerate(SERIES):
            points = (
                f"{WIDTH * time / length:.1f},{HEIGHT * (1 - step.rates[series][which] / top):.1f}"
                for step in found
                for time in (step.start, step.end)
            )
            areas[name] = f"0,{HEIGHT} {' '.join(points)} {WIDTH},{HEIGHT}"
        panels.append(Panel(_TITLES[which], _amount(which, top), areas))
    return Plot(panels, duration(length))


def as_text(history: Sequence[Moment]) -> str:
    if not (found := steps(history)):
        return ""
    length, lines = found[-1].end, []
    times = ((column + 0.5) * length / _COLUMNS for column in range(_COLUMNS))
    columns = [next(step for step in found if step.end >= time) for time in times]
    for which, top in _tops(found).items():
        lines.append(f"{_TITLES[which]}, up to {_amount(which, top)}, over {duration(length)}")
        for series, name in enumerate(SERIES):
            heights = (math.ceil(8 * step.rates[series][which] / top - 0.05) for step in columns)
            lines.append(f"  {name:7}|{''.join(_BLOCKS[height] for height in heights)}|")
    return "\n".join(lines)


def _rate(seconds: float, before: Amounts, after: Amounts) -> Amounts:
    return Amounts().plus(after.plus(before, -1), 1 / seconds)


def _tops(found: Sequence[Step]) -> dict[int, float]:
    tops = (max(rate[which] for step in found for rate in step.rates) for which in range(3))
    return {which: top for which, top in enumerate(tops) if top > 0}


def _amount(which: int, amount: float) -> str:
    return format_bytes(int(amount)) if which == 1 else f"{amount:,.0f}"
