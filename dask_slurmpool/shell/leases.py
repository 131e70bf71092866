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
    dropped: asyncio.Event

    def script(self) -> str: ...

    def end_in(self, seconds: float) -> None: ...

    def close(self) -> None: ...


class Leases(Protocol):
    """Hands out leases."""

    port: int

    def grant(self, on_drop: OnDrop, *, place: Place = None) -> HeldLease: ...


def outlasting_notice(lease: str) -> str:
    """Bash that holds a job's lease through Slurm's SIGTERM, and has it tell the server of that.

    Slurm signals only the shell. The job then lives on for `GraceTime` or `KillWait`.
    """
    return f"""\
trap '' USR1
trap 'kill -USR1 -- -$$' TERM
(trap '' TERM
{lease}) &
while wait $!; status=$?; kill -0 $! 2>/dev/null; do :; done
(exit $status)"""
