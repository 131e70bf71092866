"""A Dask cluster manager that packs containerized workers onto a pool of Slurm nodes."""

from .cluster import SLURMCluster, SlurmCluster
from .errors import JobRefusedError, LaunchError, NoRoomError, SettingsError, SlurmPoolError
from .settings.kinds import WorkerKind

__all__ = [
    "JobRefusedError",
    "LaunchError",
    "NoRoomError",
    "SLURMCluster",
    "SettingsError",
    "SlurmCluster",
    "SlurmPoolError",
    "WorkerKind",
    "connect",
]
