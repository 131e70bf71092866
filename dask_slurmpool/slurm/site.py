"""What the pool asks of a site, and what a site answers."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Protocol

from ..errors import SettingsError
from ..model.jobs import Grant, JobStatus, Prognosis, Progress, TimeLimits
from ..model.kinds import Kind
from ..model.ledger import Request
from ..model.offers import NodeClass
from ..model.sizes import Size


class Unavailable(Exception):
    """The site cannot do this now, and may later. It says nothing of any job."""

    prognosis: Prognosis = "transient"


class Unexpected(Unavailable):
    """A call to the site raised an error that nothing expects."""

    prognosis = "unknown"


class NotSubmitted(Exception):
    """Slurm, or a filter before it, did not take the job. The message has its words."""

    def __init__(self, words: str, prognosis: Prognosis) -> None:
        super().__init__(words)
        self.prognosis = prognosis


class Unconfirmed(Unavailable):
    """A submission got no answer, so the job may exist and may run."""


class Site(Protocol):
    """A way to reach Slurm. Any call may raise `Unavailable`, and several may run at once."""

    async def open(self, on_change: Callable[[], None]) -> None:
        """Raises `SettingsError` if the site is not there. `on_change` asks for a query soon."""

    async def survey(self, kind: Kind) -> tuple[NodeClass, ...]:
        """The nodes that the kind's jobs could get; none where the site does not tell."""

    async def vacancies(self, kind: Kind, names: Collection[str]) -> Sequence[Size]:
        """What is free of each of these nodes, where the site tells."""
        return ()

    async def submit(self, request: Request, lease: str) -> str:
        """Queue a job that lives as long as the shell text `lease` runs, and return its id.

        Raises `NotSubmitted` if Slurm objects to it.
        """

    async def query(self, job_ids: Collection[str]) -> Mapping[str, JobStatus]:
        """These jobs and any others with the pool's name, as far as Slurm remembers them."""

    def progress(self, job_id: str) -> Progress:
        """What the site has heard of a job whose lease has not come yet."""
        return "unknown"

    async def describe(self, job_id: str) -> Grant: ...

    async def time_limits(self, job_id: str) -> TimeLimits:
        return TimeLimits()

    async def protect_lease(self, job_id: str) -> None:
        """The job's lease has come. Make sure that it outlives the driver's host."""
        return

    def failed_before_start(self, job_id: str) -> str:
        """The job got nodes, and ended without its lease. Returns what it printed, if known."""

    async def cancel(self, job_ids: Collection[str]) -> None: ...

    def script(self, request: Request, lease: str) -> str:
        """What `submit` would run, for people to read."""

    async def cancel_all(self, job_ids: Collection[str]) -> None:
        """Cancel these jobs, and any others with the pool's name."""

    async def close(self) -> None:
        """Leave no process or connection behind, whether or not the jobs were cancelled."""


async def check_existing_job(site: Site, job_id: int | None) -> None:
    """A mistyped id must not be taken for a job that has ended, and new nodes paid for."""
    if job_id is None:
        return
    try:
        status = (await site.query([str(job_id)])).get(str(job_id))
    except Unavailable:
        return  # the pool will ask again
    if status is None or status.phase == "ended":
        found = f"is {status.state}" if status else "is no job of yours that Slurm knows"
        raise SettingsError(f"job_id={job_id} {found}. Give one that is running or queued.")
