"""What each worker uses, together with every process that its tasks have started.

A check reads one small file for each process. Pages that processes share count once, which takes a
walk of their page tables, so that is done only when it may matter.
"""

import contextlib
import math
import os
import time
from collections.abc import Iterable, Mapping
from pathlib import Path

import psutil

_LOADAVG = Path("/proc/loadavg")  # ends with the last process id that was given out
# Shared pages are counted again after this long, and for at most these parts of the time. The
# workers of an agent divide the first two between them.
_RECOUNT_SECONDS = 5
_ROUTINE_SHARE, _CHANGED_SHARE, _URGENT_SHARE = 1 / 200, 1 / 20, 1 / 4
# A worker's use is reported this often at first, and later after each sixtieth of its agent's age.
_REPORT_SOONEST, _REPORT_SLOWEST = 0.5, 10


class ProcessTree:
    """One worker's process and its descendants."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.processes: dict[int, psutil.Process] = {}
        self.among = 1  # workers of the same agent
        self.own_rss = 0  # the figure that Dask spills and pauses by
        self._memory = self._shared = 0
        self._counted: frozenset[int] = frozenset()
        self._counted_at, self._count_took = -math.inf, 0.0
        self._cpu_seconds = 0.0
        self.add(pid)

    def add(self, pid: int) -> None:
        with contextlib.suppress(psutil.Error):
            self.processes[pid] = psutil.Process(pid)

    def memory(self, limit: float) -> int:
        """Bytes. A figure above `limit` has just been counted exactly."""
        resident = self._resident()
        age, changed = time.monotonic() - self._counted_at, self._counted != self.processes.keys()
        estimate = resident if changed else resident - self._shared
        cost = self._count_took * self.among
        if estimate > limit:
            due = age * _URGENT_SHARE >= self._count_took
        elif changed or (len(self.processes) > 1 and resident > limit):  # they may be copying pages
            due = age * _CHANGED_SHARE >= cost
        else:
            due = age >= _RECOUNT_SECONDS and age * _ROUTINE_SHARE >= cost
        if due:
            self._count_exactly(limit)
        elif not changed:
            self._memory = max(0, estimate)
        return self._memory if due else int(min(self._memory, limit))

    def new_cpu_seconds(self) -> float:
        """Since the last call. A parent's figures include the children that it has waited for."""
        total = 0.0
        for process in self.processes.values():
            with contextlib.suppress(psutil.Error):
                total += sum(process.cpu_times()[:4])
        before, self._cpu_seconds = self._cpu_seconds, total
        return max(0, total - before)

    def signal(self, number: int) -> None:
        for process in self.processes.values():
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)

    def offer_to_oom_killer(self) -> None:
        """If the job does run out of memory, the kernel then spares the other workers."""
        for pid in self.processes:
            with contextlib.suppress(OSError):
                Path(f"/proc/{pid}/oom_score_adj").write_text("1000")

    def _resident(self) -> int:
        total = 0
        for pid, process in list(self.processes.items()):
            try:
                total += (rss := process.memory_info().rss)
            except psutil.Error:
                del self.processes[pid]
            else:
                self.own_rss = rss if pid == self.pid else self.own_rss
        return total

    def _count_exactly(self, limit: float) -> None:
        began = time.thread_time()
        self._memory, self._shared = self._proportional()
        if len(self.processes) > 1 and self._memory > limit:
            # Pages count too often if a process that shares them execs or exits meanwhile.
            self._memory, self._shared = min((self._memory, self._shared), self._proportional())
        self._counted, self._counted_at = frozenset(self.processes), time.monotonic()
        self._count_took = time.thread_time() - began

    def _proportional(self) -> tuple[int, int]:
        """Memory with each page divided among its users, and how much more is resident."""
        total = shared = 0
        for process in self.processes.values():
            with contextlib.suppress(psutil.Error):
                try:
                    info = process.memory_full_info()
                    rss, own = info.rss, getattr(info, "pss", info.uss)
                except psutil.AccessDenied:
                    rss = own = process.memory_info().rss
                total, shared = total + own, shared + rss - own
        return total, shared


class Descendants:
    """Finds the worker that each new process of the node belongs to, in one scan for all."""

    def __init__(self) -> None:
        self._seen: set[int] = set()
        self._last_pid = b""

    def update(self, trees: Mapping[int, ProcessTree]) -> None:
        """`trees` are by their workers' process ids."""
        for one in trees.values():
            one.among = len(trees)
        with contextlib.suppress(OSError):
            before, self._last_pid = self._last_pid, _LOADAVG.read_bytes().split()[-1]
            if before == self._last_pid:
                return
        present = set(psutil.pids())
        new, self._seen = present - self._seen - trees.keys(), present
        owners = {pid: tree for tree in trees.values() for pid in tree.processes} if new else {}
        for pid in new:
            if tree := _owner(pid, owners, new):
                tree.add(pid)


def _owner(pid: int, owners: Mapping[int, ProcessTree], new: set[int]) -> ProcessTree | None:
    """By its ancestors, or else by its process group, which outlasts a parent."""
    with contextlib.suppress(OSError, psutil.Error):
        for _ in new:  # ids can be reused, so parents could form a circle
            if tree := owners.get(os.getpgid(pid)) or owners.get(pid := psutil.Process(pid).ppid()):
                return tree
            if pid not in new:
                break
    return None


class Meter:
    """Adds up one worker's use between two reports."""

    def __init__(self, last: "Meter | None" = None) -> None:
        """The time since the `last` meter's final sample belongs to this one's first."""
        self.cpu_seconds = self.byte_seconds = self.busy_seconds = 0.0
        self.peak_memory = 0
        self._since = time.monotonic()
        self._sampled_at: float = last._sampled_at if last else self._since

    def sample(self, memory: int, busy: bool) -> None:
        before, self._sampled_at = self._sampled_at, time.monotonic()
        self.byte_seconds += memory * (self._sampled_at - before)
        self.busy_seconds += busy * (self._sampled_at - before)
        self.peak_memory = max(self.peak_memory, memory)

    @property
    def cores(self) -> float:
        return self.cpu_seconds / max(_REPORT_SOONEST, time.monotonic() - self._since)


def totals(meters: Iterable[Meter]) -> dict[str, float]:
    meters = list(meters)
    return {
        "cpu_seconds": sum(meter.cpu_seconds for meter in meters),
        "byte_seconds": sum(meter.byte_seconds for meter in meters),
        "busy_seconds": sum(meter.busy_seconds for meter in meters),
        "peak_memory": max(meter.peak_memory for meter in meters),
        "peak_cores": max(meter.cores for meter in meters),
    }


def report_interval(age: float) -> float:
    return min(_REPORT_SLOWEST, max(_REPORT_SOONEST, age / 60))
