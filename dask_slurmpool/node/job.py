"""Give a worker the job that the user described: its variables, its `srun` and its output files.

Slurm knows only the pool's allocation, which holds many groups. So an `srun` of ours comes first
on the PATH. It makes a step that overlaps all that the allocation has on this node, and a task
prolog then confines each rank to the CPUs and GPUs of the group.
"""

import functools
import getpass
import os
import shlex
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from .protocol import JobConfig, OutputFile

# Open MPI 4 and 5 would bind every group's ranks to the first cores of the allocation.
_MPI_KEEPS_AFFINITY = {
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
}
# With --overcommit, --cpus-per-task does not narrow the step to CPUs of Slurm's choosing.
_SRUN = """\
#!/bin/sh
# A job that a task has submitted inherits the PATH.
[ "$SLURM_JOB_ID" = {job_id} ] || exec {srun} "$@"
export SLURMPOOL_MEM_PER_NODE="$SLURM_MEM_PER_NODE" SLURM_MEM_PER_NODE=0
unset SLURM_MEM_PER_CPU SLURM_MEM_PER_GPU SLURM_CPUS_PER_GPU SLURM_NTASKS_PER_NODE
unset SLURM_GPUS SLURM_GPUS_PER_NODE SLURM_GPUS_PER_TASK
exec {srun} --overlap --overcommit {options} "$@"
"""
_TASK_PROLOG = """\
#!/bin/sh
# The arguments are the group's share, and then each rank's if it has one.
pick() {{
    [ $# = $((SLURM_STEP_NUM_TASKS + 1)) ] && shift $((SLURM_LOCALID + 1))
    echo "$1"
}}
[ -z "$SLURMPOOL_CPUS" ] || taskset -cp "$(pick $SLURMPOOL_CPUS)" "$SLURM_TASK_PID" >/dev/null
for name in {gpu_variables}; do echo "export $name=$(pick $SLURMPOOL_GPUS)"; done
[ "$SLURM_MEM_PER_NODE" = 0 ] || exit 0
[ -z "$SLURMPOOL_MEM_PER_NODE" ] || echo "export SLURM_MEM_PER_NODE=$SLURMPOOL_MEM_PER_NODE"
[ -n "$SLURMPOOL_MEM_PER_NODE" ] || echo "unset SLURM_MEM_PER_NODE"
"""


class CannotWrite(Exception):
    """The file that --output or --error names cannot be opened."""


def variables(
    job: JobConfig, cpus: Sequence[int], gpus: Callable[[list[int]], dict[str, str]], scratch: str
) -> dict[str, str]:
    """`cpus` are the group's, and `gpus` gives the variables that show some devices."""
    if job["srun"] is None:
        return {}
    defaults = _MPI_KEEPS_AFFINITY | job["variables"]
    found = {name: value for name, value in defaults.items() if name not in os.environ}
    names = tuple(name for name in gpus(job["gpus"]) if name.endswith("_VISIBLE_DEVICES"))
    if folder := _install_srun(scratch, tuple(job["srun"]), names):
        ranks, each = job["ntasks"], len(cpus) // job["ntasks"]
        cpu_shares = _shares(cpus, ranks, 0 if len(cpus) % ranks else each)
        gpu_shares = _shares(job["gpus"], ranks, job["gpus_per_task"])
        # srun passes on every variable that begins with SLURM, even under --export=NONE.
        found |= {
            "PATH": f"{folder}{os.pathsep}{os.environ.get('PATH', os.defpath)}",
            "SLURMPOOL_CPUS": " ".join(",".join(map(str, share)) for share in cpu_shares),
            "SLURMPOOL_GPUS": " ".join(gpus(share)[n] for share in gpu_shares for n in names[:1]),
        }
    return found


def _shares(group: Sequence[int], ranks: int, each: int) -> list[list[int]]:
    """The group's, and then `each` for every rank. In part of a group, ranks share them."""
    if not (group and each):
        return [list(group)]
    own = ({group[(rank * each + n) % len(group)] for n in range(each)} for rank in range(ranks))
    return [list(group), *map(sorted, own)]


@functools.cache
def _install_srun(scratch: str, options: tuple[str, ...], gpu_names: tuple[str, ...]) -> str | None:
    """The folder to put on the PATH, if there is an srun here and a PATH can hold the name."""
    if not (srun := shutil.which("srun")) or os.pathsep in scratch:
        return None
    folder = Path(scratch, "bin")
    folder.mkdir(exist_ok=True)
    prolog = folder / "slurmpool-task-prolog"
    wrapper = _SRUN.format(
        job_id=shlex.quote(os.environ.get("SLURM_JOB_ID", "")),
        srun=shlex.quote(srun),
        options=shlex.join([*options, f"--task-prolog={prolog}"]),
    )
    texts = {
        folder / "srun": wrapper,
        prolog: _TASK_PROLOG.format(gpu_variables=" ".join(gpu_names)),
    }
    for file, text in texts.items():
        file.write_text(text)
        file.chmod(0o700)
    return str(folder)


def open_file(file: OutputFile) -> tuple[str, int]:
    """Its path, and a descriptor that appends, since other workers write to it too."""
    parts = file["name"]
    name = getpass.getuser().join(parts) if len(parts) > 1 else parts[0]
    # Like the agent, a remote site's output starts from home if the driver's directory is missing.
    base = file["directory"] if Path(file["directory"]).is_dir() else Path.home()
    path = Path(base, file["chdir"], name)
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | (os.O_TRUNC if file["truncate"] else 0)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        return str(path), os.open(path, flags, 0o666)
    except OSError as error:
        mounted = " It must be mounted; see `binds`." * ("APPTAINER_CONTAINER" in os.environ)
        raise CannotWrite(
            f"cannot write --{file['option']}={path} ({error.strerror}).{mounted}".rstrip(".")
        ) from None
