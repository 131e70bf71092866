"""Recorded results as Markdown, and as one chart."""

import inspect
import math
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from .row import POOL, Row
from .rows import ROWS
from .summary import Spread, Verdict, judge, number, spread

Results = Mapping[str, Mapping[str, Any]]


def markdown(results: Results) -> str:
    rows = {name: row for name, row in ROWS.items() if name in results}
    machines = dict.fromkeys(
        "{date}: {host}. {versions}.".format(**results[name]["machine"]) for name in rows
    )
    verdicts = [
        (name, *judge(row, results[name]["runs"], target))
        for name, row in rows.items()
        for target in row.targets
    ]
    parts = [*machines, "Each figure is a median, with the least and the most of n repeats."]
    if verdicts:
        parts.append(_table(("Row", "Measure", "Against", "Result", "Target", "Outcome"), verdicts))
    for name, row in rows.items():
        parts += [f"### {name}", inspect.cleandoc(row.method or ""), _figures(row, results[name])]
        parts += [
            f"**Failed:** one run of {run['contender']}: `{run['error'].replace('`', '')}`"
            for run in results[name]["runs"]
            if run["error"]
        ]
    return "\n\n".join(parts) + "\n"


def _figures(row: Row, result: Mapping[str, Any]) -> str:
    lines = [
        (
            f"{measure.label} ({measure.unit})",
            *(_cell(spread(result["runs"], contender, key)) for contender in row.contenders),
        )
        for key, measure in row.measures.items()
    ]
    return _table(("Measure", *row.contenders), lines)


def _cell(found: Spread | None) -> str:
    if found is None:
        return "-"
    ends = f"{number(found.least)} to {number(found.most)}, " if found.repeats > 1 else ""
    return f"{number(found.median)} ({ends}n={found.repeats})"


def _table(head: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    body = (f"| {' | '.join(line)} |" for line in lines)
    return "\n".join([f"| {' | '.join(head)} |", "|---" * len(head) + "|", *body])


def _note(verdict: Verdict) -> str:
    result = " against ".join(filter(None, (verdict.result, verdict.against)))
    outcome = verdict.outcome.replace("*", "")
    return f"{result}\n{outcome and f'Target, {verdict.target}: {outcome}'}\n".lstrip()


def chart(results: Results, file: Path) -> None:
    """A panel for each measure that has a target and more than one contender."""
    from matplotlib.figure import Figure

    panels = []
    for name, row in ROWS.items():
        runs = results[name]["runs"] if name in results else ()
        for key in dict.fromkeys(target.measure for target in row.targets):
            bars = {who: found for who in row.contenders if (found := spread(runs, who, key))}
            if len(bars) > 1 and POOL in bars:
                target = next(target for target in row.targets if target.measure == key)
                panels.append((row.measures[key], bars, _note(judge(row, runs, target))))
    if not panels:
        file.unlink(missing_ok=True)
        return
    lines = math.ceil(len(panels) / 2)
    figure = Figure(figsize=(13, 0.8 + 2 * lines), layout="constrained")
    for place, (measure, bars, note) in enumerate(panels, 1):
        axes = figure.add_subplot(lines, 2, place)
        for height, (who, found) in enumerate(bars.items()):
            whiskers = [[found.median - found.least], [found.most - found.median]]
            colour = "#d95f02" if who == POOL else "#9aa5b1"
            axes.barh(height, found.median, xerr=whiskers, color=colour, capsize=3)
            axes.text(found.most, height, f"  {number(found.median)} {measure.unit}", va="center")
        axes.set_yticks(range(len(bars)), [textwrap.fill(who, 30) for who in bars], fontsize=9)
        axes.set_xlim(0, 1.35 * max(found.most for found in bars.values()) or 1)
        axes.set_xticks([])
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        longer = " (longer is better)" if measure.more_is_better else ""
        axes.set_title(measure.label + longer, loc="left", fontsize=10, fontweight="bold")
        axes.set_xlabel(note, loc="left", fontsize=9)
    host = next(iter(results.values()))["machine"]["host"]
    figure.suptitle(f"The pool beside dask-jobqueue: medians and ranges; shorter is better\n{host}")
    figure.savefig(file, dpi=110)
