"""Jobs that have the pool's name and are not known to it.

A submission that got no answer can leave one, and so can a cancellation that failed.
"""

from collections.abc import Container, Hashable


class Orphans:
    """The unknown jobs that queries have shown, and the failed calls that may have left some."""

    def __init__(self) -> None:
        self.unknown: dict[str, float] = {}  # by id, when each was first seen
        self._causes: dict[Hashable, float] = {}

    def suspect(self, cause: Hashable, until: float) -> None:
        """Only a query from after that time can tell whether it has left a job."""
        self._causes[cause] = until

    def need_a_query(self, heard_at: float) -> bool:
        return any(until > heard_at for until in self._causes.values())

    def forget_causes(self, heard_at: float) -> None:
        self._causes = {cause: until for cause, until in self._causes.items() if until > heard_at}

    def take(self, known: Container[str | None], sending_since: float) -> list[str] | None:
        """Their ids. None while a submission that could have made one has yet to return."""
        self.unknown = {job_id: at for job_id, at in self.unknown.items() if job_id not in known}
        if any(seen_at >= sending_since for seen_at in self.unknown.values()):
            return None
        ids, self.unknown = list(self.unknown), {}
        return ids

    @property
    def have_one_cause(self) -> bool:
        return len(self._causes) == 1
