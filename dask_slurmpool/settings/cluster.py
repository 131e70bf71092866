"""The settings of one cluster, checked against each other."""

import dataclasses
import math
import os
import secrets
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import dask.config
from distributed.deploy.utils import nprocesses_nthreads

from ..errors import SettingsError
from ..model.group_job import JobStart
from ..model.kinds import Kind, Software
from ..model.sizes import Amount, digits
from ..model.tunables import MOST_NODES
from . import directives, group_job, group_size, rest_options, scheduler, values, worker_args
from .arguments import DASK_WORKER, Arguments, collect_arguments
from .group_size import Directives, Group
from .kinds import WorkerKind, as_worker_kind, is_remote
from .sbatch_options import use_of
from .worker_args import WorkerArgs

_INHERITED = ("image", "binds", "python", "imports", "queue")
# `worker_extra_args` that repeat an argument.
_AS_ARGUMENTS = ("nanny", "local_directory", "interface", "protocol")
_NO_IMAGE = "`binds` are mounts for an image, but no `image` is given."


@dataclass(frozen=True, repr=False)
class Settings(Arguments):
    """A cluster's settings, checked against each other. It builds the kinds of worker."""

    pool_name: str = ""  # the name of each of its jobs, and of no other
    slurm_cluster: str | None = None
    worker_args: WorkerArgs = dataclasses.field(default_factory=WorkerArgs)

    @classmethod
    def read(cls, given: Mapping[str, Any], config_name: str | None = None) -> "Settings":
        return cls.of(collect_arguments(given, config_name), given)

    @classmethod
    def of(cls, arguments: Arguments, given: Mapping[str, Any]) -> "Settings":
        """`given` are those of the `arguments` that came from no file."""
        fields = dict(vars(arguments))
        options = fields["job_extra_directives"] = dict(fields["job_extra_directives"])
        fields["job_name"] = options.pop("job-name", None) or fields["job_name"]
        if "nodes" in options:
            nodes = values.read("--nodes", options.pop("nodes"), values.whole(1, MOST_NODES))
            fields["nodes_per_allocation"] = nodes
            if nodes > 1 and (group_size.count(options, "ntasks") or 1) > 1:
                raise SettingsError(
                    "--ntasks cannot apply with --nodes: a group's ranks all run on its own node. "
                    "Remove --nodes, or give `nodes_per_allocation` instead."
                )
        strict = fields["worker_command"] == DASK_WORKER
        args = values.read(
            "worker_extra_args",
            fields["worker_extra_args"],
            lambda words: worker_args.parse(words, strict),
        )
        fields |= {name: args.options.pop(name) for name in _AS_ARGUMENTS if name in args.options}
        if fields["site"] == "local":
            fields |= {"max_nodes": 1, "nodes_per_allocation": 1, "exclusive": True}
        settings = cls(
            **fields,
            pool_name=unique_name(fields["job_name"]),
            slurm_cluster=options.pop("clusters", None),
            worker_args=args,
        )
        settings._check()
        if (
            given.get("binds") is not None
            and settings._has_binds()
            and not settings.image
            and not settings.kinds
        ):
            raise SettingsError(_NO_IMAGE)
        return settings

    @property
    def on_this_host(self) -> bool:
        """Whether the driver can be assumed to share the nodes' file system."""
        return self.site in (None, "local")

    @property
    def over_rest(self) -> bool:
        return (self.site or "").lower().startswith("http")

    def command(self, name: str) -> tuple[str, ...]:
        return self.commands.get(name, (name,))

    def first_kinds(self) -> list[Kind]:
        kinds = [self.kind(name, description) for name, description in self.kinds.items()]
        if self.cores and self.memory:
            return [self._group_kind(self.cores, self.memory), *kinds]
        if self.cores or self.memory or not kinds:
            raise SettingsError(
                "You must specify how much cores and memory per job you want to use, for example "
                f"SlurmCluster(cores={self.cores or 8}, memory='24GB'); or give `kinds`."
            )
        return kinds

    def kind(self, name: Any, description: Any, group: Group | None = None) -> Kind:
        """Without a `group`, each worker is a group of its own."""
        name = values.read("A kind's name", name, values.word)
        own = as_worker_kind(name, description)
        inherited = {
            field: getattr(self, field)
            for field in (*_INHERITED, "gpus", "threads")
            if getattr(own, field) is None
        }
        full = dataclasses.replace(own, **inherited, env={**self.env, **(own.env or {})})
        memory_limit, threads = int(full.memory), full.threads or full.cores
        if (limit := self.worker_args.memory_limit) not in (None, "auto"):
            memory_limit = values.read("--memory-limit", limit, values.memory)
        threads = self.worker_args.threads or threads
        group = group or Group(1, full.cores, max(int(full.memory), memory_limit))
        options = group_size.without_tres(self._options(name, full))
        source = group_job.for_allocations(options)
        if self.over_rest:
            try:
                rest_options.job_fields(source)
            except ValueError as error:
                raise SettingsError(f"job_extra_directives: {error}") from None
        tasks = group_size.ntasks(options, group)
        gpus, gpu_type, options = _gpus(name, own, full, options, tasks, group.workers)
        sized = group_size.work_out(options, group, tasks, gpus)
        job = group_job.describe(options, sized, self.job_name, self.log_directory)
        on_slurm = self.site != "local"
        # A prologue may read the job's variables, so kinds that differ in them share no agent.
        reads = on_slurm and (self.job_script_prologue or "SLURM_" in (self.local_directory or ""))
        start = group_job.start(options, job.variables if reads else ())
        configured = dask.config.get("distributed.worker.resources", None) or {}
        return Kind(
            name=name,
            size=sized.worker,
            cores=full.cores,
            memory_limit=memory_limit,
            threads=threads,
            group=group.workers,
            gpu_type=gpu_type if gpus and on_slurm else None,
            source=tuple(sorted(source.items())) if on_slurm else (),
            exclusive=True if "exclusive" in options and not options["exclusive"] else None,
            job=job,
            software=self._software(full, max(1, full.cores // threads), gpus > 0, start),
            extra_resources=configured | self.worker_args.resources,
            max_memory=own.most_memory(self.max_memory),
            reserved=own.reserved,
        )

    def _group_kind(self, cores: int, memory: int) -> Kind:
        workers = self.processes or nprocesses_nthreads(cores)[0]
        cpus, skip = self.job_cpu or cores, self.job_directives_skip
        group = Group(
            workers,
            cpus,
            self.job_mem or memory,
            from_jobqueue=True,
            one_task=not directives.is_skipped("ntasks", "1", skip),
            per_task=not directives.is_skipped("cpus-per-task", str(cpus), skip),
            # As in dask-jobqueue, cores that do not divide evenly are left unused.
            unused=cores % workers if cores > workers and not self.job_cpu else 0,
        )
        worker = {"cores": max(1, cores // workers), "memory": memory // workers}
        if self.max_memory is not None:
            most = values.read("max_memory", self.max_memory, values.memory)
            # `memory` is the group's here, and the same figure for both turns growing off.
            worker["max_memory"] = worker["memory"] if most == memory else most
        return self.kind("default", worker, group)

    def _options(self, name: str, kind: WorkerKind) -> dict[str, str | None]:
        own = kind.job_extra_directives
        extra = dict(self.job_extra_directives) if own is None else directives.parse(own)
        for option in (option for option in extra if use_of(option) == "pool"):
            raise SettingsError(f"Kind {name!r}: give --{option} to the cluster, not to one kind.")
        if kind.queue not in (None, self.queue) and own is None:
            extra.pop("partition", None)
        defaults = {"partition": kind.queue, "account": self.account, "time": self.walltime}
        return {
            option: value
            for option, value in defaults.items()
            if value and not directives.is_skipped(option, value, self.job_directives_skip)
        } | extra

    def _software(
        self, kind: Any, library_threads: int, uses_gpus: bool, start: JobStart
    ) -> Software:
        if kind.image and self.on_this_host and not is_remote(kind.image):
            if not os.access(kind.image, os.R_OK):
                raise SettingsError(
                    f"image={kind.image!r} does not exist or cannot be read. Give the path of a "
                    "SIF file or a folder, or a URL such as 'docker://...'."
                )
        elif kind.binds and not kind.image and not self._has_binds():
            raise SettingsError(_NO_IMAGE)
        return Software(
            image=kind.image,
            binds=kind.binds or () if kind.image else (),
            python=kind.python or (),
            env=tuple(sorted(kind.env.items())),
            imports=kind.imports or (),
            library_threads=library_threads,
            uses_gpus=uses_gpus,
            start=start,
        )

    def _has_binds(self) -> bool:
        return self.binds is not None and bool(values.read("binds", self.binds, values.items))

    def _check(self) -> None:
        scheduler.check(self.scheduler_options, self.scheduler_cls)
        rest = self.over_rest
        conflicts = {
            "--clusters must name one Slurm cluster.": "," in (self.slurm_cluster or ""),
            "job_id cannot apply with site='local'.": self.job_id and self.site == "local",
            "launcher='srun' needs Slurm's commands, which slurmrestd lacks. Use 'ssh'.": (
                rest and self.launcher == "srun"
            ),
            "submit='salloc' cannot apply at a remote site or with --clusters. Use 'sbatch'.": (
                self.submit == "salloc" and (self.slurm_cluster or not self.on_this_host)
            ),
            "--clusters cannot be sent to slurmrestd. Give the URL of that cluster's own.": (
                rest and self.slurm_cluster
            ),
            "With slurmrestd no Slurm command is run, so `commands` can name only apptainer.": (
                rest and self.commands.keys() - {"apptainer"}
            ),
            "server='job' needs Slurm's commands. Use server='login'.": (
                self.server == "job" and (rest or self.site == "local")
            ),
            "server='driver' ends with the driver, so shutdown_on_close=False cannot apply.": (
                self.server == "driver" and not self.shutdown_on_close
            ),
            "token applies only where `site` is the URL of slurmrestd.": self.token and not rest,
            "Name no kind 'default' when `cores` and `memory` are given: they define it.": (
                self.cores and "default" in self.kinds
            ),
        }
        for message, applies in conflicts.items():
            if applies:
                raise SettingsError(message)
        if self.site is None and not shutil.which(program := self.command("squeue")[0]):
            raise SettingsError(
                f"Slurm's commands are not on this host: {program!r} was not found. Pass "
                "site='ssh://user@login' or the URL of slurmrestd to reach Slurm elsewhere, or "
                "site='local' to use this machine as the only node."
            )
        if self.log_directory:
            try:
                Path(self.log_directory).mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise SettingsError(f"log_directory cannot be made: {error}") from None


def unique_name(job_name: str) -> str:
    # Slurm's name filters split at commas.
    return f"{job_name.replace(',', '_')}-{secrets.token_hex(4)}"


def _gpus(
    name: str, own: WorkerKind, full: WorkerKind, options: Directives, tasks: int, workers: int
) -> tuple[Amount, str | None, Directives]:
    """Each worker's GPUs, their type, and the directives that still apply.

    A kind's GPU settings override the cluster's. At one level, `gpus` and directives must agree.
    """
    asked, own_directives = group_size.gpus(options, tasks), own.job_extra_directives is not None
    gpus = group_size.share(Fraction(full.gpus or 0))
    if own.gpus is not None and not own_directives:
        options = group_size.for_own_gpus(options, gpus)
    elif asked:
        each, stated = (
            group_size.share(asked.number, workers),
            own.gpus if own_directives else full.gpus,
        )
        # Directives cannot ask for part of a device.
        if stated is not None and math.ceil(gpus * workers) != asked.number:
            raise SettingsError(
                f"Kind {name!r}: gpus={digits(gpus)}, but job_extra_directives come to "
                f"{digits(each)} for each worker. Leave one of them out."
            )
        gpus = each if stated is None else gpus
    return gpus, asked.type if asked else None, options
