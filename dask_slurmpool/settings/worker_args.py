"""`worker_extra_args`, read by the parser of `dask worker`."""

import copy
import shlex
from dataclasses import dataclass, field
from typing import Any

import click
from click.core import ParameterSource

from ..errors import nearest
from . import values

_UNSUPPORTED = {
    "name": "the pool names its workers",
    "n_workers": "use `processes`",
    "scheduler_file": "the pool knows its scheduler",
    "pid_file": "many workers share a node",
    "listen_address": "use --worker-port with a range, or `interface`",
    "contact_address": "use `interface`",
    "tls_ca_file": "use `security`",
    "tls_cert": "use `security`",
    "tls_key": "use `security`",
}
_RENAMED = {"nanny_port": "port", "dashboard_prefix": "http_prefix"}


@dataclass(frozen=True)
class WorkerArgs:
    """Parsed `worker_extra_args`. `options` go to the Nanny; the pool applies the rest."""

    words: tuple[str, ...] = ()
    options: dict[str, Any] = field(default_factory=dict)
    resources: dict[str, float] = field(default_factory=dict)
    threads: int | None = None
    memory_limit: str | None = None


def split(value: Any) -> tuple[str, ...]:
    return tuple(word for line in values.texts(value) for word in shlex.split(line))


def parse(words: tuple[str, ...], strict: bool) -> WorkerArgs:
    """Unless `strict`, they are for a custom command: only sizes and resources are read."""
    if not words:
        return WorkerArgs()
    from distributed.cli.dask_worker import main

    # Without the callbacks: one of them would run --preload's module here, on the driver.
    command = copy.copy(main)
    command.params = [copy.copy(parameter) for parameter in main.params]
    for parameter in command.params:
        parameter.callback = None
    try:
        context = command.make_context("dask worker", ["-", *words], resilient_parsing=not strict)
    except click.ClickException as error:
        raise ValueError(error.format_message()) from None
    given = {
        name: value
        for name, value in context.params.items()
        if context.get_parameter_source(name) is ParameterSource.COMMANDLINE and value != ()
    }
    del given["scheduler"]
    if strict and "preload" not in given:  # which takes any words that are left
        for word in given.get("preload_argv", ()):
            known = [option for parameter in main.params for option in parameter.opts]
            raise ValueError(f"`dask worker` has no option {word!r}.{nearest(word, known)}")
    resources = _resources(given.pop("resources", ""))
    threads, memory_limit = given.pop("nthreads", None), given.pop("memory_limit", None)
    for parameter in main.params if strict else ():
        if parameter.name in given and parameter.name in _UNSUPPORTED:
            raise ValueError(f"{parameter.opts[0]} cannot apply: {_UNSUPPORTED[parameter.name]}.")
    options = {_RENAMED.get(name, name): value for name, value in given.items()} if strict else {}
    if memory_limit == "0":  # no limit for the worker; the ledger still books its `memory`
        memory_limit, options = None, options | {"memory_limit": 0}
    return WorkerArgs(words, options, resources, threads, memory_limit)


def _resources(text: str) -> dict[str, float]:
    pairs = (pair.partition("=") for pair in text.replace(",", " ").split())
    try:
        return {name: float(amount) for name, _, amount in pairs}
    except ValueError:
        raise ValueError("write resources as in '--resources GPU=1,licence=2'.") from None
