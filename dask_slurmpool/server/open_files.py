"""The server's limit on open files. At it, Dask's scheduler spins and nothing can be started."""

import contextlib
import resource
import threading

import psutil

from ..limits import limit_on

_FILES = resource.RLIMIT_NOFILE


class OpenFiles:
    """One pool's part of the limit, which it shares with the user and with other pools."""

    _lock = threading.Lock()  # each pool has its own thread
    _claimed = 0  # by all pools
    _added = 0  # to the soft limit

    def __init__(self) -> None:
        self._own = 0
        self._users = max(0, psutil.Process().num_fds() - OpenFiles._claimed)

    @property
    def limit(self) -> float:
        return limit_on(_FILES).hard

    @property
    def available(self) -> float:
        """What this pool may claim."""
        return self.limit - self._users - (OpenFiles._claimed - self._own)

    def claim(self, files: int) -> None:
        """The soft limit rises by as many, so that the user keeps what it allowed."""
        with OpenFiles._lock:
            OpenFiles._claimed += files - self._own
            self._own = files
            if (more := OpenFiles._claimed - OpenFiles._added) > 0:
                OpenFiles._added += more
                _raise_soft_limit(more)


def _raise_soft_limit(more: int) -> None:
    soft, hard = limit_on(_FILES)
    if soft < hard:
        with contextlib.suppress(ValueError):  # macOS has a limit that it does not tell here
            resource.setrlimit(_FILES, (int(min(soft + more, hard)), resource.getrlimit(_FILES)[1]))
