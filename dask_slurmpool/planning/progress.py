"""Notice work that keeps being lost with its allocations, and never gets further.

Each loss counts against the tasks that must run again for it. A task's count goes back to zero when
a task that depends on it finishes for the first time, since that is net progress.
"""

from collections.abc import Collection, Hashable
from typing import NamedTuple

from ..errors import NoRoomError
from ..model.sizes import listed
from ..model.tunables import LOST_AT_WALLTIME, LOST_OTHERWISE


class Losses(NamedTuple):
    """How often one task's work has been lost since the last progress."""

    at_walltime: int = 0
    otherwise: int = 0

    def plus(self, at_walltime: bool) -> "Losses":
        return Losses(self.at_walltime + at_walltime, self.otherwise + (not at_walltime))

    @property
    def too_many(self) -> bool:
        return self.at_walltime / LOST_AT_WALLTIME + self.otherwise / LOST_OTHERWISE >= 1


def no_progress(
    keys: Collection[Hashable], losses: Losses, in_shuffle: bool, not_parked: str
) -> NoRoomError:
    """`not_parked` is why parking last failed, if it has."""
    if in_shuffle:
        cause = "A P2P shuffle starts again whenever one of its workers leaves."
        other = (
            ", or shuffle with tasks, whose results can be parked: in Dask's configuration, set "
            "`dataframe.shuffle.method` or `array.rechunk.method` to 'tasks'"
        )
    elif not_parked and losses.at_walltime:
        cause, other = f"Its results could not be parked: {not_parked}.", ", or fix that"
    else:
        cause, other = "The allocations ended before its results could be saved.", ""
    cure = (
        "Raise `walltime`"
        if losses.at_walltime
        else "Use a `queue` whose jobs are not preempted or cancelled"
    )
    return NoRoomError(
        f"The work of {listed(keys, 3)} was lost with {sum(losses)} allocations in a row, and "
        f"nothing that depends on it got further. {cause} {cure}{other}."
    )
