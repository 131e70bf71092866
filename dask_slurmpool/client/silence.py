"""`silence_logs`, for clusters that close in any order."""

import contextlib
import threading
from collections.abc import Hashable
from typing import Any

from distributed.utils import silence_logging_cmgr


class Silence:
    """Dask's own restores the levels that it found, and so undoes a later cluster's."""

    def __init__(self) -> None:
        self._levels: dict[Hashable, Any] = {}
        self._stack, self._lock = contextlib.ExitStack(), threading.Lock()

    def set(self, cluster: Hashable, level: Any) -> None:
        """The latest cluster's level holds. False takes this one's away."""
        with self._lock:
            self._levels.pop(cluster, None)
            self._levels |= {cluster: level} if level else {}
            self._stack.close()
            for latest in list(self._levels.values())[-1:]:
                for root in ("distributed", "bokeh"):
                    self._stack.enter_context(silence_logging_cmgr(latest, root))
