"""Every option of sbatch from Slurm 20.11 to 26.05, and what the pool does with it."""

from typing import Literal, NamedTuple

Use = Literal[
    "allocation",  # passed on with each of the pool's jobs
    "pool",  # holds for the whole cluster
    "size",  # booked for each group
    "workers",  # applied where workers start
    "always",  # the pool's jobs are like that anyway
    "refused",
]


class Option(NamedTuple):
    """One option of sbatch."""

    name: str
    letter: str
    argument: Literal["required", "optional", "none"]
    use: Use
    why: str  # it is refused


# "name/l=" has a short form and takes an argument; with "?" the argument is optional.
_USES: dict[Use, str] = {
    "allocation": """
        account/A= acctg-freq= bb= bbf= begin/b= cluster-constraint= comment=
        consolidate-segments constraint/C= context= contiguous core-spec/S= cores-per-socket=
        cpu-freq= deadline= delay-boot= dependency/d= distribution/m= exclude/x= extra=
        extra-node-info/B= gres-flags= hint= hold/H kill-on-invalid-dep= licenses/L= mail-type=
        mail-user= mcs-label= network= nice? no-kill/k? nodefile/F= nodelist/w= ntasks-per-core=
        ntasks-per-socket= oversubscribe/s partition/p= power= prefer= priority= profile= qos/q=
        reboot reservation= resources= resv-ports? segment= sockets-per-node= spread-job
        spread-segments stepmgr switches= thread-spec= threads-per-core= time/t= time-min= tmp=
        use-min-nodes verbose/v wait-all-nodes= wckey=
    """,
    "pool": "clusters/M= job-name/J= nodes/N=",
    "size": """
        cpus-per-gpu= cpus-per-task/c= exclusive? gpus/G= gpus-per-node= gpus-per-socket=
        gpus-per-task= gres= mem= mem-per-cpu= mem-per-gpu= mincpus= ntasks/n= ntasks-per-node=
        overcommit/O tres-per-task=
    """,
    "workers": "chdir/D= error/e= export= get-user-env? open-mode= output/o= propagate?",
    "always": "ignore-pbs no-requeue parsable",
}
_REFUSED = {
    "array/a=": "use `scale` for more workers",
    "autocomplete= help/h test-only usage version/V": "it submits no job",
    "batch=": "workers run on every node of a job; use --constraint",
    "container= container-id= container-type=": "use `image`",
    "export-file=": "use --export or `env`",
    "external no-shell wrap=": "the pool runs its own command in each job",
    "gid= uid=": "workers run as the user who logs in",
    "gpu-bind= mem-bind= tres-bind=": "the pool binds workers and their ranks itself",
    "gpu-freq=": "Slurm sets it for a step, and workers may start outside any",
    "input/i=": "workers have no standard input",
    "mem-update=": "the ledger books the memory that a job starts with",
    "ntasks-per-gpu= ntasks-per-tres=": "give --ntasks and --gpus",
    "oom-kill-step?": "a node's workers share one step, and each has its own memory limit",
    "quiet/Q": "the pool reads the job's id from Slurm's messages",
    "requeue?": "the pool replaces lost jobs itself",
    "signal=": "it would end the job early. Workers are drained in time; see `drain_margin`",
    "wait/W": "the pool would not learn the job's id",
}
# With these values, a refused option asks for what happens anyway.
HARMLESS = {"input": "/dev/null", "gpu-bind": "none", "mem-bind": "none", "oom-kill-step": "0"}
_ALIASES = {"cluster": "clusters", "tasks-per-node": "ntasks-per-node"}


def _option(spec: str, use: Use, why: str = "") -> Option:
    name, _, letter = spec.rstrip("=?").partition("/")
    if spec.endswith("="):
        return Option(name, letter, "required", use, why)
    return Option(name, letter, "optional" if spec.endswith("?") else "none", use, why)


_ALL = [
    *(_option(spec, use) for use, specs in _USES.items() for spec in specs.split()),
    *(_option(spec, "refused", why) for specs, why in _REFUSED.items() for spec in specs.split()),
]
OPTIONS = {option.name: option for option in _ALL}
BY_LETTER = {option.letter: option for option in _ALL if option.letter}


def by_name(spelt: str) -> Option | None:
    """As for sbatch, any beginning that fits only one option will do."""
    if exact := OPTIONS.get(_ALIASES.get(spelt, spelt)):
        return exact
    names = {_ALIASES.get(name, name) for name in (*OPTIONS, *_ALIASES) if name.startswith(spelt)}
    return OPTIONS[names.pop()] if len(names) == 1 else None


def use_of(name: str) -> Use:
    """Sites add options of their own, so one that is not known here is left to Slurm."""
    return OPTIONS[name].use if name in OPTIONS else "allocation"
