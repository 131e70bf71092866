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
from collections.abc import Mapping, Sequence
from pathlib import Path

from .protocol import JobConfig, OutputFile

# Open MPI 4 and 5 would bind every group's ranks to the first cores of the allocation.
_MPI_KEEPS_AFFINITY = {
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
}
# Options that would have Slurm choose the step's CPUs or GPUs are dropped, since it would not
# choose the group's. Reading stops at the first word that may be the program.
# With --overcommit, --cpus-per-task does not narrow the step either.
_SRUN = """\
#!/bin/sh
[ "$SLURM_JOB_ID" = {job_id} ] || exec {program} "$@"
next=option each=$SLURM_GPUS_PER_TASK
for word do
    shift
    [ -z "$SLURMPOOL_GPUS" ] || case $next:$word in
        drop:*) next=option; continue ;;
        each:*) next=option each=$word; continue ;;
        option:--gpus-per-task=*) each=${{word#*=}}; continue ;;
        option:--gpus-per-task) next=each; continue ;;
        option:--gres=*,*) ;;
        option:--gres=gpu* | option:--gpus=* | option:--gpus-per-node=* | option:-G?*) continue ;;
        option:--gpus | option:--gpus-per-node | option:-G) next=drop; continue ;;
        option:--gres) case $1 in *,*) ;; gpu*) next=drop; continue ;; esac ;;
    esac
    case $next:$word in
        option:--exclusive | option:--exact) continue ;;
        option:-[cDeiJmnNotw] | option:--ntasks | option:--cpus-per-task) next=value ;;
        option:--nodes | option:--gres | option:--mem | option:--mpi) next=value ;;
        option:--) next=program ;;
        option:-* | value:*) next=option ;;
        *) next=program ;;
    esac
    set -- "$@" "$word"
done
export SLURMPOOL_GPUS_PER_TASK="${{each##*:}}" SLURMPOOL_MEM_PER_NODE="$SLURM_MEM_PER_NODE"
unset {sizes}
export SLURM_MEM_PER_NODE=0
exec {program} --overlap --overcommit {options} "$@"
"""
_TASK_PROLOG = """\
#!/bin/sh
set -- $SLURMPOOL_CPUS  # the group's, and then each rank's if they divide evenly
[ $# = $((SLURM_STEP_NUM_TASKS + 1)) ] && shift $((SLURM_LOCALID + 1))
[ $# = 0 ] || taskset -cp "$1" "$SLURM_TASK_PID" >/dev/null
gpus=$SLURMPOOL_GPUS each=$SLURMPOOL_GPUS_PER_TASK
if [ -n "$gpus" ] && [ "${{each:-0}}" -gt 0 ]; then
    IFS=,; set -- $gpus; unset IFS
    first=$((SLURM_LOCALID * each % $# + 1))
    gpus=$(echo "$gpus" | cut -d, -f "$first-$((first + each - 1))")
fi
for name in {gpu_variables}; do echo "export $name=$gpus"; done
[ -z "$SLURMPOOL_MEM_PER_NODE" ] || echo "export SLURM_MEM_PER_NODE=$SLURMPOOL_MEM_PER_NODE"
[ -n "$SLURMPOOL_MEM_PER_NODE" ] || echo "unset SLURM_MEM_PER_NODE"
"""
# A job that a task submits would inherit these, and its own srun would find them in conflict.
_SBATCH = """\
#!/bin/sh
unset {sizes} SLURM_NTASKS SLURM_NPROCS SLURM_CPUS_PER_TASK {mpi}
exec {program} "$@"
"""
_SIZES = (
    "SLURM_MEM_PER_NODE SLURM_MEM_PER_CPU SLURM_MEM_PER_GPU SLURM_CPUS_PER_GPU "
    "SLURM_NTASKS_PER_NODE SLURM_GPUS SLURM_GPUS_PER_NODE SLURM_GPUS_PER_TASK"
)


class CannotWrite(Exception):
    """The file that --output or --error names cannot be opened."""


def variables(
    job: JobConfig, cpus: Sequence[int], gpus: Mapping[str, str], scratch: str
) -> dict[str, str]:
    """`cpus` are the group's, and `gpus` are the variables that show the group's devices."""
    if job["srun"] is None:
        return {}
    defaults = _MPI_KEEPS_AFFINITY | job["variables"]
    found = {name: value for name, value in defaults.items() if name not in os.environ}
    devices = {name: value for name, value in gpus.items() if name.endswith("_VISIBLE_DEVICES")}
    if folder := _install_commands(scratch, tuple(job["srun"]), tuple(devices)):
        shares = [cpus]
        if cpus and len(cpus) % job["ntasks"] == 0:
            each = len(cpus) // job["ntasks"]
            shares += [cpus[first : first + each] for first in range(0, len(cpus), each)]
        # srun passes on every variable that begins with SLURM, even under --export=NONE.
        found |= {
            "PATH": f"{folder}{os.pathsep}{os.environ.get('PATH', os.defpath)}",
            "SLURMPOOL_CPUS": " ".join(",".join(map(str, share)) for share in shares),
            "SLURMPOOL_GPUS": next(iter(devices.values()), ""),
        }
    return found


@functools.cache
def _install_commands(scratch: str, options: tuple[str, ...], gpu_names: tuple[str, ...]) -> str:
    """The folder to put on the PATH. Empty if there is no srun, or a PATH cannot hold the name."""
    if not shutil.which("srun") or os.pathsep in scratch:
        return ""
    folder = Path(scratch, "bin")
    folder.mkdir(exist_ok=True)
    prolog = folder / "slurmpool-task-prolog"
    fields = {
        "job_id": shlex.quote(os.environ.get("SLURM_JOB_ID", "")),
        "options": shlex.join([*options, f"--task-prolog={prolog}"]),
        "sizes": _SIZES,
        "mpi": " ".join(name for name in _MPI_KEEPS_AFFINITY if name not in os.environ),
    }
    texts = {prolog: _TASK_PROLOG.format(gpu_variables=" ".join(gpu_names))}
    for name, text in ("srun", _SRUN), ("sbatch", _SBATCH), ("salloc", _SBATCH):
        if program := shutil.which(name):
            texts[folder / name] = text.format(program=shlex.quote(program), **fields)
    for file, text in texts.items():
        file.write_bytes(os.fsencode(text))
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
