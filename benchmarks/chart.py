"""The main figures as one chart."""

import contextlib
import math
import textwrap
from pathlib import Path

from matplotlib.figure import Figure

from .report import Results, compare
from .summary import number

FIGURES = (
    "science.start",
    "science.memory",
    "pytorch.start",
    "slow.start",
    "start.start",
    "one.next",
    "transfer.within",
    "transfer.between",
    "stream.cost",
    "memory.cost",
)


def draw(results: Results, file: Path) -> None:
    """A panel for each of the figures that was measured on both sides."""
    panels = []
    for figure in FIGURES:
        with contextlib.suppress(KeyError, ValueError):
            panels.append(compare(results, figure))
    if not panels:
        file.unlink(missing_ok=True)
        return
    lines = math.ceil(len(panels) / 2)
    canvas = Figure(figsize=(12, 0.7 + 1.25 * lines), layout="constrained")
    for place, (measure, peer, *bars) in enumerate(panels, 1):
        axes = canvas.add_subplot(lines, 2, place)
        for height, (found, colour) in enumerate(zip(bars, ("#d95f02", "#9aa5b1"), strict=True)):
            whiskers = [[found.median - found.least], [found.most - found.median]]
            axes.barh(height, found.median, xerr=whiskers, color=colour, capsize=3)
            axes.text(found.most, height, f"  {number(found.median)} {measure.unit}", va="center")
        axes.set_yticks([0, 1], ["pool", textwrap.fill(peer, 20)], fontsize=9)
        axes.set_xlim(0, 1.35 * max(found.most for found in bars) or 1)
        axes.set_xticks([])
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        title = measure.label + " (longer is better)" * measure.more_is_better
        axes.set_title(textwrap.fill(title, 58), loc="left", fontsize=10, fontweight="bold")
    host = next(iter(results.values()))["machine"]["host"]
    canvas.suptitle(f"The pool beside dask-jobqueue: medians and ranges; shorter is better\n{host}")
    canvas.savefig(file, dpi=110)
