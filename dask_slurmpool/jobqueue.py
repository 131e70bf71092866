"""dask-jobqueue's classes, imported without their effect on Ctrl-C.

Importing them replaces the SIGINT handler with `sys.exit()`. An interrupted script would then
report success, and an import outside the main thread would fail.
"""

import signal
from typing import Any, NoReturn

import distributed  # noqa: F401  First, so that only dask-jobqueue is imported below.

from .errors import SettingsError

_set_handler = signal.signal
signal.signal = lambda number, handler: None  # type: ignore[assignment]
try:
    from dask_jobqueue.slurm import SLURMCluster, SLURMJob
finally:
    signal.signal = _set_handler

__all__ = ["JobQueueBase", "SLURMJob"]

_NO_SPECS = (
    "cannot apply: the pool makes its own jobs. For workers of another size use add_kind; "
    "to see what runs, cluster.ledger or job_script()."
)


class _NoSuchPart(SettingsError, AttributeError):
    """A refusal that `hasattr` and `inspect.getmembers` take for a missing attribute."""


def _refused(name: str) -> Any:
    def refuse(self: object, value: Any = ...) -> None:
        if value is not None:  # SpecCluster's constructor assigns None
            raise _NoSuchPart(f"{name} {_NO_SPECS}")

    return property(refuse, refuse)


class JobQueueBase(SLURMCluster):  # type: ignore[misc]
    """dask-jobqueue's cluster, in which the parts that stand for single jobs are refused."""

    # For a subclass: the section of `jobqueue` to read, unless its `job_cls` names one.
    config_name: str | None = None
    job_cls: Any = SLURMJob

    new_spec = _refused("new_spec")
    _dummy_job = _refused("_dummy_job")
    _job_kwargs = _refused("_job_kwargs")

    def new_worker_spec(self) -> NoReturn:
        raise SettingsError(f"new_worker_spec {_NO_SPECS}")

    def scale_down(self, workers: Any) -> None:
        raise SettingsError(
            "scale_down cannot apply: the pool chooses which workers go. Use scale."
        )

    def _refuse_overrides(self) -> None:
        """dask-jobqueue calls these for each job, and the pool never would."""
        for name in ("new_worker_spec", "_new_worker_name", "_get_worker_security"):
            if getattr(type(self), name, None) is not getattr(JobQueueBase, name, None):
                raise SettingsError(f"{type(self).__name__}.{name} {_NO_SPECS}")
