"""When a failed launch is tried again, when its node is avoided, and when its kind has failed."""

from collections import Counter
from dataclasses import dataclass, field

from ..errors import SlurmPoolError
from ..model.failures import Fault
from ..model.tunables import AVOID_FOR, BAD_NODES, LAUNCH_PAUSE, LAUNCH_TRIES


@dataclass
class FailureTracker:
    """One kind's troubles."""

    failure: SlurmPoolError | None = None
    last: SlurmPoolError | None = None
    _strikes: Counter[str] = field(default_factory=Counter)
    _resting_until: dict[str, float] = field(default_factory=dict)
    _avoided_until: dict[str, float] = field(default_factory=dict)

    def avoided(self, now: float) -> frozenset[str]:
        return _current(self._avoided_until, now)

    def resting(self, now: float) -> frozenset[str]:
        return _current(self._resting_until, now)

    def rest(self, node: str, until: float) -> None:
        self._resting_until[node] = until

    def succeeded(self, node: str) -> None:
        self._strikes.pop(node, None)

    def record(
        self, fault: Fault, node: str, now: float, good: int, trying: int, luck: float
    ) -> None:
        """`good` other nodes run the kind, `trying` are starting it, and `luck` is in [0, 1)."""
        self.last = fault.error
        if node not in self.resting(now):  # workers that fail together are one strike
            self._strikes[node] += 1
            self.rest(node, now + LAUNCH_PAUSE * self._strikes[node] * (1 + luck / 2))
        if fault.lasting or self._strikes[node] >= LAUNCH_TRIES:
            del self._strikes[node]
            self._avoided_until[node] = now + AVOID_FOR
            alone = fault.of_kind and not good and not trying
            if alone or len(self.avoided(now)) > max(BAD_NODES, good):
                self.failure = self.failure or fault.error


def backoff(attempt: int, soonest: float, slowest: float, luck: float) -> float:
    return min(slowest, soonest * 2.0 ** min(attempt, 30)) * (1 + luck / 4)


def _current(until: dict[str, float], now: float) -> frozenset[str]:
    for node in [node for node, end in until.items() if end <= now]:
        del until[node]
    return frozenset(until)
