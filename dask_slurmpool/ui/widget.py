"""The live view in a notebook, with controls that scale and adapt each kind."""

import math
import threading
from collections.abc import Callable
from typing import Any, Protocol

from distributed.core import Status

from ..errors import SlurmPoolError
from ..model.snapshot import KindStatus, Snapshot
from ..model.tunables import MOST_WORKERS
from . import html
from .view import view

_OFFERED_MAXIMUM = 8


class Controlled(Protocol):
    """What the displays need of a cluster."""

    name: str
    status: Status

    @property
    def ledger(self) -> Snapshot: ...

    def scale(self, n: int, *, kind: str) -> Any: ...

    def adapt(self, *, kind: str, minimum: int, maximum: int) -> Any: ...


class Widget:
    """The notebook widget: the pool's view, under a row of controls for each kind."""

    def __init__(self, cluster: Controlled, head: Callable[[], str]) -> None:
        import ipywidgets

        self._ipywidgets, self._cluster, self._draw_head = ipywidgets, cluster, head
        # The header is separate so that its ssh line stays selected while the rest is redrawn.
        self._head, self._error, self._pool = (ipywidgets.HTML() for _ in range(3))
        self._controls = ipywidgets.VBox()
        # Controls come before the view, whose changing height would move them under the mouse.
        self.box = ipywidgets.VBox([self._head, self._controls, self._error, self._pool])
        self._lock = threading.Lock()

    def refresh(self) -> None:
        """Any thread may call this."""
        with self._lock:
            try:
                snapshot, rows = self._cluster.ledger, self._controls.children
            except SlurmPoolError as error:  # a server elsewhere is out of reach
                self._pool.value = html.fill("error.html", text=str(error))
                return
            self._head.value = self._draw_head()
            self._pool.value = html.render(view(snapshot))
            kinds = enumerate(snapshot.kinds.items())
            new = [(place, kind) for place, kind in kinds if not kind[1].base][len(rows) :]
            rows += tuple(self._row(place, name, status) for place, (name, status) in new)
            self._controls.children = rows if self._cluster.status == Status.running else ()

    def _row(self, place: int, kind: str, status: KindStatus) -> Any:
        widgets, cluster = self._ipywidgets, self._cluster

        def number(label: str, value: float, margin: str = "2px") -> Any:
            return widgets.BoundedIntText(
                value=int(value),
                max=MOST_WORKERS,
                description=label,
                style={"description_width": "initial"},
                layout={"width": "140px", "margin": margin},
            )

        def button(label: str, action: Callable[[], object]) -> Any:
            made = widgets.Button(description=label, layout={"width": "72px"})
            made.on_click(lambda _: self._run_action(action))
            return made

        limit = status.maximum if status.adaptive else math.inf
        workers = number("Workers", status.wanted)
        minimum = number("Minimum", status.minimum, "2px 2px 2px 28px")
        maximum = number(
            "Maximum", max(status.wanted, _OFFERED_MAXIMUM) if limit == math.inf else limit
        )
        label = html.fill("label.html", kind=kind, colour=html.colour(place))
        scale = button("Scale", lambda: cluster.scale(workers.value, kind=kind))
        adapt = button(
            "Adapt", lambda: cluster.adapt(kind=kind, minimum=minimum.value, maximum=maximum.value)
        )
        return widgets.HBox(
            [
                widgets.HTML(label, layout={"width": "120px"}),
                workers,
                scale,
                minimum,
                maximum,
                adapt,
            ],
            layout={"flex_flow": "row wrap", "align_items": "center"},
        )

    def _run_action(self, action: Callable[[], object]) -> None:
        """Show errors in the widget: ipywidgets would only write them to a hidden log."""
        try:
            action()
        except SlurmPoolError as error:
            self._error.value = html.fill("error.html", text=str(error))
        else:
            self._error.value = ""
