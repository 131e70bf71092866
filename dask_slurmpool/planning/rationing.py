"""Want no more workers than the driver's process may hold connections for."""

import math
from collections.abc import Sequence
from dataclasses import replace

from .actions import Want
from .tunables import FILES_PER_NODE, FILES_PER_WORKER, OWN_FILES


def files_for(wanted: Sequence[Want]) -> int:
    return OWN_FILES + math.ceil(sum(_files_in_all(want) for want in wanted))


def ration(wanted: Sequence[Want], files: float) -> list[Want]:
    """The modest are served first, and what they leave is split among the rest. Each gets one."""
    if files_for(wanted) <= files:
        return list(wanted)
    # Until its offer is known, a kind gets no nodes, and its share could not be told.
    offered = sorted((want for want in wanted if want.offer), key=_files_in_all)
    left, cut = files - OWN_FILES, {}
    for served, want in enumerate(offered):
        share = max(1, int(left / (len(offered) - served) / _files_each(want)))
        cut[want.kind.name] = _cut(want, share)
        left -= _files_in_all(cut[want.kind.name])
    return [cut.get(want.kind.name, want) for want in wanted]


def _cut(want: Want, share: int) -> Want:
    return replace(
        want,
        least=min(want.least, share),
        worth=min(want.worth, share),
        most=min(want.most, share),
        keep=min(want.keep, share),
        ceiling=min(want.ceiling, share),
        rationed=want.most > share,
    )


def _files_in_all(want: Want) -> float:
    return max(want.most, want.keep) * _files_each(want)


def _files_each(want: Want) -> float:
    if want.offer is None or want.offer.guessed:
        return FILES_PER_WORKER
    return FILES_PER_WORKER + FILES_PER_NODE / max(1, want.offer.expected.holds(want.kind.size))
