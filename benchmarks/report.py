"""Recorded results as Markdown."""

import inspect
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from .row import BEST, POOL, Measure, Row
from .rows import ROWS
from .summary import Spread, judge, number, spread, with_range

Results = Mapping[str, Mapping[str, Any]]

_WORDS = {
    "MiB": ("smaller", "larger"),
    **dict.fromkeys(("node-s", "CPU-s", "CPUs"), ("cheaper", "costlier")),
    **dict.fromkeys(("calls", "RPCs"), ("lighter", "heavier")),
}


def markdown(results: Results) -> str:
    """Whether each target is met, and then every figure."""
    verdicts = [
        (name, *judge(row, results[name]["runs"], target))
        for name, row in ROWS.items()
        if name in results
        for target in row.targets
    ]
    head = ("Row", "Measure", "Against", "Result", "Target", "Outcome")
    return f"{_table(head, verdicts)}\n\n{methods(results)}\n"


def methods(results: Results) -> str:
    """The machine, and each row's method and figures."""
    rows = {name: row for name, row in ROWS.items() if name in results}
    parts = list(
        dict.fromkeys("{date}: {host}. {versions}.".format(**results[n]["machine"]) for n in rows)
    )
    for name, row in rows.items():
        parts += [f"## {name}", inspect.cleandoc(row.method or ""), _figures(row, results[name])]
        parts += [
            f"**Failed:** one run of {run['contender']}: `{run['error'].replace('`', '')}`"
            for run in results[name]["runs"]
            if run["error"]
        ]
    return "\n\n".join(parts)


def comparison(results: Results, figures: Iterable[str]) -> str:
    """A line for each figure. See `compare` for how one is named."""
    lines = []
    for figure in figures:
        measure, peer, ours, theirs = compare(results, figure)
        cells = (f"{number(one.median)} {measure.unit}" for one in (ours, theirs))
        named = (
            "" if peer in (BEST, "jobqueue") else f" ({peer.removeprefix('jobqueue').strip(' ,')})"
        )
        lines.append(
            (measure.label, next(cells), next(cells) + named, _ratio(measure, ours, theirs))
        )
    return _table(("", "The pool", "dask-jobqueue", "The pool is"), lines)


def compare(results: Results, figure: str) -> tuple[Measure, str, Spread, Spread]:
    """`figure` is "row.measure", against the peer that did best, or "row.measure: peer"."""
    name, key, named = re.fullmatch(r"([^.]+)\.([^:]+)(?:: (.+))?", figure).groups()
    row, runs = ROWS[name], results[name]["runs"]
    found = {who: its for who in row.contenders if (its := spread(runs, who, key))}
    ours, measure = found.pop(POOL), row.measures[key]
    best = (max if measure.more_is_better else min)(found, key=lambda who: found[who].median)
    return measure, named or best, ours, found[named or best]


def _ratio(measure: Measure, ours: Spread, theirs: Spread) -> str:
    gain = (ours.median / theirs.median) ** (1 if measure.more_is_better else -1)
    times = max(gain, 1 / gain)
    if times < 1.05:
        return "level"
    better, worse = _WORDS.get(measure.unit, ("faster", "slower"))
    shown = f"{times:.0f}x" if times >= 10 else f"{times:.1f}x"
    return f"{shown} {better}" if gain > 1 else f"**{shown} {worse}**"


def _figures(row: Row, result: Mapping[str, Any]) -> str:
    lines = [
        (
            f"{measure.label} ({measure.unit})" if measure.unit else measure.label,
            *(with_range(spread(result["runs"], contender, key)) for contender in row.contenders),
        )
        for key, measure in row.measures.items()
    ]
    return _table(("Measure", *row.contenders), lines)


def _table(head: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    body = (f"| {' | '.join(line)} |" for line in lines)
    return "\n".join([f"| {' | '.join(head)} |", "|---" * len(head) + "|", *body])
