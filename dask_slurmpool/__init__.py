"""A Dask cluster manager that packs containerized workers onto a pool of Slurm nodes."""

import dask_slurmpool_hook as _hook

from .client.connecting import connect
from .cluster import SLURMCluster, SlurmCluster
from .errors import (
    JobRefusedError,
    LaunchError,
    NoRoomError,
    OutOfMemoryError,
    SettingsError,
    SlurmPoolError,
)
from .settings.kinds import WorkerKind

__all__ = [
    "JobRefusedError",
    "LaunchError",
    "NoRoomError",
    "OutOfMemoryError",
    "SLURMCluster",
    "SettingsError",
    "SlurmCluster",
    "SlurmPoolError",
    "WorkerKind",
    "connect",
]

# Dask has done this already, unless the package is on the path without being installed.
_hook.install()
