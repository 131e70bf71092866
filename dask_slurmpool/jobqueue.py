"""dask-jobqueue, imported without its effect on Ctrl-C.

Importing it replaces the SIGINT handler with `sys.exit()`. An interrupted script would then report
success, and an import outside the main thread would fail.
"""

import signal

import distributed  # noqa: F401  First, so that only dask-jobqueue is imported below.

_set_handler = signal.signal
signal.signal = lambda number, handler: None  # type: ignore[assignment]
try:
    from dask_jobqueue import JobQueueCluster
finally:
    signal.signal = _set_handler

__all__ = ["JobQueueCluster"]
