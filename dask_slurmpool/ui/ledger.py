"""What `cluster.ledger` is: a snapshot that can show itself."""

import dataclasses

from ..model.snapshot import Snapshot
from . import html, text
from .view import view


class LedgerView(Snapshot):
    """A read-only snapshot of the pool. Print it, or display it in a notebook."""

    @classmethod
    def of(cls, snapshot: Snapshot) -> "LedgerView":
        return cls(*(getattr(snapshot, field.name) for field in dataclasses.fields(Snapshot)))

    def __str__(self) -> str:
        return text.render(view(self))

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return html.render(view(self))
