"""The shell script that takes a shell on a node as far as the agent's interpreter."""

import inspect
import math
import re
import shlex
import sys
from collections.abc import Mapping

import dask.config

from ..model.driver import THREAD_VARIABLES, Driver
from ..model.kinds import Software
from ..model.ledger import Node
from ..node import boot
from ..node.hardware import AMD_TYPE, GPU_TYPES
from ..node.lease import GUARD, GUARDED
from ..settings.cluster import Settings
from ..settings.values import VARIABLE
from ..shell.base import READ_SCRIPT
from . import apptainer, job_start

# Exit statuses. The first means that another launcher may do better.
WRONG_PLACE = 97
NO_INTERPRETER = 127
WRONG_JOB = "The login landed in job"
PROLOGUE_FAILED = "A command of job_script_prologue failed."


def login_shell(settings: Settings) -> list[str]:
    """The command that reads a script from its input and runs it."""
    return [*settings.shebang, "-l", "-c", READ_SCRIPT]


def agent_shell(settings: Settings, software: Software) -> list[str]:
    """A login's scripts can take seconds. As under sbatch, the driver's variables often do."""
    needs_login = (
        settings.job_script_prologue
        or software.start.login
        or not (settings.on_this_host and is_drivers_python(software))
        or VARIABLE.search(settings.local_directory or "")
    )
    return login_shell(settings) if needs_login else [*settings.shebang, "-c", READ_SCRIPT]


def is_drivers_python(software: Software) -> bool:
    return not software.image and software.python in ((), (sys.executable,))


def start_up_variables(software: Software, driver: Driver) -> dict[str, str]:
    """Defaults for what libraries read as they load. The prologue and `env` can change them."""
    configured = dask.config.get("distributed.nanny.pre-spawn-environ", {}, dict(driver.config))
    return {
        **dict.fromkeys(THREAD_VARIABLES, str(software.library_threads)),
        # What Dask's Nanny sets: memory is given back, and hashes agree between workers.
        "MALLOC_TRIM_THRESHOLD_": "65536",
        "PYTHONHASHSEED": "6640",
        # Otherwise importing pyarrow starts a thread, and the agent could not fork.
        "JE_ARROW_MALLOC_CONF": "background_thread:false",
        **{name: str(value) for name, value in configured.items() if value is not None},
    }


def agent_script(
    settings: Settings, software: Software, driver: Driver, job_id: str, node: Node, lease: str
) -> str:
    driver = job_start.inherited(driver, software.start)
    inherited = {} if software.image else driver.environment
    job = {"SLURM_JOB_ID": job_id, "SLURM_JOBID": job_id, "SLURMD_NODENAME": node.name}
    python = software.python or (["python3"] if software.image else [sys.executable])
    command = shlex.join([*python, "-c", inspect.getsource(boot)])
    types = ",".join(gpu_type or "" for gpu_type in node.gpu_types)
    parts = [
        _check_job(job_id),
        _guard(lease),
        job_start.LEAVE_STEP,
        _export({**start_up_variables(software, driver), **inherited}),
        _export(job) if settings.site != "local" else "",
        _export({GPU_TYPES: types}) if software.uses_gpus else f"unset {GPU_TYPES}",
        f"umask {driver.umask:03o}",
        *(_raise_limit(option, value) for option, value in driver.limits.items()),
        f"cd {shlex.quote(driver.directory)} || cd",
        job_start.enter(software.start, None if settings.site == "local" else node.name),
        _prologue(settings),
        _scratch(settings.local_directory),
    ]
    if software.image:
        parts += [apptainer.find(settings), apptainer.fetch(software.image)]
        parts += [f"{apptainer.prefix(software, bool(AMD_TYPE.search(types)))} {command}"]
    else:
        parts += [f"exec {command}"]
    return "\n".join(filter(None, parts))


def pull_script(settings: Settings, image: str) -> str:
    return "\n".join([_prologue(settings), apptainer.find(settings), apptainer.fetch(image)])


def _check_job(job_id: str) -> str:
    # Where ssh logins are adopted, they land in the user's newest job on the node.
    message = (
        f"{WRONG_JOB} $SLURM_JOB_ID, not {job_id}. "
        "Where your jobs share a node, only srun can choose between them."
    )
    return (
        f'[ "${{SLURM_JOB_ID:-{job_id}}}" = {job_id} ] ||\n'
        f'    {{ echo "{message}" >&2; exit {WRONG_PLACE}; }}'
    )


def _guard(lease: str) -> str:
    """Not every site ends a job's ssh processes. This does, even if they are stuck."""
    return f"""\
(
export {GUARDED}=$$
{lease}
trap '' TERM HUP
kill -HUP 0
kill -TERM 0
for _ in $(seq 30); do kill -0 $$ 2>/dev/null && sleep 0.1; done
kill -KILL 0
) </dev/null >/dev/null &
export {GUARD}=$!"""


def _export(variables: Mapping[str, str]) -> str:
    return "\n".join(f"export {name}={shlex.quote(value)}" for name, value in variables.items())


def _raise_limit(option: str, limit: float) -> str:
    """As far as the node allows, and never down: a login node's limits are often the tighter."""
    soft = f"ulimit -S {option}"
    if math.isinf(limit):
        return f"{soft} hard"
    value = int(limit)
    lower = f'[ "$({soft})" -lt {value} ] 2>/dev/null'  # not so if it says "unlimited"
    return f"if {lower}; then {soft} {value} 2>/dev/null || {soft} hard; fi"


def _prologue(settings: Settings) -> str:
    """As under sbatch, a command that fails stops nothing, unless the prologue says `set -e`."""
    if not (text := "\n".join(settings.job_script_prologue)):
        return ""
    note = shlex.quote(f"echo {PROLOGUE_FAILED} >&2; trap - ERR")
    return f"trap {note} ERR\neval {shlex.quote(text)} </dev/null >&2\ntrap - ERR; set +eu"


def _scratch(directory: str | None) -> str:
    """Only a leading ~ and plain variables are expanded; the rest is text."""
    if not directory:
        return ""
    directory = re.sub("^~(?=/|$)", "$HOME", directory)
    checks, word, end = [], "", 0
    for match in VARIABLE.finditer(directory):
        name = match[1] or match[2]
        message = shlex.quote(f"local_directory names ${name}, which is not set on the node.")
        checks.append(f'[ -n "${{{name}}}" ] || {{ echo {message} >&2; exit {WRONG_PLACE}; }}')
        word += f'{shlex.quote(directory[end : match.start()])}"${{{name}}}"'
        end = match.end()
    word += shlex.quote(directory[end:])
    message = "The scratch folder $scratch is unusable. Change local_directory."
    return "\n".join(
        [
            *checks,
            f"scratch={word}",
            "case $scratch in /*) ;; *) scratch=$PWD/$scratch ;; esac",
            f'mkdir -p -- "$scratch" || {{ echo "{message}" >&2; exit 1; }}',
            'export DASK_SLURMPOOL_SCRATCH="$scratch"',
        ]
    )
