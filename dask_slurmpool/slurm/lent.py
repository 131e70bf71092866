"""The check of `job_id`, the allocation that the user has already."""

from ..errors import SettingsError
from . import states
from .site import Site, Unavailable


async def check(site: Site, job_id: int | None) -> None:
    """A mistyped id must not be taken for a job that has ended, and new nodes paid for."""
    if job_id is None:
        return
    try:
        status = (await site.query()).get(str(job_id))
    except Unavailable:
        return  # the pool will ask again
    if status is None or states.phase(status.state) == "ended":
        found = f"is {status.state}" if status else "is no job of yours that Slurm knows"
        raise SettingsError(f"job_id={job_id} {found}. Give one that is running or queued.")
