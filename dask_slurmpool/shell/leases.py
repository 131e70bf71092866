"""What sites and agents need of leases. `server/leases.py` has the real thing."""

import asyncio
from collections.abc import Callable
from typing import Protocol

from ..model.ledger import NodeKey

# Is given the node, and whether it fell silent rather than hung up.
OnDrop = Callable[[str, bool], None]
# Where a lease is held: on the nodes of that allocation, on that node, or on none of the pool's.
Place = int | NodeKey | None


class HeldLease(Protocol):
    """A small program that runs until the server ends it or is gone."""

    taken: asyncio.Event
    route: str

    def script(self) -> str: ...

    def end_in(self, seconds: float) -> None: ...

    def close(self) -> None: ...


class Leases(Protocol):
    """Hands out leases."""

    port: int

    def grant(self, on_drop: OnDrop, *, place: Place = None) -> HeldLease: ...
