"""`wait_for_workers`: decide from each snapshot whether the wait is over, or can never be."""

import math
from collections.abc import Sequence

from ..errors import NoRoomError
from ..model.sizes import count
from ..model.snapshot import KindStatus, Snapshot
from ..model.tunables import GRACE


class Wait:
    """One wait for `number` workers, of one kind or of all."""

    def __init__(self, number: int, kind: str | None, timeout: float | None) -> None:
        self._number, self._kind, self._timeout = number, kind, timeout
        self.began: float | None = None
        self._too_few_since: float | None = None

    def is_over(self, snapshot: Snapshot) -> bool:
        """Raises if the wait cannot end well."""
        self.began = self.began or snapshot.now
        kinds = [kind for name, kind in snapshot.kinds.items() if self._kind in (None, name)]
        running = sum(kind.running for kind in kinds)
        # Workers that the user started by hand count too.
        others = snapshot.scheduler_workers - sum(k.running + k.starting + k.leaving for k in kinds)
        others = 0 if self._kind else max(0, others)
        if running + others >= self._number:
            return True
        reachable = others + sum(
            max(kind.running + kind.starting, kind.reachable if kind.blocked_by else kind.wanted)
            for kind in kinds
        )
        if reachable >= self._number:
            self._too_few_since = None
        else:
            self._fail_for_too_few(kinds, reachable, snapshot.now)
        if snapshot.now - self.began >= (self._timeout or math.inf):
            reasons = {pending.reason for pending in snapshot.pending} - {""}
            queue = f" Jobs are waiting for Slurm: {'; '.join(sorted(reasons))}." if reasons else ""
            raise TimeoutError(
                f"Only {running}/{self._number} workers arrived in {self._timeout:g} s.{queue}"
            )
        return False

    def _fail_for_too_few(self, kinds: Sequence[KindStatus], reachable: int, now: float) -> None:
        for kind in kinds:
            if (error := kind.blocked_by) and (kind.wanted or kind.adaptive):
                raise type(error)(*error.args)
        self._too_few_since = self._too_few_since or now
        if now - self._too_few_since >= GRACE:
            adaptive = all(kind.adaptive for kind in kinds)
            cure = (
                "Submit tasks first, or give adapt() a minimum"
                if adaptive
                else "Call scale() first"
            )
            raise NoRoomError(
                f"Waiting for {count(self._number, 'worker')} would never end: only {reachable} "
                f"are wanted. {cure}."
            )
