"""When an allocation's successor is asked for, and when its workers stop taking tasks."""

import math
from dataclasses import dataclass

from ..model.ledger import Held


@dataclass(frozen=True)
class Margins:
    """Times before the walltime ends. Those that the user has not set follow what was seen."""

    renew: float | None = None
    drain: float | None = None
    longest_task: float = 0
    queue_wait: float = 0

    def drain_at(self, held: Held) -> float:
        if held.request is None or math.isinf(held.walltime):
            return math.inf
        to_move_data = min(120, max(8, held.walltime / 50))
        margin = 1.5 * self.longest_task + to_move_data if self.drain is None else self.drain
        return held.ends_at - min(margin, held.walltime / 2)

    def renew_at(self, held: Held) -> float:
        drain_at = self.drain_at(held)
        if math.isinf(drain_at):
            return math.inf
        if self.renew is None:
            at = drain_at - max(10, min(held.walltime / 10, 900), 1.25 * self.queue_wait)
        else:
            at = min(drain_at, held.ends_at - self.renew)
        # However long the queue, an allocation is used for 40% of its walltime first.
        return max(at, held.ends_at - 0.6 * held.walltime)
