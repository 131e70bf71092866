"""The Slurm job that a group of workers would have had under dask-jobqueue."""

from dataclasses import dataclass


@dataclass(frozen=True)
class GroupJob:
    """What the user's directives say of one group's job, beyond its size."""
