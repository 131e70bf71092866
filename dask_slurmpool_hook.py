"""Lets the driver's child processes connect with `Client(scheduler_address)`.

Dask imports this module whenever it is itself imported, as a `dask.sizeof` entry point: it has no
other hook at import time. So this module is outside the package, and must stay small and safe.
Dask's own variable for the security loader would instead break every `Client` in a child process
whose Python lacks this package.
"""

import os

# Set while a pool is open. Dask would read a name that starts with DASK_ as a setting.
MARKER = "DASKSLURMPOOL_KEYS"
SETTING = "distributed.client.security-loader"
LOADER = "dask_slurmpool.client.connecting.load"

# The user's own loader, which ours calls for every address that is not a pool's.
fallback: str | None = None


def install(_sizeof: object = None) -> None:
    """Make our security loader Dask's, if this process or an ancestor has a pool open."""
    global fallback
    if not os.environ.get(MARKER):
        return
    import dask.config  # not at the top: importing Dask looks this function up

    if (current := dask.config.get(SETTING, None)) != LOADER:
        fallback = current
        dask.config.set({SETTING: LOADER})
