"""What the pool shows and decides by, of results that wait on disk."""

from typing import NamedTuple


class Parked(NamedTuple):
    """The results and scattered values that are on disk, whether or not a worker has a copy."""

    results: int = 0
    bytes: int = 0
    folder: str | None = None  # none until it is first needed


class Disk(NamedTuple):
    """The file system of the folder, in bytes."""

    size: int
    free: int
    parked: int  # by all of the user's pools, in the same place


class Owner(NamedTuple):
    """The process that a folder of parked results belongs to."""

    host: str  # differs wherever process ids do
    pid: int
