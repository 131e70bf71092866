"""What the pool asks of a site, and what a site answers."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Literal, Protocol

from ..planning.kinds import Kind
from ..planning.ledger import Node, Request
from ..planning.offers import NodeClass

# How far a job is known to have come: it has nodes; their prologs have run.
Progress = Literal["unknown", "granted", "ready"]


class Unavailable(Exception):
    """The site cannot do this now, and may later. It says nothing of any job."""


class Unconfirmed(Unavailable):
    """A submission got no answer, so the job may exist and may run."""


@dataclass(frozen=True)
class JobStatus:
    state: str  # Slurm's word
    time_left: float | None = None  # none where Slurm does not say
    nodes: frozenset[str] = frozenset()
    reason: str = ""
    expected_start: str = ""


@dataclass(frozen=True)
class Grant:
    """A running job. Each node's capacity is what Slurm granted, before our own needs."""

    nodes: tuple[Node, ...]
    walltime: float
    time_left: float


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

    def stillborn(self, job_id: str) -> str:
        """The job got nodes, and ended without its lease. Returns what it printed, if known."""

    async def cancel(self, job_ids: Collection[str]) -> None: ...

    def script(self, request: Request, lease: str) -> str:
        """What `submit` would run, for people to read."""

    async def close(self) -> None:
        """Cancel every job of the pool, known or not."""
