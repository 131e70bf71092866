"""After each round: how each kind stands, and who must be told that their wait cannot end."""

import math
from collections.abc import Mapping, Sequence

from ..errors import SlurmPoolError
from ..model.actions import Stuck
from ..model.ledger import Holdings
from ..model.sizes import count
from ..model.snapshot import KindStatus, Snapshot
from ..model.targets import Adapt, Observation, WorkerTargets
from ..model.tunables import LONG_WAIT, PATIENCE
from ..planning.targets import KindState
from ..settings.arguments import DASK_WORKER
from ..settings.cluster import Settings
from . import diagnostics
from .journal import Journal
from .state import Backends


class Outlook:
    def __init__(
        self,
        settings: Settings,
        kind_states: Mapping[str, KindState],
        journal: Journal,
        edges: Backends,
    ) -> None:
        self._settings, self._kind_states = settings, kind_states
        self._journal, self._work, self._files = journal, edges.work, edges.files
        self._lasting = diagnostics.Lasting()
        # For each kind that can get no more workers than it has, the reason.
        self.blocked: dict[str, SlurmPoolError] = {}
        # For each kind that the driver's open files hold back, its share and the reason.
        self.rationed: dict[str, tuple[int, SlurmPoolError]] = {}

    def review(
        self,
        holdings: Holdings,
        wanted: Sequence[WorkerTargets],
        seen: Observation,
        stuck: Sequence[Stuck],
        now: float,
    ) -> None:
        self._lasting.next_round()
        self.blocked = {}
        self._review_rations(wanted)
        for one in stuck:
            self._review_room(one, holdings, wanted, seen, now)
        for name, kind_state in self._kind_states.items():
            if kind_state.failures.failure:
                self.blocked[name] = kind_state.failures.failure
            elif kind_state.lapsed and self._lasting(("lapsed", name), now) >= PATIENCE:
                self.blocked[name] = diagnostics.lapsed(kind_state)
        coming = {w.kind.name for w in wanted if w.fill_up_to and w.kind.name not in self.blocked}
        for want in wanted:
            name = want.kind.name
            if not seen.demand[name].tasks or holdings.live(name) or name in coming:
                continue
            if error := self.blocked.get(name):
                self._work.fail(name, error, spare_general=bool(coming))
            elif not (coming and want is wanted[0]) and self._lasting(name, now) >= 2 * PATIENCE:
                self._journal.warn(
                    f"Tasks are waiting for kind {name!r}, which is to have no workers. "
                    "They will wait until you call scale() or adapt()."
                )
        if seen.unserved and not self._may_offer_more(holdings, coming):
            self._work.fail(
                None, diagnostics.unserved(seen.unserved, list(self._kind_states.values()))
            )
        self._explain_queue(holdings, now)

    def snapshot(self, holdings: Holdings, wanted: Sequence[WorkerTargets], now: float) -> Snapshot:
        journal = self._journal
        return Snapshot(
            holdings.pending,
            holdings.held,
            holdings.nodes,
            now,
            {want.kind.name: self._status(want, holdings) for want in wanted},
            journal.node_seconds,
            journal.booked_node_seconds,
            tuple(journal.entries),
        )

    def _review_rations(self, wanted: Sequence[WorkerTargets]) -> None:
        self.rationed = {}
        for want in (want for want in wanted if want.rationed):
            error = diagnostics.too_few_files(want, self._files.limit)
            self.rationed[want.kind.name] = want.fill_up_to, error
            self._journal.warn(str(error), topic=("open files", want.kind.name))

    def _review_room(
        self,
        stuck: Stuck,
        holdings: Holdings,
        wanted: Sequence[WorkerTargets],
        seen: Observation,
        now: float,
    ) -> None:
        name, settings = stuck.kind.name, self._settings
        unbounded = settings.max_nodes is None
        error: SlurmPoolError = diagnostics.no_room(
            stuck, holdings, settings.site == "local", unbounded
        )
        failures = self._kind_states[name].failures
        if failures.last and any(node.name in failures.avoided(now) for node in holdings.nodes):
            error = failures.last  # there is room, but workers cannot start in it
        if unbounded:
            self._journal.warn(str(error), topic="unbounded")
        if diagnostics.may_yet_make_room(holdings, wanted, seen.demand, name):
            return
        if self._lasting(("stuck", name), now) >= PATIENCE:
            self.blocked[name] = error
            if not isinstance(self._kind_states[name].wish, Adapt):
                self._journal.warn(str(error))

    def _may_offer_more(self, holdings: Holdings, coming: set[str]) -> bool:
        """A prologue or a command can give workers resources that show only once one has joined."""
        settings = self._settings
        opaque = settings.job_script_prologue or settings.worker_command != DASK_WORKER
        return bool(opaque) and any(not holdings.census[name, "running"] for name in coming)

    def _explain_queue(self, holdings: Holdings, now: float) -> None:
        for pending in holdings.pending:
            if (
                pending.reason
                and pending.idle_since is None
                and now - pending.asked_at >= LONG_WAIT
            ):
                start = pending.expected_start
                self._journal.warn(
                    f"{count(len(holdings.pending), 'job')} waiting for Slurm: {pending.reason}."
                    + (f" Job {pending.job_id} is expected to start at {start}." if start else ""),
                    topic=pending.reason,
                )
                return

    def _status(self, want: WorkerTargets, holdings: Holdings) -> KindStatus:
        kind, census = want.kind, holdings.census
        kind_state = self._kind_states[kind.name]
        adapt = kind_state.wish if isinstance(kind_state.wish, Adapt) else None
        # A shared minimum falls to the first kind.
        first = next(other for other in self._kind_states.values() if other.wish is kind_state.wish)
        return KindStatus(
            size=kind.size,
            wanted=want.fill_up_to if adapt else want.hard_max,  # type: ignore[arg-type]
            queued=max(0, want.provision_up_to - holdings.live(kind.name)),
            starting=census[kind.name, "starting"],
            running=census[kind.name, "running"],
            leaving=census[kind.name, "draining"] + census[kind.name, "stopping"],
            adaptive=adapt is not None,
            minimum=adapt.minimum.takes(kind) if adapt and first is kind_state else 0,
            maximum=adapt.maximum.buys(kind) if adapt else math.inf,
            failure=str(kind_state.failures.failure) if kind_state.failures.failure else None,
        )
