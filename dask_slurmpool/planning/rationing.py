"""Want no more workers than the driver's process may hold connections for."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from .actions import Want
from .tunables import FILES_PER_NODE, FILES_PER_WORKER, OWN_FILES


def shares(wanted: Sequence[Want], before: Mapping[str, int], files: float) -> dict[str, int]:
    """How many workers each kind may have. It keeps what it had `before`, and can always have one.

    Of the files that are left, the modest are served first and the rest split what they leave.
    """
    asked = {want.kind.name: _asked(want) for want in wanted}
    found = {name: min(number, max(1, before.get(name, 0))) for name, number in asked.items()}
    left = files - files_for(wanted, found)
    # Until its offer is known, a kind gets no nodes, and its share could not be told.
    growing = [w for w in wanted if w.offer and found[w.kind.name] < asked[w.kind.name]]
    growing.sort(key=lambda w: (asked[w.kind.name] - found[w.kind.name]) * _files_each(w))
    turns = [(want, len(growing) - served) for served, want in enumerate(growing)]
    for want, rivals in (*turns, *((want, 1) for want in growing)):  # then what rounding has left
        name, affordable = want.kind.name, left / rivals / _files_each(want)
        more = int(min(asked[name] - found[name], max(0, affordable)))
        found[name] += more
        left -= more * _files_each(want)
    return found


def files_for(wanted: Sequence[Want], workers: Mapping[str, int]) -> int:
    return OWN_FILES + math.ceil(sum(workers[w.kind.name] * _files_each(w) for w in wanted))


def ration(want: Want, share: int) -> Want:
    if want.offer is None or share == _asked(want):
        return want
    return replace(
        want,
        least=min(want.least, share),
        worth=min(want.worth, share),
        most=min(want.most, share),
        keep=min(want.keep, share),
        rationed=want.most > share,
    )


def _asked(want: Want) -> int:
    return int(min(max(want.most, want.keep), want.max_nodes * _per_node(want)))


def _files_each(want: Want) -> float:
    return FILES_PER_WORKER + FILES_PER_NODE / _per_node(want)


def _per_node(want: Want) -> float:
    if want.offer is None or want.offer.guessed:
        return math.inf
    return max(1, want.offer.expected.holds(want.kind.size))
