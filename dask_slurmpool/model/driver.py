"""What workers take over from the driver, as they would under sbatch."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import dask.config

THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_NO_LOADER = {"distributed": {"client": {"security-loader": None}}}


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
    modules: tuple[str, ...] = field(default=(), repr=False)  # the names of all it has imported

    def gives_the_same_workers(self, other: "Driver") -> bool:
        """Apart from what making a cluster changes, and from modules that are only preloaded."""
        return self._essence() == other._essence()

    def _essence(self) -> "Driver":
        return replace(
            self,
            # Importing joblib sets this, and a scheduler puts its scratch folder on the path.
            environment={**self.environment, "KMP_INIT_AT_FORK": ""},
            path=tuple(entry for entry in self.path if "dask-scratch-space" not in entry),
            config=dask.config.merge(self.config, _NO_LOADER),
            imports=(),
            modules=(),
        )
