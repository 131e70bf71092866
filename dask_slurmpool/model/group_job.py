"""The Slurm job that a group of workers would have had under dask-jobqueue."""

from dataclasses import dataclass, field

Variables = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class JobStart:
    """What directives say of the shell that runs the prologue and then the agent."""

    chdir: str | None = None  # relative to the driver's directory
    export_all: bool = True  # whether it gets the driver's variables
    exported: Variables = field(default=(), repr=False)  # those that --export names
    login: bool = False
    limits: tuple[str, ...] | None = None  # the driver's that it gets, as `ulimit` options
    variables: Variables = ()  # the job's, where there is a prologue to read and change them


@dataclass(frozen=True)
class GroupJob:
    """What the user's directives say of one group's job, beyond its size."""

    name: str = "dask-worker"
    ntasks: int = 1  # the ranks that `srun` or `mpirun` starts
    # The pool's own options that directives stand for, which `job_directives_skip` must not drop.
    stated: frozenset[str] = frozenset()
    variables: Variables = ()  # those that sbatch would set
    output: str | None = None  # sbatch's file name patterns
    error: str | None = None
    append: bool = False
