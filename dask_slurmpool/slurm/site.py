"""What the pool asks of a site, and what a site answers."""

from collections.abc import Callable, Collection, Mapping
from typing import Protocol

from ..errors import SettingsError
from ..model.jobs import Grant, JobStatus, Progress, phase_of
from ..model.kinds import Kind
from ..model.ledger import Request
from ..model.offers import NodeClass


class Unavailable(Exception):
    """The site cannot do this now, and may later. It says nothing of any job."""


class Unconfirmed(Unavailable):
    """A submission got no answer, so the job may exist and may run."""


class Site(Protocol):
    """Any call may raise `Unavailable`. The pool makes one at a time, `survey` aside."""

    async def open(self, on_change: Callable[[], None]) -> None:
        """Raises `SettingsError` if the site is not there. `on_change` asks for a query soon."""

    async def survey(self, kind: Kind) -> tuple[NodeClass, ...]:
        """The nodes that the kind's jobs could get; none where the site does not tell."""

    async def submit(self, request: Request, lease: str) -> str:
        """Queue a job that lives as long as the shell text `lease` runs, and return its id.

        Raises `JobRefusedError` if asking again would not help.
        """

    async def query(self) -> Mapping[str, JobStatus]:
        """The pool's jobs and the user's `job_id`, as far as Slurm remembers them."""

    def progress(self, job_id: str) -> Progress:
        """What the site has heard of a job whose lease has not come yet."""
        return "unknown"

    async def describe(self, job_id: str) -> Grant: ...

    async def protect_lease(self, job_id: str) -> None:
        """The job's lease has come. Make sure that it outlives the driver's host."""
        return

    def failed_before_start(self, job_id: str) -> str:
        """The job got nodes, and ended without its lease. Returns what it printed, if known."""

    async def cancel(self, job_ids: Collection[str]) -> None: ...

    def script(self, request: Request, lease: str) -> str:
        """What `submit` would run, for people to read."""

    async def close(self) -> None:
        """Cancel every job of the pool, known or not."""


async def check_existing_job(site: Site, job_id: int | None) -> None:
    """A mistyped id must not be taken for a job that has ended, and new nodes paid for."""
    if job_id is None:
        return
    try:
        status = (await site.query()).get(str(job_id))
    except Unavailable:
        return  # the pool will ask again
    if status is None or phase_of(status.state) == "ended":
        found = f"is {status.state}" if status else "is no job of yours that Slurm knows"
        raise SettingsError(f"job_id={job_id} {found}. Give one that is running or queued.")
