"""Failures that waiting cannot fix.

Each holds only its message, so that it survives the pickling between scheduler and client.
"""

import difflib
from collections.abc import Iterable
from typing import Any

from distributed import KilledWorker


class SlurmPoolError(Exception):
    """The base of every error that this package raises."""


class SettingsError(SlurmPoolError, ValueError):
    """An argument or a setting is wrong."""


class JobRefusedError(SlurmPoolError):
    """Slurm will never run the job that a kind needs."""


class LaunchError(SlurmPoolError):
    """Workers of a kind cannot be started on the nodes that Slurm grants."""


class NoRoomError(SlurmPoolError):
    """The workers or tasks waited for fit nowhere that the pool may use."""


class OutOfMemoryError(SlurmPoolError, KilledWorker):
    """A task needs more memory than its worker may grow to. It also has Dask's attributes."""

    def __init__(self, task: Any, last_worker: Any, allowed_failures: int, text: str) -> None:
        Exception.__init__(self, task, last_worker, allowed_failures, text)

    def __str__(self) -> str:
        return str(self.args[-1])


def nearest(word: object, known: Iterable[str]) -> str:
    """A sentence, with a leading space, that suggests what `word` was meant to be; or nothing."""
    matches = difflib.get_close_matches(str(word), list(known), n=1)
    return f" Did you mean {matches[0]!r}?" if matches else ""
