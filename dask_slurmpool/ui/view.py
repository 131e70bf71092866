"""A snapshot cut down to what fits on a screen, in words. Text and HTML both draw this."""

import logging
import math
import time
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from dask.utils import format_bytes

from ..model import hostlists
from ..model.ledger import Held, Node, Pending
from ..model.sizes import Size, count, digits
from ..model.snapshot import Entry, KindStatus, Snapshot

# With more nodes than this, those that are booked alike share a row.
MOST_ROWS = 12
_MAX_KINDS = 20
_MAX_EVENTS = 6
_MAX_PROBLEMS = 3
_MAX_LIST_LENGTH = 32
_MAX_TEXT_LENGTH = 1500


class Segment(NamedTuple):
    """The part of a bar that one kind's workers have booked."""

    kind: str
    share: float
    running: bool


class Bar(NamedTuple):
    """How much of one resource is booked, by kind."""

    label: str
    segments: tuple[Segment, ...]


class KindRow(NamedTuple):
    """One kind in the table of kinds."""

    place: int  # among all the kinds, so that its colour never changes
    name: str
    size: str
    target: str
    status: KindStatus


class NodeRow(NamedTuple):
    """One node, or several that are summed, in the table of nodes."""

    number: int
    names: str
    jobs: str
    time_left: str
    workers: str
    held_for: str
    bars: tuple[Bar | None, ...]  # cores, memory and GPUs, where the node has them


class PendingRow(NamedTuple):
    """Queued jobs that have the same kind and reason."""

    jobs: str
    asks: str
    waited: str
    reason: str


class EventRow(NamedTuple):
    """One event in the list of latest events."""

    time: str
    level: str
    text: str


class View(NamedTuple):
    """Everything that a display shows of a pool, ready to render."""

    figures: tuple[tuple[str, str], ...]  # each a number and what it counts
    kinds: list[KindRow]
    kinds_left_out: int
    failures: list[tuple[str, str]]
    nodes: list[NodeRow]
    pending: list[PendingRow]
    events: list[EventRow]


def view(snapshot: Snapshot) -> View:
    kinds = [(name, its) for name, its in snapshot.kinds.items() if _in_use(its) or not its.base]
    kinds.sort(key=lambda item: not _in_use(item[1]))
    shown = dict(kinds[:_MAX_KINDS])
    return View(
        _figures(snapshot),
        [
            KindRow(place, name, str(status.size), _target(status), status)
            for place, (name, status) in enumerate(snapshot.kinds.items())
            if name in shown
        ],
        len(kinds) - len(shown),
        [(name, _elide_middle(status.failure)) for name, status in shown.items() if status.failure],
        _node_rows(snapshot),
        _pending_rows(snapshot),
        _event_rows(snapshot.events),
    )


def duration(seconds: float) -> str:
    if seconds == math.inf:
        return "no limit"
    minutes, second = divmod(max(0, int(seconds)), 60)
    hours, minute = divmod(minutes, 60)
    if hours >= 48:
        return f"{hours // 24} d {hours % 24} h"
    return f"{hours} h {minute:02} min" if hours else f"{minute} min" if minute else f"{second} s"


def _in_use(status: KindStatus) -> bool:
    return bool(status.wanted or any(status.counts.values()) or status.failure)


def _figures(snapshot: Snapshot) -> tuple[tuple[str, str], ...]:
    def figure(number: int, noun: str) -> tuple[str, str]:
        amount, _, words = count(number, noun).partition(" ")
        return amount, words

    parked = snapshot.parked
    amount, results = figure(parked.results, "result")
    hours = snapshot.node_seconds / 3600
    share = snapshot.booked_node_seconds / snapshot.node_seconds if hours else 0
    return (
        figure(len({node.name for node in snapshot.nodes}), "node"),
        figure(sum(status.running for status in snapshot.kinds.values()), "worker"),
        figure(len(snapshot.pending), "pending job"),
        (f"{hours:,.{3 if hours < 1 else 1}f}", "node-hours used"),
        (f"{share:.0%}", "of them booked"),
        *[(amount, f"{results} parked ({format_bytes(parked.bytes)})")] * bool(parked.results),
    )


def _target(status: KindStatus) -> str:
    if not status.adaptive:
        return f"{status.wanted:,}"
    if status.maximum == math.inf:
        return f"adapt from {status.minimum:,}"
    return f"adapt {status.minimum:,} to {int(status.maximum):,}"


def _node_rows(snapshot: Snapshot) -> list[NodeRow]:
    groups: dict[Hashable, list[Node]] = {}
    few = len(snapshot.nodes) <= MOST_ROWS
    for node in snapshot.nodes:
        alike = node.key if few else (node.capacity, frozenset(node.census.items()))
        groups.setdefault(alike, []).append(node)
    rows = sorted(groups.values(), key=lambda nodes: (-len(nodes), nodes[0].name))
    if len(rows) > MOST_ROWS:
        rows[MOST_ROWS - 1 :] = [[node for nodes in rows[MOST_ROWS - 1 :] for node in nodes]]
    held = {allocation.id: allocation for allocation in snapshot.held}
    return [_node_row(nodes, [held[n.allocation] for n in nodes], snapshot) for nodes in rows]


def _node_row(nodes: Sequence[Node], held: Sequence[Held], snapshot: Snapshot) -> NodeRow:
    """The bars and workers of several nodes are their sums, and their time left the least."""
    capacity, booked = Size(), Size()
    counts: Counter[tuple[str, bool]] = Counter()
    for node in nodes:
        capacity, booked = capacity.plus(node.capacity), booked.plus(node.booked)
        for (kind, state), number in node.census.items():
            counts[kind, state == "running"] += number
    order = {name: place for place, name in enumerate(snapshot.kinds)}
    parts = sorted(counts, key=lambda part: (order[part[0]], not part[1]))
    sizes = [snapshot.kinds[part[0]].size.times(counts[part]) for part in parts]
    labels = (
        f"{digits(booked.cores)} / {digits(capacity.cores)}",
        _bytes_of(booked.memory, capacity.memory),
        f"{digits(booked.gpus)} / {digits(capacity.gpus)}",
    )

    def bar(which: int) -> Bar:
        shares = (float(size[which] / capacity[which]) for size in sizes)
        pairs = zip(parts, shares, strict=True)
        return Bar(labels[which], tuple(Segment(k, s, runs) for (k, runs), s in pairs if s))

    kinds = dict.fromkeys(kind for kind, _ in parts)
    workers = ", ".join(f"{counts[kind, True] + counts[kind, False]:,} {kind}" for kind in kinds)
    reasons = dict.fromkeys(why.text for node in nodes for why in snapshot.why_held(node))
    ends = [allocation.ends_at - snapshot.now for allocation in held]
    return NodeRow(
        len(nodes),
        _fold([node.name for node in nodes]),
        _jobs([allocation.job_id for allocation in held]),
        duration(min(ends)),
        _shorten(workers, 3 * _MAX_LIST_LENGTH) or "empty",
        _shorten("; ".join(reasons), 2 * _MAX_LIST_LENGTH),
        tuple(bar(which) if total else None for which, total in enumerate(capacity)),
    )


def _bytes_of(part: int, whole: int) -> str:
    number, unit = format_bytes(whole).split()
    return f"{float(number) * part / max(whole, 1):.1f} / {float(number):.1f} {unit}"


def _fold(names: Sequence[str]) -> str:
    return _shorten(hostlists.fold(names))


def _jobs(ids: Sequence[str | None]) -> str:
    if len(known := set(filter(None, ids))) > 1:
        return count(len(known), "job")
    return f"job {known.pop()}" if known else "not submitted"


def _pending_rows(snapshot: Snapshot) -> list[PendingRow]:
    groups: dict[tuple[str, str], list[Pending]] = {}
    for pending in snapshot.pending:
        kind = pending.request.kind.name if pending.request else ""
        groups.setdefault((kind, pending.reason), []).append(pending)
    rows = []
    for (kind, reason), jobs in sorted(groups.items(), key=lambda item: -len(item[1]))[:MOST_ROWS]:
        nodes = sum(job.request.nodes for job in jobs if job.request)
        start = min((job.expected_start for job in jobs if job.expected_start), default="")
        rows.append(
            PendingRow(
                _jobs([job.job_id for job in jobs]),
                f"{count(nodes, 'node')} for {kind}" if kind else "your own allocation",
                duration(snapshot.now - min(job.asked_at for job in jobs)),
                _elide_middle(reason or "no reason yet")
                + (f"; expected at {start}" if start else ""),
            )
        )
    return rows


def _event_rows(events: Sequence[Entry]) -> list[EventRow]:
    """The latest few, and before them the latest problems, which routine events must not hide."""
    earlier = [entry for entry in events[:-_MAX_EVENTS] if entry.level >= logging.WARNING]
    return [
        EventRow(
            time.strftime("%H:%M:%S", time.localtime(entry.time)),
            logging.getLevelName(entry.level).lower(),
            _elide_middle(entry.text),
        )
        for entry in (*earlier[-_MAX_PROBLEMS:], *events[-_MAX_EVENTS:])
    ]


def _shorten(text: str, longest: int = _MAX_LIST_LENGTH) -> str:
    return text if len(text) <= longest else f"{text[: longest - 3]}..."


def _elide_middle(text: str) -> str:
    """A long message has its cause at the start, and a log's last lines at the end."""
    half = _MAX_TEXT_LENGTH // 2
    return text if len(text) <= _MAX_TEXT_LENGTH else f"{text[:half]}\n...\n{text[-half:]}"
