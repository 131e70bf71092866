"""Why a launch failed."""

from dataclasses import dataclass

from ..errors import SlurmPoolError


@dataclass(frozen=True)
class Fault:
    error: SlurmPoolError
    # Whether another node would most likely do no better.
    of_kind: bool = False
    # Whether the same node would certainly do no better.
    lasting: bool = False
