"""What workers take over from the driver, as they would under sbatch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


@dataclass(frozen=True)
class Driver:
    """The driver's process, as it was when the user last set a target."""

    directory: str = "/"
    environment: Mapping[str, str] = field(default_factory=dict, repr=False)
    path: tuple[str, ...] = ()
    config: Mapping[str, Any] = field(default_factory=dict, repr=False)
    imports: tuple[str, ...] = ()
    # Those that bash has exported, such as `module`. No shell can set a variable of such a name.
    functions: Mapping[str, str] = field(default_factory=dict, repr=False)
    umask: int = 0o077
    limits: Mapping[str, float] = field(default_factory=dict)
