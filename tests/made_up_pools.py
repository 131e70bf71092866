"""Snapshots of made-up pools, for the tests of what is drawn from them."""

import logging

from dask_slurmpool.model.kinds import Kind
from dask_slurmpool.model.ledger import Held, Ledger, Node, NodeKey, Request
from dask_slurmpool.model.sizes import Size
from dask_slurmpool.model.snapshot import Entry, KindStatus
from dask_slurmpool.ui.ledger import LedgerView

GIB = 2**30


def pool(fills, first="etl", reason="Resources", events=(), failure=None):
    """A node of 64 cores for each (workers of the first kind, workers of "train") in `fills`.

    One more job is pending. Each node has an hour and a half left.
    """
    kinds = [
        Kind(first, Size(1, 2 * GIB), 1, 2 * GIB, 1),
        Kind("train", Size(8, 32 * GIB, 1), 8, 32 * GIB, 1),
    ]
    ledger, capacity = Ledger(), Size(64, 256 * GIB, 4)
    for number, fill in enumerate(fills, 1):
        request, name = Request(kinds[0], 1, capacity), f"node{number:04}"
        asked = ledger.add_pending(request, 0)
        held = Held(asked.id, request, str(7000 + number), (name,), 7200, 5500)
        ledger.add_held(held, [Node(name, capacity, allocation=held.id)])
        for kind, workers in zip(kinds, fill, strict=True):
            booked = ledger.book(NodeKey(held.id, name), kind, workers, 0)
            ledger.move([worker.name for worker in booked], "running", 0)
    waiting = ledger.add_pending(Request(kinds[1], 1, capacity), 40)
    ledger.amend(waiting.id, job_id="9999", reason=reason, expected_start="14:30")
    holdings = ledger.holdings()

    def status(kind, queued):
        running = holdings.live(kind.name)
        return KindStatus(
            kind.size, running + queued, queued, 0, running, 0, False, failure=failure
        )

    return LedgerView(
        holdings.pending,
        holdings.held,
        holdings.nodes,
        now=100,
        kinds={first: status(kinds[0], 0), "train": status(kinds[1], 4)},
        node_seconds=9000,
        booked_node_seconds=6750,
        events=tuple(e if isinstance(e, Entry) else Entry(0, logging.INFO, e) for e in events),
    )
