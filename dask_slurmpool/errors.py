"""Failures that waiting cannot fix.

Each holds only its message, so that it survives the pickling between scheduler and client.
"""

import difflib
from collections.abc import Iterable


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


def nearest(word: object, known: Iterable[str]) -> str:
    """A sentence, with a leading space, that suggests what `word` was meant to be; or nothing."""
    matches = difflib.get_close_matches(str(word), list(known), n=1)
    return f" Did you mean {matches[0]!r}?" if matches else ""
