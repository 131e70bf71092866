"""`wait_for_workers`: one wait, a round at a time."""

import asyncio
import math
from collections.abc import Callable

from ..model.tunables import PATIENCE
from ..server import diagnostics
from ..server.reconciler import Reconciler


class Wait:
    def __init__(
        self,
        pool: Reconciler,
        number: int,
        kind: str | None,
        timeout: float | None,
        all_running: Callable[[], int],
    ) -> None:
        self._pool, self._number, self._kind = pool, number, kind
        self._timeout, self._all_running = timeout, all_running
        self._began: float | None = None
        self._lasting = diagnostics.Lasting()

    async def is_over(self) -> bool:
        """Look once, after the loop's next round. Raises if the wait cannot end well."""
        pool, clock = self._pool, asyncio.get_running_loop().time
        first, self._began = self._began is None, self._began or clock()
        await pool.next_round(at_once=first)
        kinds = {n: k for n, k in pool.snapshot.kinds.items() if self._kind in (None, n)}
        running = sum(kind.running for kind in kinds.values())
        # Workers that the user started by hand count too.
        others = self._all_running() - sum(k.running + k.leaving for k in kinds.values())
        others = 0 if self._kind else max(0, others)
        if running + others >= self._number:
            return True
        blocked = {name: error for name, error in pool.outlook.blocked.items() if name in kinds}
        coming = {name: 0 if name in blocked else kind.wanted for name, kind in kinds.items()}
        for name in pool.outlook.rationed.keys() & kinds.keys() - blocked.keys():
            coming[name], blocked[name] = pool.outlook.rationed[name]
        within_reach = others + sum(
            max(kind.running + kind.starting, coming[name]) for name, kind in kinds.items()
        )
        self._lasting.next_round()
        if within_reach < self._number:
            for name, error in blocked.items():
                if kinds[name].wanted or kinds[name].adaptive:
                    raise type(error)(*error.args)
            if self._lasting("too few", clock()) >= PATIENCE:
                adaptive = all(kind.adaptive for kind in kinds.values())
                raise diagnostics.too_few(self._number, within_reach, adaptive)
        if clock() - self._began >= (self._timeout or math.inf):
            reasons = {pending.reason for pending in pool.snapshot.pending} - {""}
            queue = f" Jobs are waiting for Slurm: {'; '.join(sorted(reasons))}." if reasons else ""
            raise TimeoutError(
                f"Only {running}/{self._number} workers arrived in {self._timeout:g} s.{queue}"
            )
        return False
