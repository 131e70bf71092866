"""Do once, before the first fork, what every worker would otherwise do for itself."""

import contextlib
import gc
import importlib
import importlib.util
import os
import sys
import traceback
from typing import NoReturn

from . import entropy, finder
from .boot import UNUSABLE
from .protocol import AgentConfig

# Modules that a worker imports as it starts or runs its first task.
_WORKER_IMPORTS = (
    "concurrent.futures.thread",
    "distributed.counter",
    "distributed.protocol.numpy",
    "encodings.idna",
    "numpy.random",
    "tornado.platform.asyncio",
)
# Each worker and Nanny would search the whole path for these again, on a shared file system.
_OFTEN_MISSING = ("crick", "gilknocker")
# libgomp reads these as it is loaded. It would bind the agent to one CPU, and have every worker
# place its threads among all of the agent's CPUs. Without them, threads stay on their worker's.
_BINDING_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
_during_imports = contextlib.ExitStack()  # open from `configure` to the end of `import_all`


class StartsThreads(Exception):
    """Importing this module left a thread running, which makes forking unsafe."""


def exit_unusable(reason: str) -> NoReturn:
    """End the agent for a reason that a retry cannot fix."""
    print(reason, file=sys.stderr, flush=True)
    os._exit(UNUSABLE)


def configure(config: AgentConfig) -> None:
    """Apply the driver's import path and Dask settings."""
    gc.disable()  # imports leave little to collect; `freeze` turns it on again
    os.environ.pop("DASKSLURMPOOL_KEYS", None)  # srun and the local site pass on every variable
    _keep_unbound(config["cores"])
    own = [entry for entry in sys.path if entry and entry not in config["path"]]
    sys.path[:] = [os.getcwd(), *config["path"], *own]  # noqa: PTH109
    _during_imports.enter_context(finder.few_calls(config["expected_modules"]))
    try:
        import dask.config

        dask.config.update(dask.config.config, config["config"])
        set_here = {k: v for k, v in os.environ.items() if config["inherited"].get(k) != v}
        dask.config.update(dask.config.config, dask.config.collect_env(set_here))
        _during_imports.enter_context(entropy.tracking_generators())
        import distributed
    except ImportError as error:
        exit_unusable(f"{sys.executable} cannot run Dask: {error}. Install `distributed` there.")
    if distributed.__version__.split(".")[:2] != config["distributed"].split(".")[:2]:
        exit_unusable(
            f"{sys.executable} has distributed {distributed.__version__}, but the client has "
            f"{config['distributed']}. Use a `python` or an `image` with that version."
        )


def import_all(config: AgentConfig) -> None:
    import dask.config
    from distributed.versions import get_versions

    for name in (*_WORKER_IMPORTS, *dask.config.get("distributed.worker.http.routes")):
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    for name in _OFTEN_MISSING:
        if importlib.util.find_spec(name) is None:
            sys.modules[name] = None  # type: ignore[assignment]
    threads = _threads()
    # The user's own come first, since they may set what a library reads as it is imported.
    libraries = filter(_is_installed, config["libraries"])
    for name in (*config["optional_imports"], *config["imports"], *libraries):
        try:
            importlib.import_module(name)
        except (Exception, SystemExit):
            if name in config["imports"]:
                exit_unusable(f"{traceback.format_exc()}`imports` names {name!r}, which failed.")
        if _threads() > threads and _threads_after_a_fork() > threads:
            raise StartsThreads(name)
    get_versions()
    _during_imports.close()


def freeze() -> None:
    """Keep the collector from touching, and so copying, the pages that workers share."""
    gc.freeze()
    gc.enable()


def _keep_unbound(cores: int) -> None:
    """Until the imports are done, keep them from binding this process to some of its CPUs."""
    hidden = {name: os.environ.pop(name) for name in _BINDING_VARIABLES if name in os.environ}
    _during_imports.callback(os.environ.update, hidden)
    if hasattr(os, "sched_getaffinity"):
        if hidden and len(os.sched_getaffinity(0)) < cores:
            # A local driver, or a start-up file, was bound first. The cgroup still limits this.
            os.sched_setaffinity(0, range(os.cpu_count() or cores))
        _during_imports.callback(os.sched_setaffinity, 0, os.sched_getaffinity(0))


def _is_installed(name: str) -> bool:
    """A module of the user's own may have a library's name."""
    spec = importlib.util.find_spec(name.partition(".")[0])
    return bool(spec and spec.origin and finder.is_installed(spec.origin))


def _threads() -> int:
    import psutil

    return len({thread.id for thread in psutil.Process().threads()} - finder.helpers)


def _threads_after_a_fork() -> int:
    """Libraries that can be forked, such as OpenBLAS, stop their threads for it."""
    if (pid := os.fork()) == 0:
        os._exit(0)
    os.waitpid(pid, 0)
    return _threads()
