"""Medians and verdicts, from the recorded runs of one row."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .row import POOL, Gain, Limit, Row, Share, Target

Runs = Sequence[Mapping[str, Any]]


class Spread(NamedTuple):
    median: float
    least: float
    most: float
    repeats: int


class Verdict(NamedTuple):
    measure: str
    against: str
    result: str
    target: str
    outcome: str


def spread(runs: Runs, contender: str, measure: str) -> Spread | None:
    own = (run["values"] for run in runs if run["contender"] == contender)
    found = [values[measure] for values in own if measure in values]
    return Spread(statistics.median(found), min(found), max(found), len(found)) if found else None


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def with_range(found: Spread | None) -> str:
    if found is None:
        return "-"
    ends = f"{number(found.least)} to {number(found.most)}, " if found.repeats > 1 else ""
    return f"{number(found.median)} ({ends}n={found.repeats})"


def judge(row: Row, runs: Runs, target: Target) -> Verdict:
    """A target is not met while one of the pool's own runs lacks the value."""
    measure = row.measures[target.measure]
    peers = () if isinstance(target, Limit) else target.peers
    label = measure.label
    own = spread(runs, POOL, target.measure)
    theirs = {peer: s.median for peer in peers if (s := spread(runs, peer, target.measure))}
    if own is None or len(theirs) < len(peers):
        return Verdict(label, "", "", _wording(target, measure.unit), "not measured")
    if isinstance(target, Limit):
        peer, result = "", f"{number(own.median)} {measure.unit}"
        met = own.median <= target.bound
    else:
        peer = (max if measure.more_is_better else min)(theirs, key=lambda name: theirs[name])
        ratio = own.median / theirs[peer] if theirs[peer] else math.inf
        if isinstance(target, Share):
            met = ratio <= target.bound
        else:
            if not measure.more_is_better:
                ratio = 1 / ratio if ratio else math.inf
            met = ratio > (target.bound or 0) if target.strictly else ratio >= (target.bound or 0)
        result = f"{ratio:.2f}x"
    outcome = "met" if met else "**missed**"
    if own.repeats < sum(run["contender"] == POOL for run in runs):
        outcome = "**missed**: a run failed"
    if target.bound is None:
        outcome = ""
    return Verdict(label, peer, result, _wording(target, measure.unit), outcome)


def _wording(target: Target, unit: str) -> str:
    match target:
        case Gain(bound=None):
            return "none; above 1x is better"
        case Gain():
            return f"{'over' if target.strictly else 'at least'} {target.bound:g}x as good"
        case Share():
            return f"at most {target.bound:g}x as much"
        case Limit():
            return f"at most {target.bound:g} {unit}"
