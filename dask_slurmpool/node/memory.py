"""Keep each worker within its memory, in place of the Nanny's monitor.

A worker that goes past its limit is stopped with SIGSTOP while the server is asked for more. With
a loan it carries on. Without one it is killed, if need be after it has handed over its results.
"""

import signal
import time
from collections.abc import Callable
from typing import Literal

import dask.config
from dask.utils import format_bytes

from .process import ForkedProcess, ProcessHandle
from .usage import Meter, ProcessTree

# A loan is asked for with this much to spare, and is cut back once less has long been enough.
_HEADROOM = 1.25
_REPAY_SECONDS = 1
_ASK_AGAIN_SECONDS = 5
# A worker that was refused gets this long to halt its tasks, and then to hand over its results.
# Meanwhile it may grow by this part of its limit, since a call into C cannot be halted.
_HALT_SECONDS, _HAND_OVER_SECONDS = 5, 120
_OVERSHOOT = 0.5


class MemoryGuard:
    """Measures one worker, borrows memory for it, and kills it when there is no more."""

    def __init__(
        self, report: Callable[..., None], note: Callable[[str], None], stop: Callable[[], None]
    ) -> None:
        """`stop` keeps the worker from being started again."""
        self.meter = Meter()
        self._report, self._note, self._stop = report, note, stop
        self._process: ForkedProcess | None = None
        self._run: tuple[ProcessHandle, ProcessTree] | None = None
        self._state: Literal["running", "asking", "refused"] = "running"
        self._since = self._needed_at = 0.0
        self._limit = self._loan = self._need = 0  # with no limit, it is only measured
        self._dasks_limit = 0
        self._floor = 0  # the limit that it pauses by, if it was stuck under Dask's
        self._terminate = dask.config.get("distributed.worker.memory.terminate") or 1

    def watch(self, process: ForkedProcess) -> None:
        self._process = process

    def enforce(self, limit: int, dasks_limit: int) -> None:
        self._limit, self._dasks_limit = limit, dasks_limit

    def tree(self) -> ProcessTree | None:
        """That of the worker's current process."""
        handle = self._process.process if self._process else None
        if handle is None or handle.pid is None:
            return None
        if self._run is None or self._run[0] is not handle:
            if self._run:  # those that had left its process group
                self._run[1].signal(signal.SIGKILL)
            self._run, self._state, self._floor = (handle, ProcessTree(handle.pid)), "running", 0
        return self._run[1]

    def check(self) -> None:
        if not (tree := self.tree()):
            return
        assert self._process
        assert self._run
        handle, allowed, now = self._run[0], self._limit + self._loan, time.monotonic()
        most = self._need + _OVERSHOOT * self._limit if self._state == "refused" else allowed
        used = tree.memory(most * self._terminate or float("inf"))
        self.meter.sample(used, self._process.is_busy())
        if not (self._limit and handle.started.done()) or handle.stop_requested:
            return
        need = int(used / self._terminate)
        if self._state == "refused":
            seconds = _HAND_OVER_SECONDS if handle.halted else _HALT_SECONDS
            if need > most or now - self._since > seconds:
                self._kill()
        elif self._state == "asking":
            if now - self._since > _ASK_AGAIN_SECONDS:
                self._ask()
        elif (need := max(need, handle.stuck.limit if handle.stuck else self._floor)) > allowed:
            self._need = need
            tree.signal(signal.SIGSTOP)
            self._ask()
        else:
            self._set_floor(handle, tree)
            self._repay(need, now)

    def answer(self, loan: int, hand_over: bool) -> None:
        """The server has set the loan. If that is too small, the worker ends."""
        self._loan, self._needed_at = loan, time.monotonic()
        if not (tree := self.tree()) or self._state != "asking":
            return
        assert self._process
        assert self._run
        if self._limit + loan >= self._need:
            self._state = "running"
            tree.signal(signal.SIGCONT)
            return
        self._note(
            f"The worker and its tasks' processes exceeded {self._terminate:.0%} memory budget, "
            f"of {format_bytes(self._limit + loan)}."
        )
        self._state, self._since = "refused", time.monotonic()
        if not hand_over:
            self._kill()
            return
        handle = self._run[0]
        handle.over_memory, handle.on_exit = True, self._stop
        tree.offer_to_oom_killer()
        self._process.tell("halt")
        handle.send(signal.SIGCONT)  # its descendants stay stopped

    def before_stop(self) -> None:
        if tree := self.tree():
            self.meter.cpu_seconds += tree.new_cpu_seconds()
            if self._state == "asking":  # or it could not close
                tree.signal(signal.SIGCONT)

    def take_meter(self) -> Meter:
        if tree := self.tree():
            self.meter.cpu_seconds += tree.new_cpu_seconds()
        taken, self.meter = self.meter, Meter(self.meter)
        return taken

    def close(self) -> None:
        if self._run:
            self._run[1].signal(signal.SIGKILL)

    def _ask(self) -> None:
        assert self._process
        assert self._run
        self._state, self._since = "asking", time.monotonic()
        stuck, running = self._run[0].stuck, self._process.running_tasks()
        self._report(
            "borrow",
            least=self._need - self._limit,
            most=int(self._need * _HEADROOM) - self._limit,
            tasks=running or (stuck.tasks if stuck else []),
            stuck=stuck is not None and not running,
        )

    def _kill(self) -> None:
        assert self._run
        handle, tree = self._run
        self.meter.cpu_seconds += tree.new_cpu_seconds()
        handle.over_memory = True
        tree.signal(signal.SIGKILL)

    def _set_floor(self, handle: ProcessHandle, tree: ProcessTree) -> None:
        """Raise the worker's limit for pausing, and lower it again once it could do without."""
        assert self._process
        before = self._floor
        if handle.stuck:
            self._floor, handle.stuck = handle.stuck.limit, None
        elif self._floor:
            pause = dask.config.get("distributed.worker.memory.pause")
            self._floor *= tree.own_rss * _HEADROOM > pause * self._dasks_limit
        if self._floor != before:
            self._process.tell("pause by", self._floor or self._dasks_limit)

    def _repay(self, need: int, now: float) -> None:
        enough = 0 if need <= self._limit else int(need * _HEADROOM) - self._limit
        if enough * _HEADROOM >= self._loan:
            self._needed_at = now
        elif now - self._needed_at >= _REPAY_SECONDS:
            self._loan = enough
            self._report("repay", loan=enough)
