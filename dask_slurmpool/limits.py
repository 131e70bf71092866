"""This process's resource limits, as numbers that compare and divide."""

import math
import resource
from typing import NamedTuple


class Limit(NamedTuple):
    """One resource's limits. No limit is infinity."""

    soft: float
    hard: float


def limit_on(which: int) -> Limit:
    pair = resource.getrlimit(which)
    return Limit(*(math.inf if value == resource.RLIM_INFINITY else value for value in pair))
