"""The messages between the driver and an agent: one JSON object per line.

To the agent:    start (workers, scheduler, probe), stop (name), flush, list
To the driver:   ready, threaded (module), notice (text), output (name, text),
                 died (name, address, suspects), ended (name, error, retryable), flushed,
                 running (tasks: the keys that each live worker is running, by its name)
"""

import json
from typing import Any, TypedDict

# Login scripts write to standard output too; this prefix marks the agent's lines.
MARK = b"\x1edask-slurmpool "


class AgentConfig(TypedDict):
    """The settings that all the workers of one agent share."""

    distributed: str  # the client's version
    config: dict[str, Any]  # Dask's settings, where they are not the defaults
    inherited: dict[str, str]  # DASK_ variables that `config` already reflects
    path: list[str]
    imports: list[str]
    optional_imports: list[str]
    late_imports: list[str]  # these start threads, so each worker imports them itself
    keys: dict[str, Any] | None
    key_directory: str | None
    cores: int
    whole_node: bool
    gpu_ids: list[int]
    output_limit: int
    nanny: bool
    command: list[str] | None
    options: dict[str, Any]


class Booking(TypedDict):
    """One worker's resources. Cores and GPUs are indices into the allocation's on the node."""

    name: str
    threads: int
    memory: int
    resources: dict[str, float]
    cores: list[int]
    gpus: list[int]


def encode(message: object) -> bytes:
    return json.dumps(message).encode() + b"\n"
