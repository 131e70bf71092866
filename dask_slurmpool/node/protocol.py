"""The messages between the driver and an agent: one JSON object per line.

To the agent:    start (workers, scheduler, probe), stop (name), flush, list,
                 lend (name, loan, hand_over), check
To the driver:   ready, threaded (module), notice (text), output (name, text),
                 died (name, address, suspects, out_of_memory), ended (name, error, retryable),
                 borrow (name, least, most, tasks, stuck), repay (name, loan),
                 used (kinds: what each one's workers have used since the last such message),
                 flushed, checked (outdated),
                 ending (it takes no more messages), imported (modules),
                 running (tasks: the keys that each live worker is running, by its name)
"""

import json
from typing import Any, NotRequired, TypedDict

# Login scripts write to standard output too; this prefix marks the agent's lines.
MARK = b"\x1edask-slurmpool "
# Topics of the events that workers send to the scheduler: the kernel has killed a task's process;
# an input cannot be unpickled.
OOM_KILLED, UNREADABLE = "slurmpool-oom-killed", "slurmpool-unreadable"


class AgentConfig(TypedDict):
    """The settings that all the workers of one agent share."""

    distributed: str  # the client's version
    config: dict[str, Any]  # Dask's settings, where they are not the defaults
    inherited: dict[str, str]  # DASK_ variables that `config` already reflects
    path: list[str]
    imports: list[str]
    optional_imports: list[str]
    libraries: list[str]  # optional too, and only if they are installed
    late_imports: list[str]  # these start threads, so each worker imports them itself
    expected_modules: list[str]  # a guess at what all of those will import in turn
    keys: dict[str, Any] | None
    plain_within_host: bool  # workers of one node exchange data without encryption
    key_directory: str | None
    cores: int
    whole_node: bool
    gpu_ids: list[int]
    output_limit: int
    nanny: bool
    command: list[str] | None
    options: dict[str, Any]


class OutputFile(TypedDict):
    """Where --output or --error sends one of a worker's streams."""

    stream: str  # "output", or "error", which also takes the output if that has no file
    option: str  # that named it
    directory: str
    chdir: str
    name: list[str]  # the user's name goes between the parts
    truncate: bool


class JobConfig(TypedDict):
    """The job that the user described for a worker's group."""

    variables: dict[str, str]
    srun: list[str] | None  # options that place a step on this node; none without Slurm
    ntasks: int
    cores: list[int]  # the whole group's
    gpus: list[int]
    files: list[OutputFile]


class Booking(TypedDict):
    """One worker's resources. Cores and GPUs are indices into the allocation's on the node."""

    name: str
    threads: int
    memory: int  # that Dask spills and pauses by
    allowed: int  # with its tasks' processes
    resources: dict[str, float]
    cores: list[int]
    gpus: list[int]
    shares_gpu: bool
    job: NotRequired[JobConfig]


def encode(message: object) -> bytes:
    return json.dumps(message).encode() + b"\n"
