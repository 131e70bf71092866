"""What is written to a new agent's input: its variables, its source and its configuration."""

import functools
import shlex
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from importlib import resources
from typing import Any

import dask.config
import distributed

from .. import node as node_package
from ..model.driver import Driver
from ..model.kinds import Kind, Software
from ..model.ledger import Node, Worker
from ..node.protocol import AgentConfig, Booking, JobConfig, OutputFile, encode
from ..settings.arguments import DASK_WORKER
from ..settings.cluster import Settings
from ..slurm.options import gres
from . import job_start
from .script import is_drivers_python, start_up_variables

# Each imports only those before it.
_MODULES = (
    "boot lease protocol entropy finder warm preload tls keys hardware job network forking "
    "pressure worker process usage memory outdated reporting supervisor agent"
)
# Workers' defaults that differ from Dask's.
_DEFAULTS = {
    "distributed": {
        # A stopped driver reads nothing, and after this long a worker gives it up.
        "comm": {"timeouts": {"tcp": "1h"}},
        # At Dask's 20 ms, measuring the event loop is most of what an idle worker does.
        "admin": {"tick": {"interval": "250ms"}},
    }
}


def agent_input(
    settings: Settings,
    software: Software,
    driver: Driver,
    node: Node,
    keys: dict[str, Any] | None,
    threaded: Collection[str],
    libraries: Sequence[str],
) -> bytes:
    """`threaded` are modules that have been seen to start threads. `libraries` are a guess."""
    driver = job_start.inherited(driver, software.start)
    functions = {} if software.image else driver.functions
    variables = {
        "python": "{}.{}".format(*sys.version_info),
        "defaults": {**start_up_variables(software, driver), **functions},
        "env": dict(software.env),
    }
    command = None
    if settings.worker_command != DASK_WORKER:
        command = [*shlex.split(settings.worker_command), *settings.worker_args.words]
    options = {"death_timeout": settings.death_timeout or None, "interface": settings.interface}
    unsafe = {name.partition(".")[0] for name in threaded}
    config = AgentConfig(
        distributed=distributed.__version__,
        config=dask.config.merge(_DEFAULTS, driver.config),
        inherited={k: v for k, v in driver.environment.items() if k.startswith("DASK_")},
        path=list(driver.path) if is_drivers_python(software) else [],
        imports=[name for name in software.imports if name not in threaded],
        optional_imports=[] if command else [n for n in driver.imports if n not in threaded],
        libraries=[] if command else [n for n in libraries if n.partition(".")[0] not in unsafe],
        late_imports=[name for name in software.imports if name in threaded],
        expected_modules=list(driver.modules),
        keys=keys,
        plain_within_host=not _asks_for_encryption(settings),
        key_directory=settings.shared_temp_directory,
        cores=int(node.capacity.cores),
        whole_node=node.whole,
        gpu_ids=list(node.gpu_ids),
        output_limit=2**20 if settings.log_directory else 2**14,
        nanny=settings.nanny,
        command=command,
        options={k: v for k, v in options.items() if v} | settings.worker_args.options,
    )
    return encode(variables) + encode({"modules": _sources(), "config": config})


def bookings(
    settings: Settings,
    kind: Kind,
    node: Node,
    workers: Sequence[Worker],
    files: Callable[[], list[OutputFile]],
) -> Iterator[Booking]:
    """Workers that start together form groups, in order. The last may be only part of one."""
    srun = [f"--nodelist={node.name}"]
    if kind.size.gpus:  # a step does not inherit those that came with --exclusive
        srun.append(f"--gres={gres(int(node.capacity.gpus), None)}")
    for first in range(0, len(workers), kind.group):
        group = workers[first : first + kind.group]
        cores = sorted({core for worker in group for core in worker.cores})
        gpus = sorted({gpu for worker in group for gpu in worker.gpus})
        for worker in group:
            job = JobConfig(
                variables={} if kind.software.start.variables else dict(kind.job.variables),
                srun=None if settings.site == "local" else srun,
                ntasks=kind.job.ntasks,
                cores=cores,
                gpus=gpus,
                files=files(),
            )
            yield Booking(
                name=worker.name,
                threads=kind.threads,
                memory=kind.memory_limit,
                allowed=kind.memory_allowed,
                resources=kind.resources,
                cores=list(worker.cores),
                gpus=list(worker.gpus),
                shares_gpu=0 < kind.size.gpus < 1,
                job=job,
            )


def _asks_for_encryption(settings: Settings) -> bool:
    """Whoever names TLS may have a rule to meet, and gets it on every connection."""
    options = settings.scheduler_options
    return bool(
        options.get("security", settings.security) or options.get("protocol", settings.protocol)
    )


@functools.cache
def _sources() -> dict[str, str]:
    folder = resources.files(node_package)
    return {name: (folder / f"{name}.py").read_text("utf-8") for name in _MODULES.split()}
