"""What the pool tells the user, and what it has cost them."""

import logging
import time
from collections import deque
from collections.abc import Hashable, Mapping

from ..model.kinds import Kind
from ..model.ledger import Holdings
from ..model.snapshot import Entry
from .accounts import Accounts

logger = logging.getLogger("dask_slurmpool")

_KEPT = 200
# The same warning is not given again this soon.
_REPEAT_SECONDS = 600


class Journal:
    """The latest messages, which also go to the log, and the node-seconds used."""

    def __init__(self) -> None:
        self.entries: deque[Entry] = deque(maxlen=_KEPT)
        self.node_seconds = self.booked_node_seconds = 0.0
        self.accounts = Accounts()
        self._warned_at: dict[Hashable, float] = {}
        self._metered_at = self._nodes = self._booked = 0.0

    def note(self, text: str, level: int = logging.INFO) -> None:
        self.entries.append(Entry(time.time(), level, text))
        logger.log(level, "%s", text)

    def warn(self, text: str, topic: Hashable = None) -> None:
        now, topic = time.monotonic(), topic or text
        if now - self._warned_at.get(topic, -_REPEAT_SECONDS) >= _REPEAT_SECONDS:
            if len(self._warned_at) > _KEPT:
                recent = now - _REPEAT_SECONDS
                self._warned_at = {key: at for key, at in self._warned_at.items() if at > recent}
            self._warned_at[topic] = now
            self.note(text, logging.WARNING)

    def meter(self, holdings: Holdings, kinds: Mapping[str, Kind], now: float) -> None:
        self.accounts.meter(holdings, kinds, now)
        self.node_seconds += self._nodes * (now - self._metered_at)
        self.booked_node_seconds += self._booked * (now - self._metered_at)
        self._metered_at, self._nodes = now, sum(node.portion for node in holdings.nodes)
        self._booked = sum(node.portion * node.share_booked for node in holdings.nodes)
