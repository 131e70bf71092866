"""Keep one worker running until it is stopped: under a Nanny, without one, or as a command."""

import asyncio
import contextlib
import functools
import os
import sys
import traceback
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import dask.config
import distributed.nanny
from distributed import Nanny, Worker
from distributed.core import Status
from distributed.security import Security
from distributed.utils import import_term

from . import hardware, job
from .forking import Forker
from .memory import MemoryGuard
from .process import Exit, ForkedProcess
from .protocol import AgentConfig, Booking
from .reporting import Output, Reporter
from .worker import SpawnArgs

_STOP_SECONDS = 2.5
# Slurm signals a job's processes one by one. Waiting lets the signal reach the agent too, so
# that the end of a job is never reported as caused by a task.
_CRASH_REPORT_SECONDS = 0.2
# A worker is not restarted once it has crashed this many times in a row, idle and soon after start.
_MAX_CRASHES = 5
_EARLY_CRASH_SECONDS = 5
_NANNY_ONLY = ("port", "preload_nanny")


@dataclass(frozen=True)
class AgentContext:
    """What the workers of one agent have in common."""

    config: AgentConfig
    forker: Forker
    report: Reporter
    security: Security
    scratch: str
    key_arguments: list[str]
    cpus: list[int]


class WorkerSupervisor:
    """Runs one worker until it is stopped or keeps crashing, and reports each exit."""

    def __init__(self, context: AgentContext, booking: Booking, scheduler: str) -> None:
        self._context, self._booking, self._scheduler = context, booking, scheduler
        self.output = Output(booking["name"], context.config["output_limit"], context.report)
        self._stopping = asyncio.Event()
        report = functools.partial(context.report, name=booking["name"])
        self.memory = MemoryGuard(report, self.output.note, self._stopping.set)
        self._crashes = 0
        self._error: str | None = None
        self._process: ForkedProcess | None = None
        self._stdout: str | None = None

    def stop(self) -> None:
        self.memory.before_stop()
        self._stopping.set()

    def running_tasks(self) -> list[str] | None:
        """The keys of the tasks that the worker is running. None while it has no process."""
        process = self._process
        return process.running_tasks() if process and process.is_alive() else None

    async def run(self) -> None:
        config = self._context.config
        under_nanny = config["nanny"] and not config["command"]
        retryable = True
        try:
            self._open_files()
            await (self._run_nanny() if under_nanny else self._run())
        except job.CannotWrite as error:
            self._error, retryable = str(error), False
        except Exception as error:
            if self._error is None and not self._stopping.is_set():
                self.output.note(traceback.format_exc())
                self._error = f"could not start: {error.__cause__ or error}"
        self.memory.close()
        self.output.close()
        name, retryable = self._booking["name"], retryable and self._crashes < _MAX_CRASHES
        self._context.report("ended", name=name, error=self._error, retryable=retryable)

    def _open_files(self) -> None:
        for file in self._booking["job"]["files"] if "job" in self._booking else ():
            path, descriptor = job.open_file(file)
            if file["stream"] == "error":  # through the agent, which reports a crash's last words
                self.output.copy_to(descriptor)
            else:
                self._stdout = path
                os.close(descriptor)

    async def _run_nanny(self) -> None:
        nanny: Nanny = _Nanny(self, **self._options())
        for name in ("tick", "ticks", "monitor"):  # nobody reads a Nanny's figures
            nanny.periodic_callbacks.pop(name, None)
        if nanny.periodic_callbacks.pop("memory_monitor", None):
            self.memory.enforce(self._booking["allowed"], nanny.memory_manager.memory_limit or 0)

        async def serve() -> None:
            await nanny
            await nanny.finished()

        serving, stopping = asyncio.create_task(serve()), asyncio.create_task(self._stopping.wait())
        await asyncio.wait([serving, stopping], return_when=asyncio.FIRST_COMPLETED)
        stopping.cancel()
        serving.cancel()
        try:
            with contextlib.suppress(asyncio.CancelledError):
                await serving
        finally:
            if nanny.status == Status.running:
                # A worker that is closing by itself calls its Nanny, which must still listen.
                nanny.close_gracefully("slurmpool-stop")
                await nanny.kill(_STOP_SECONDS, "slurmpool-stop")
            await nanny.close(timeout=_STOP_SECONDS, reason="slurmpool-stop")

    async def _run(self) -> None:
        make: functools.partial[Worker] | list[str]
        env: dict[str, str] = {}
        if self._context.config["command"]:
            make, env = self._command()
        else:
            options = {k: v for k, v in self._options().items() if k not in _NANNY_ONLY}
            options["port"] = options.pop("worker_port", None)
            make = functools.partial(options.pop("worker_class"), **options)
        process = self.process(make, env, lambda _: self._stopping.set())
        process.spawn()  # not in a task, which an early stop would get ahead of
        await self._stopping.wait()
        await process.kill(_STOP_SECONDS, reason="slurmpool-stop")

    def process(
        self,
        make: functools.partial[Worker] | list[str],
        env: dict[str, str],
        on_exit: Callable[[int], None],
    ) -> ForkedProcess:
        context, config = self._context, self._context.config
        variables, cpus = (
            self._gpu_variables(self._booking["gpus"]),
            self._cpus(self._booking["cores"]),
        )
        if self._booking["shares_gpu"]:
            variables |= hardware.shared_gpu_variables()
        if group := self._booking.get("job"):
            group_cpus, gpus = self._cpus(group["cores"]), self._gpu_variables(group["gpus"])
            variables |= job.variables(group, group_cpus, gpus, context.scratch)
            if group["ntasks"] > 1:  # mpirun's ranks inherit the worker's CPUs
                cpus = group_cpus

        # A function, since Nanny plugins may change `env` and the path before a restart.
        def spawn_args() -> SpawnArgs:
            imports = config["late_imports"]
            return SpawnArgs(variables | env, cpus, sys.path, imports, make, self._stdout)

        def exited(outcome: Exit) -> None:
            self._record_exit(outcome)
            on_exit(outcome.code)

        self._process = ForkedProcess(
            context.forker,
            self.output.descriptor,
            spawn_args,
            exited,
            lambda modules: context.report("imported", modules=modules),
        )
        self.memory.watch(self._process)
        return self._process

    def _cpus(self, booked: list[int]) -> list[int]:
        context, config = self._context, self._context.config
        return hardware.cpus_for(booked, context.cpus, config["cores"], config["whole_node"])

    def _gpu_variables(self, booked: list[int]) -> dict[str, str]:
        return hardware.gpu_variables(booked, self._context.config["gpu_ids"])

    def _record_exit(self, outcome: Exit) -> None:
        if outcome.address:
            details = {
                "name": self._booking["name"],
                "address": outcome.address,
                "suspects": outcome.suspects,
                "out_of_memory": outcome.over_memory and not outcome.stop_requested,
            }
            report = functools.partial(self._context.report, "died", **details)
            asyncio.get_running_loop().call_later(_CRASH_REPORT_SECONDS, report)
        if outcome.stop_requested:
            return
        self.output.note(f"The worker {outcome}.")
        crashed = (
            outcome.code != 0 and not outcome.running and outcome.uptime < _EARLY_CRASH_SECONDS
        )
        self._crashes = self._crashes + 1 if crashed else 0
        if not outcome.address:
            self._error = str(outcome)
        elif self._crashes >= _MAX_CRASHES:
            self._error = f"{outcome} within seconds of its start, {_MAX_CRASHES} times in a row"
        if self._error:
            self._stopping.set()

    def _resources(self) -> dict[str, float]:
        configured: dict[str, float] = dask.config.get("distributed.worker.resources")
        return configured | self._booking["resources"]

    def _options(self) -> dict[str, Any]:
        options = {
            "scheduler_ip": self._scheduler,
            "name": self._booking["name"],
            "nthreads": self._booking["threads"],
            "memory_limit": self._booking["memory"],
            "resources": self._resources(),
            "security": self._context.security,
            "local_directory": self._context.scratch,
            "dashboard_address": "127.0.0.1:0",
            **self._context.config["options"],
        }
        options["worker_class"] = import_term(options.get("worker_class", "distributed.Worker"))
        return options

    def _command(self) -> tuple[list[str], dict[str, str]]:
        module, *extra = self._context.config["command"] or []
        booking, options = self._booking, self._context.config["options"]
        arguments = [
            *("-m", module, self._scheduler, "--name", booking["name"]),
            *("--nthreads", str(booking["threads"]), "--memory-limit", str(booking["memory"])),
            *("--local-directory", self._context.scratch, "--dashboard-address", "127.0.0.1:0"),
            *(f"--{k.replace('_', '-')}={v}" for k, v in options.items()),
            *self._context.key_arguments,
            *extra,
        ]
        config = dask.config.merge(
            self._context.config["config"],
            {"distributed": {"worker": {"resources": self._resources()}}},
        )
        # The driver's security loader would make every `Client` fail where it cannot be imported.
        client = config["distributed"].get("client", {})
        setting = dask.config.canonical_name("security-loader", client)
        if (loader := client.get(setting)) and not find_spec(loader.partition(".")[0]):
            del client[setting]
        return arguments, {
            "DASK_INTERNAL_INHERIT_CONFIG": dask.config.serialize(config),
            "PYTHONPATH": os.pathsep.join(sys.path),
        }


class _Nanny(Nanny):
    """A Nanny whose worker is forked from the agent."""

    def __init__(self, supervisor: WorkerSupervisor, **options: Any) -> None:
        self.supervisor = supervisor
        super().__init__(**options)

    async def instantiate(self) -> Status:
        token = _instantiating.set(self)
        try:
            return await super().instantiate()
        finally:
            _instantiating.reset(token)


# Each asyncio task has its own value, so Nannies cannot be mixed up wherever Dask awaits.
_instantiating: ContextVar[_Nanny] = ContextVar("instantiating")


def make_nannies_fork() -> None:
    """Call it once, after the fork server has started, so that workers keep Dask's own class."""
    distributed.nanny.WorkerProcess = _forked_process  # type: ignore[misc, assignment]


def _forked_process(worker_kwargs: dict[str, Any], on_exit: Any, **_: Any) -> ForkedProcess:
    nanny = _instantiating.get()
    make = functools.partial(nanny.Worker, **worker_kwargs)
    return nanny.supervisor.process(make, nanny.env, on_exit)
