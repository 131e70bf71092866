"""The displays of one cluster, from its start to its close."""

import asyncio
from collections.abc import Callable
from typing import Any

from distributed import Scheduler
from distributed.core import Status

from ..model.snapshot import Snapshot
from ..settings.cluster import Settings
from ..tasks import Tasks
from . import html
from .dashboard import Dashboard
from .links import Access
from .view import view
from .widget import Controlled, Widget

_REFRESH_SECONDS = 1


def pool_dashboard(
    scheduler: Scheduler, snapshot: Callable[[], Snapshot], settings: Settings
) -> Dashboard:
    prefix = settings.scheduler_options.get("http_prefix") or ""
    local_browser = settings.site is not None  # "local", or Slurm is elsewhere
    return Dashboard(scheduler, snapshot, prefix, local_browser)


class Displays:
    """Owns a cluster's dashboard link, HTML view and notebook widget."""

    def __init__(self, cluster: Controlled) -> None:
        self._cluster = cluster
        self._access: Callable[[], Access] = Access
        self._widget: Widget | None = None
        self._tasks = Tasks()

    def open(self, access: Callable[[], Access]) -> None:
        self._access = access
        self._tasks.start(self._refresh_regularly())

    async def close(self) -> None:
        await self._tasks.cancel()
        if self._widget:
            self._widget.refresh()

    @property
    def access(self) -> Access:
        return self._access()

    def html(self) -> str:
        return self._head() + html.render(view(self._cluster.ledger))

    def widget(self) -> Any:
        """The live view with its controls; none without ipywidgets."""
        if self._widget is None:
            try:
                self._widget = Widget(self._cluster, self._head)
            except ImportError:
                return None
        self._widget.refresh()
        return self._widget.box

    def _head(self) -> str:
        title, status = f"SlurmCluster {self._cluster.name}", self._cluster.status
        if status == Status.running:
            return html.head(title, self.access)
        return html.head(f"{title} ({status.name})", Access())

    async def _refresh_regularly(self) -> None:
        while True:
            await asyncio.sleep(_REFRESH_SECONDS)
            if self._widget:
                try:
                    drawn = asyncio.get_running_loop().run_in_executor(None, self._widget.refresh)
                except RuntimeError:  # Python is exiting, and starts no more threads
                    return
                await drawn
