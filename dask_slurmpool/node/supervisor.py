"""Keep one worker running until it is stopped: under a Nanny, bare, or as a user's command."""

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

from . import hardware
from .forking import Forker
from .process import Exit, ForkedProcess
from .protocol import AgentConfig, Booking
from .reporting import Output, Reporter
from .worker import SpawnArgs

_STOP_SECONDS = 2.5
# Slurm signals a job's processes one by one. Waiting lets the signal reach the agent too, so
# that the end of a job is never reported as a task's doing.
_CRASH_REPORT_SECONDS = 0.2
# A worker that dies idle and young, this many times in a row, is given up.
_CRASHES = 5
_YOUNG_SECONDS = 5
_NANNY_ONLY = ("port", "preload_nanny")


@dataclass(frozen=True)
class Shared:
    """What the workers of one agent have in common."""

    agent_config: AgentConfig
    forker: Forker
    report: Reporter
    security: Security
    scratch: str
    key_arguments: list[str]
    cpus: list[int]


class WorkerSupervisor:
    def __init__(self, shared: Shared, booking: Booking, scheduler: str) -> None:
        self._shared, self._booking, self._scheduler = shared, booking, scheduler
        self.output = Output(booking["name"], shared.agent_config["output_limit"], shared.report)
        self.check_memory: Callable[[], object] = lambda: None  # the agent calls it regularly
        self._over = asyncio.Event()
        self._crashes = 0
        self._error: str | None = None
        self._process: ForkedProcess | None = None

    def stop(self) -> None:
        self._over.set()

    def running_tasks(self) -> list[str] | None:
        """The keys of the tasks that the worker is running. None while it has no process."""
        process = self._process
        return process.running_tasks() if process and process.is_alive() else None

    async def run(self) -> None:
        agent_config = self._shared.agent_config
        try:
            await (
                self._run_nanny()
                if agent_config["nanny"] and not agent_config["command"]
                else self._run()
            )
        except Exception as error:
            if self._error is None and not self._over.is_set():
                self.output.note(traceback.format_exc())
                self._error = f"could not start: {error.__cause__ or error}"
        self.output.close()
        name, retryable = self._booking["name"], self._crashes < _CRASHES
        self._shared.report("ended", name=name, error=self._error, retryable=retryable)

    async def _run_nanny(self) -> None:
        nanny: Nanny = _Nanny(self, **self._options())
        for name in ("tick", "ticks", "monitor"):  # nobody reads a Nanny's figures
            nanny.periodic_callbacks.pop(name, None)
        if monitor := nanny.periodic_callbacks.pop("memory_monitor", None):
            self.check_memory = monitor.callback

        async def live() -> None:
            await nanny
            await nanny.finished()

        living, over = asyncio.create_task(live()), asyncio.create_task(self._over.wait())
        await asyncio.wait([living, over], return_when=asyncio.FIRST_COMPLETED)
        over.cancel()
        living.cancel()
        try:
            with contextlib.suppress(asyncio.CancelledError):
                await living
        finally:
            if nanny.status == Status.running:
                # A worker that is closing by itself calls its Nanny, which must still listen.
                nanny.close_gracefully("slurmpool-stop")
                await nanny.kill(_STOP_SECONDS, "slurmpool-stop")
            await nanny.close(timeout=_STOP_SECONDS, reason="slurmpool-stop")

    async def _run(self) -> None:
        make: functools.partial[Worker] | list[str]
        env: dict[str, str] = {}
        if self._shared.agent_config["command"]:
            make, env = self._command()
        else:
            options = {k: v for k, v in self._options().items() if k not in _NANNY_ONLY}
            options["port"] = options.pop("worker_port", None)
            make = functools.partial(options.pop("worker_class"), **options)
        process = self.process(make, env, lambda _: self._over.set())
        process.spawn()  # not in a task, which an early stop would get ahead of
        await self._over.wait()
        await process.kill(_STOP_SECONDS, reason="slurmpool-stop")

    def process(
        self,
        make: functools.partial[Worker] | list[str],
        env: dict[str, str],
        on_exit: Callable[[int], None],
    ) -> ForkedProcess:
        shared, agent_config = self._shared, self._shared.agent_config
        gpus = hardware.gpu_variables(self._booking["gpus"], agent_config["gpu_ids"])
        cpus = hardware.cpus_for(
            self._booking["cores"], shared.cpus, agent_config["cores"], agent_config["whole_node"]
        )

        def spawn_args() -> SpawnArgs:  # a Nanny's plugins change `env` and the path between lives
            return SpawnArgs(gpus | env, cpus, sys.path, agent_config["late_imports"], make)

        def exited(how: Exit) -> None:
            self._judge(how)
            on_exit(how.code)

        self._process = ForkedProcess(shared.forker, self.output.descriptor, spawn_args, exited)
        return self._process

    def _judge(self, how: Exit) -> None:
        if how.address:
            verdict = {
                "name": self._booking["name"],
                "address": how.address,
                "suspects": how.suspects,
            }
            report = functools.partial(self._shared.report, "died", **verdict)
            asyncio.get_running_loop().call_later(_CRASH_REPORT_SECONDS, report)
        if how.asked:
            return
        self.output.note(f"The worker {how}.")
        crashed = how.code != 0 and not how.running and how.lived < _YOUNG_SECONDS
        self._crashes = self._crashes + 1 if crashed else 0
        if not how.address:
            self._error = str(how)
        elif self._crashes >= _CRASHES:
            self._error = f"{how} within seconds of its start, {_CRASHES} times in a row"
        if self._error:
            self._over.set()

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
            "security": self._shared.security,
            "local_directory": self._shared.scratch,
            "dashboard_address": "127.0.0.1:0",
            **self._shared.agent_config["options"],
        }
        options["worker_class"] = import_term(options.get("worker_class", "distributed.Worker"))
        return options

    def _command(self) -> tuple[list[str], dict[str, str]]:
        module, *extra = self._shared.agent_config["command"] or []
        booking, options = self._booking, self._shared.agent_config["options"]
        arguments = [
            *("-m", module, self._scheduler, "--name", booking["name"]),
            *("--nthreads", str(booking["threads"]), "--memory-limit", str(booking["memory"])),
            *("--local-directory", self._shared.scratch, "--dashboard-address", "127.0.0.1:0"),
            *(f"--{k.replace('_', '-')}={v}" for k, v in options.items()),
            *self._shared.key_arguments,
            *extra,
        ]
        config = dask.config.merge(
            self._shared.agent_config["config"],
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
    """Call it once, after the forker has started, so that workers keep Dask's own class."""
    distributed.nanny.WorkerProcess = _forked_process  # type: ignore[misc, assignment]


def _forked_process(worker_kwargs: dict[str, Any], on_exit: Any, **_: Any) -> ForkedProcess:
    nanny = _instantiating.get()
    make = functools.partial(nanny.Worker, **worker_kwargs)
    return nanny.supervisor.process(make, nanny.env, on_exit)
