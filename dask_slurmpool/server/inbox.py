"""How others reach the reconciler: backends post events, and the API sets targets."""

import asyncio
import itertools
import threading
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from ..errors import SettingsError
from ..model.events import Event, Used
from ..model.kinds import Kind
from ..model.targets import Adapt, Target, Targets
from ..model.tunables import MOST_KINDS
from ..planning.sizing import targets_of_sizes


class Inbox:
    """Events on their way to the reconciler, and the only copy of the targets.

    Any thread may call its methods. `targets` is frozen, and is replaced as a whole.
    """

    def __init__(self) -> None:
        self.events: deque[Event] = deque()
        self.targets = Targets()
        self.woken = asyncio.Event()
        self.loop: asyncio.AbstractEventLoop | None = None
        self._lock = threading.Lock()
        self._ids = itertools.count(1)

    def post(self, event: Event) -> None:
        self.events.append(event)
        if not isinstance(event, Used):  # which can wait for the next round
            self.wake()

    def wake(self) -> None:
        if self.loop and not self.loop.is_closed() and not self.woken.is_set():
            self.loop.call_soon_threadsafe(self.woken.set)

    def add_kind(self, kind: Kind) -> None:
        with self._lock:
            kinds = self.targets.kinds
            if kind.name in kinds:
                raise SettingsError(f"There is a kind {kind.name!r} already. Choose another name.")
            if sum(other.base is None for other in kinds.values()) >= MOST_KINDS:
                raise SettingsError(f"A cluster can have {MOST_KINDS} kinds at most.")
            self._change({kind.name: self.targets.for_new_kinds}, kinds={**kinds, kind.name: kind})

    def add_size(self, kind: Kind) -> None:
        """Its target follows its base's."""
        with self._lock:
            self._change({}, kinds={**self.targets.kinds, kind.name: kind})

    def set_target(self, kind: str | None, workers: int | Adapt) -> int:
        with self._lock:
            target = Target(next(self._ids), workers)
            if kind is None:
                self._change(dict.fromkeys(self.targets.kinds, target), for_new_kinds=target)
            else:
                self._change({kind: target})
            return target.id

    def amend_target(self, target_id: int, to: Adapt | Callable[[str], int]) -> bool:
        """`to` is new bounds, or gives each kind a fixed number."""
        with self._lock:
            followers, for_new = self.targets.followers(target_id), self.targets.for_new_kinds
            if isinstance(to, Adapt):
                changed = [name for name in followers if self.targets.adapt(name) != to]
                self._change(dict.fromkeys(changed, Target(target_id, to)))
            else:
                fixed = {name: Target(next(self._ids), to(name)) for name in followers}
                for_new = Targets.for_new_kinds if for_new.id == target_id else for_new
                self._change(fixed, for_new_kinds=for_new)
            return bool(followers)

    def _change(self, by_kind: Mapping[str, Target], **more: Any) -> None:
        kinds, before = more.get("kinds", self.targets.kinds), self.targets.by_kind
        by_kind = {**before, **{name: its for name, its in by_kind.items() if not kinds[name].base}}
        by_kind |= targets_of_sizes(kinds, by_kind)
        self.targets = replace(self.targets, by_kind=by_kind, **more)
        self.wake()
