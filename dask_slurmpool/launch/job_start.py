"""Shell that makes an agent's surroundings those of the batch job that the user described."""

import shlex
from dataclasses import replace

from ..model.driver import Driver
from ..model.group_job import JobStart

# What srun sets for the agent's own step. A task's srun would take these for its options, and an
# MPI library would take the worker for a rank.
_OF_THE_STEP = """
    STEP_ID STEPID STEP_NODELIST STEP_NUM_NODES STEP_NUM_TASKS STEP_TASKS_PER_NODE
    STEP_LAUNCHER_PORT STEP_RESV_PORTS SRUN_COMM_HOST SRUN_COMM_PORT LAUNCH_NODE_IPADDR
    NTASKS NPROCS NTASKS_PER_NODE TASKS_PER_NODE CPUS_PER_TASK TRES_PER_TASK CPUS_ON_NODE
    JOB_CPUS_PER_NODE MEM_PER_NODE MEM_PER_CPU GPUS_ON_NODE JOB_NAME DISTRIBUTION EXPORT_ENV
    CPU_BIND CPU_BIND_LIST CPU_BIND_TYPE CPU_BIND_VERBOSE OVERLAP UMASK WORKING_CLUSTER
"""
LEAVE_STEP = f"""\
if [ -n "${{SLURM_STEP_ID-}}" ]; then
    unset {" ".join(f"SLURM_{name}" for name in _OF_THE_STEP.split())}
    [ "${{SLURM_MPI_TYPE-}}" != none ] || unset SLURM_MPI_TYPE
fi"""


def inherited(driver: Driver, start: JobStart) -> Driver:
    """As much of the driver as --export and --propagate let through."""
    if not start.export_all:
        driver = replace(driver, environment={}, functions={})
    if start.limits is not None:
        driver = replace(
            driver, limits={k: v for k, v in driver.limits.items() if k in start.limits}
        )
    return driver


def enter(start: JobStart, node: str | None) -> str:
    """Run in the driver's directory, before the prologue. Without Slurm, there is no `node`."""
    variables = dict(start.exported + start.variables)
    lines = []
    if node:
        lines.append('export SLURM_SUBMIT_DIR="$PWD"')
        variables |= {
            **dict.fromkeys(("SLURM_JOB_NODELIST", "SLURM_NODELIST"), node),
            **dict.fromkeys(("SLURM_JOB_NUM_NODES", "SLURM_NNODES"), "1"),
            **dict.fromkeys(("SLURM_NODEID", "SLURM_PROCID", "SLURM_LOCALID"), "0"),
        }
    if variables:
        lines.append(shlex.join(["export", *(f"{k}={v}" for k, v in variables.items())]))
    if start.chdir:
        folder = start.chdir if start.chdir.startswith("/") else f"./{start.chdir}"  # not CDPATH
        lines.append(f"cd {shlex.quote(folder)} || cd /tmp")  # as Slurm does
    return "\n".join(lines)
