"""The "Pool" page of Dask's dashboard. It is plain HTML, so it is there without bokeh too."""

import asyncio
from collections.abc import Callable, Sequence

import dask.config
from distributed import Scheduler
from distributed.comm import get_address_host
from tornado import web

from ..model.snapshot import Snapshot
from . import html, links, metrics
from .report import Report
from .view import view


class Dashboard:
    """Adds the pool's page and metrics to the scheduler's HTTP server."""

    def __init__(
        self,
        scheduler: Scheduler,
        snapshot: Callable[[], Snapshot],
        prefix: str,
        local_browser: bool,
    ) -> None:
        server, application = scheduler.services["dashboard"], scheduler.http_application
        self._address = server.address, server.port, get_address_host(scheduler.address)
        self._prefix, self._local_browser = f"{prefix.strip('/')}/".lstrip("/"), local_browser
        pages = ["pool", "info"]
        if has_plots := bool(application.applications):
            from distributed.dashboard.scheduler import template_variables

            # Dask's own pages build their menu from this same list.
            pages = template_variables(scheduler)["pages"]
            pages.insert(1, "pool")
        self._first_page = "status" if has_plots else "pool"
        routes: list[tuple[str, type[web.RequestHandler], dict[str, object]]] = [
            (f"/{self._prefix}pool", _Page, {"snapshot": snapshot, "pages": pages})
        ]
        if metrics.DASKS_ROUTE in dask.config.get("distributed.scheduler.http.routes") and (
            handler := metrics.handler(snapshot)
        ):
            routes.append((f"/{self._prefix}metrics", handler, {"dask_server": scheduler}))
        application.add_handlers(".*", routes)

    @property
    def place(self) -> tuple[str, int, str, str]:
        """Its address and port, the host's name for others, and the first page."""
        return *self._address, self._prefix + self._first_page

    @property
    def access(self) -> links.Access:
        return links.access(*self.place, self._local_browser)


class _Page(web.RequestHandler):
    """Serves the Pool page."""

    def initialize(self, snapshot: Callable[[], Snapshot], pages: Sequence[str]) -> None:
        self._snapshot, self._pages = snapshot, pages

    async def get(self) -> None:
        # A snapshot is frozen, so a thread can render it without blocking the scheduler.
        self.write(await asyncio.to_thread(self._draw, self._snapshot()))

    def _draw(self, snapshot: Snapshot) -> str:
        return html.page(view(snapshot), self._pages, Report.of(snapshot).html())
