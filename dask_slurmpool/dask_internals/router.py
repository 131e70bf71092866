"""The parts that decide which worker a task goes to, behind one object."""

from collections.abc import Awaitable, Callable, Mapping

from distributed import Scheduler
from distributed.scheduler import WorkerState

from ..errors import SlurmPoolError
from ..model.events import Post
from ..model.kinds import Kind
from ..model.routes import Rerun, Routes
from ..model.snapshot import Snapshot
from . import optimizers
from .handlers import Handlers, Refresh
from .holds import Holds
from .placement import Placement
from .rerouting import Rerouting
from .reruns import Reruns


class Router:
    """Make it before any other plugin that reads a task's resources."""

    def __init__(
        self, scheduler: Scheduler, holds: Holds, post: Post, wake: Callable[[], None]
    ) -> None:
        self.rerouting = Rerouting(scheduler, holds, wake)
        self.reruns = Reruns(scheduler, holds, self.rerouting, post)
        self._scheduler, self._placement = scheduler, Placement(scheduler)
        self._handlers: Handlers | None = None
        optimizers.receive()

    def connect(
        self,
        next_round: Callable[[], Awaitable[Snapshot]],
        refresh: Refresh,
        plan_rerun: Callable[[str], Rerun | None],
    ) -> None:
        """Give it what only the reconciler can answer."""
        self._handlers = Handlers(self._scheduler, self._placement, next_round, refresh)
        self.reruns.plan = plan_rerun

    def set_routes(self, routes: Routes) -> None:
        before = self._placement.routes
        if routes.kinds is not before.kinds or routes.threads != before.threads:
            self.rerouting.set_kinds(routes.kinds)
        self._placement.set_routes(routes)

    def in_order(self, kinds: Mapping[str, Kind]) -> list[Kind]:
        """Tasks that name no kind fall to the first of these."""
        return sorted(kinds.values(), key=lambda kind: kind.name != self._placement.routes.default)

    def unreserved(self) -> set[WorkerState]:
        """The running workers that take tasks that name no kind."""
        return self._placement.workers_for(None)

    def awaits_worker(self, kind: str) -> bool:
        """Whether a `scatter` does."""
        return bool(self._handlers and self._handlers.awaits_worker(kind))

    def fail(self, kind: str | None, error: SlurmPoolError) -> None:
        if self._handlers and kind:
            self._handlers.fail(kind, error)
