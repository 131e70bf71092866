"""When a failed launch is tried again, when its node is avoided, and when its kind has failed."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import replace

from ..errors import SlurmPoolError
from ..model.failures import FailureTracker, Fault
from ..model.ledger import Node, Request
from ..model.state import KindState
from ..model.tunables import (
    AVOID_FOR,
    BAD_NODES,
    FIRST_PAUSE,
    LAUNCH_PAUSE,
    LAUNCH_TRIES,
    MOST_PAUSES,
    OUTAGE_PAUSE,
)


def backoff(attempt: int, soonest: float, slowest: float, jitter: float = 0) -> float:
    """Twice as long for each attempt. `jitter` is in [0, 1)."""
    return min(slowest, soonest * 2.0 ** min(attempt, 30)) * (1 + jitter / 4)


def after_join(tracker: FailureTracker, node: str) -> FailureTracker:
    if tracker.has_run and not tracker.pauses and node not in tracker.failures:
        return tracker
    return replace(tracker, has_run=True, pauses=0, failures=_without(tracker.failures, node))


def with_backoff(tracker: FailureTracker, node: str, now: float, seconds: float) -> FailureTracker:
    return replace(tracker, backoff_until=_until(tracker.backoff_until, node, now, seconds))


def after_fault(
    state: KindState, fault: Fault, node: str, nodes: Iterable[Node], now: float
) -> FailureTracker:
    """A launch has failed on `node`. `nodes` are all that the pool holds."""
    tracker = replace(state.failures, last=fault.error)
    if fault.outage:
        return with_backoff(state.failures, node, now, OUTAGE_PAUSE)
    if now < tracker.paused_until:
        return with_backoff(tracker, node, now, tracker.paused_until - now)
    failures = tracker.failures.get(node, 0)
    if node not in tracker.in_backoff(now):  # workers that fail together count once
        failures += 1
        tracker = with_backoff(tracker, node, now, LAUNCH_PAUSE * failures)
    if fault.retryable and failures < LAUNCH_TRIES:
        return replace(tracker, failures={**tracker.failures, node: failures})
    tracker = replace(
        tracker,
        failures=_without(tracker.failures, node),
        avoided_until=_until(tracker.avoided_until, node, now, AVOID_FOR),
    )
    others = [other.census for other in nodes if other.name != node]
    good = sum(bool(census[state.kind.name, "running"]) for census in others)
    trying = any(census[state.kind.name, "starting"] for census in others)
    alone = fault.of_kind and not good and not trying
    if not alone and len(tracker.avoided(now)) <= max(BAD_NODES, good):
        return tracker
    if fault.of_kind and not fault.retryable:
        return failed(tracker, fault.error)
    return paused_or_failed(tracker, fault.error, now)


def after_refusal(
    tracker: FailureTracker, request: Request, error: SlurmPoolError, now: float
) -> FailureTracker:
    if tracker.last and request.exclude & tracker.avoided_until.keys():
        # Most likely no node is left but those where the launch failed.
        return paused_or_failed(tracker, tracker.last, now)
    return failed(tracker, error)


def paused_or_failed(tracker: FailureTracker, error: SlurmPoolError, now: float) -> FailureTracker:
    """No node works. If one has before, that may be an outage, so all get another try later."""
    if now < tracker.paused_until:
        return tracker
    if not tracker.has_run or tracker.pauses >= MOST_PAUSES:
        return failed(tracker, error)
    until = now + backoff(tracker.pauses, FIRST_PAUSE, AVOID_FOR)
    avoided = dict.fromkeys(tracker.avoided(now), until)
    return replace(
        tracker, last=error, pauses=tracker.pauses + 1, paused_until=until, avoided_until=avoided
    )


def reconsidered(tracker: FailureTracker, held: Container[str]) -> FailureTracker:
    """After a new target, avoided nodes that are paid for anyway get another try."""
    avoided = {node: end for node, end in tracker.avoided_until.items() if node not in held}
    return replace(tracker, avoided_until=avoided)


def failed(tracker: FailureTracker, error: SlurmPoolError) -> FailureTracker:
    return replace(tracker, error=tracker.error or error)


def _without(failures: Mapping[str, int], node: str) -> dict[str, int]:
    return {name: number for name, number in failures.items() if name != node}


def _until(ends: Mapping[str, float], node: str, now: float, seconds: float) -> dict[str, float]:
    current = {name: end for name, end in ends.items() if end > now}
    return current | {node: max(current.get(node, 0), now + seconds)}
