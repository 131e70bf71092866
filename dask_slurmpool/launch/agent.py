"""The server's end of one agent, from its launch to its end."""

import asyncio
import contextlib
import json
import math
from collections import defaultdict, deque
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any

from distributed.comm.addressing import unparse_host_port

from ..debug import debug
from ..errors import LaunchError
from ..model.driver import Driver
from ..model.events import (
    AgentEnding,
    LoanAsked,
    LoanRepaid,
    NodeLost,
    NodeMeasured,
    Notice,
    Post,
    TasksRunning,
    Used,
    WorkerCrashed,
    WorkerRemoved,
)
from ..model.failures import Fault
from ..model.kinds import Kind
from ..model.ledger import Held, Node
from ..node import boot, lease
from ..node.protocol import MARK, Booking, encode
from ..planning.imports import preloadable, to_preload
from ..settings.cluster import Settings
from ..shell.base import LoginRefused, Process, ShellError, copy_lines, framed, lines
from ..shell.leases import HeldLease, Leases
from ..slurm.refusals import srun_met_outage
from ..tasks import Tasks
from . import apptainer, config, script
from .launchers import Launcher, Launchers
from .logs import Logs

_LAST_OUTPUT_SECONDS = 2
# The pool ends an agent itself; this much past the walltime, the agent's lease does.
_OVERTIME_SECONDS = 5
# A task that holds the GIL hides from the scheduler, so the agent is asked, this long ahead.
_LIST_TASKS_SECONDS = 2
# The lease of an agent that has crashed drops within this time.
_GUARD_NOTICES_SECONDS = 3 * lease.POLL_SECONDS
_SAVED_SECONDS = 0.05
_READY_SECONDS = 0.05


@dataclass
class LaunchContext:
    """What all the agents of a pool are launched with."""

    settings: Settings
    launchers: Launchers
    leases: Leases
    logs: Logs
    post: Post
    keys: dict[str, Any] | None
    driver: Driver
    scheduler: tuple[str, int] = ("", 0)  # its protocol and port; each node finds its own route
    variables: dict[str, str] = field(default_factory=dict)  # from Dask's `Environ` plugins
    threaded: set[str] = field(default_factory=set)  # modules whose import starts threads
    # Modules that workers have gone on to import, by their image and Python.
    imported: defaultdict[Hashable, set[str]] = field(default_factory=lambda: defaultdict(set))


class _LauncherFailed(Exception):
    """This launcher does not work here, and another may."""


class _StartAgain(Exception):
    """The agent has found an import that it must leave to its workers, or is out of date."""


class Agent:
    """Launches one agent, sends it commands, and turns its reports into events."""

    def __init__(
        self, context: LaunchContext, held: Held, node: Node, kind: Kind, workers: int
    ) -> None:
        """It is named after `kind`, and also serves others that have the same software."""
        self._context, self._job_id = context, held.job_id
        self._node, self._software = node, kind.software
        self.name = f"agent {node.name} {held.job_id} {kind.name}"
        self._is_part = bool(held.request and not held.request.whole)
        self._expected, self._memory = workers, kind.memory_limit
        self.workers: dict[str, Booking] = {}
        self._stopping: set[str] = set()  # told to, and not yet reported as ended
        self._ends_at = math.inf
        self._last_call: asyncio.TimerHandle | None = None
        self._flushed = asyncio.Event()
        self._ready: tuple[Process, HeldLease] | None = None
        self._driver, self._variables = context.driver, context.variables  # as at its launch
        self._checks: deque[asyncio.Future[bool]] = deque()

    def start(self, bookings: list[Booking]) -> None:
        self.workers |= {booking["name"]: booking for booking in bookings}
        self._send_start(bookings)

    def stop(self, name: str) -> None:
        if self._ready:
            self._stopping.add(name)
            self._ready[0].write(encode({"op": "stop", "name": name}))
        elif self.workers.pop(name, None):
            self._context.post(WorkerRemoved(name))

    def lend(self, name: str, loan: int, hand_over: bool) -> None:
        if self._ready:
            message = {"op": "lend", "name": name, "loan": loan, "hand_over": hand_over}
            self._ready[0].write(encode(message))

    async def refresh(self) -> list[str]:
        """Launch it again if what it has loaded is out of date. Returns the workers that end."""
        while not self._ready:
            await asyncio.sleep(_READY_SECONDS)
        self._checks.append(outdated := asyncio.get_running_loop().create_future())
        self._ready[0].write(encode({"op": "check"}))
        return list(self.workers) if await outdated else []

    async def flush(self) -> None:
        """Fetch what workers have printed and the agent has not sent yet."""
        if self._ready:
            self._flushed.clear()
            self._ready[0].write(encode({"op": "flush"}))
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._flushed.wait(), _LAST_OUTPUT_SECONDS)

    def end_at(self, moment: float) -> None:
        self._ends_at = moment
        if self._last_call:
            self._last_call.cancel()
        if self._ready and moment < math.inf:
            process, loop = self._ready[0], asyncio.get_running_loop()
            at = moment - _LIST_TASKS_SECONDS
            self._last_call = loop.call_at(at, process.write, encode({"op": "list"}))
        if self._ready:
            self._ready[1].end_in(moment - asyncio.get_running_loop().time() + _OVERTIME_SECONDS)

    async def run(self) -> Fault | None:
        """Returns when the agent has ended, with a fault if it never became ready."""
        problems: list[str] = []
        retryable = False
        for launcher in self._context.launchers.to_try(self._is_part, problems):
            try:
                while True:
                    with contextlib.suppress(_StartAgain):
                        return await self._run_through(launcher, problems)
            except _LauncherFailed as error:
                debug("%s failed for %s: %s", launcher.name, self.name, error)
                problems.append(str(error))
                cause = error.__cause__
                retryable |= cause is not None and not isinstance(cause, LoginRefused)
        return self._fault("\n".join(problems), retryable=retryable)

    async def _run_through(self, launcher: Launcher, problems: list[str]) -> Fault | None:
        context, settings, software = self._context, self._context.settings, self._software
        debug("Starting %s with %s", self.name, launcher.name)
        try:
            process = await launcher.start(
                self._job_id, self._node, script.agent_shell(settings, software), software.uses_gpus
            )
        except ShellError as error:
            raise _LauncherFailed(error) from error
        tasks = Tasks()

        def on_lease_dropped(node: str, silent: bool) -> None:
            if silent:
                context.post(NodeLost(self._node.key, "it stopped answering"))
            else:  # an srun that cannot hear from Slurm would outlive the agent
                tasks.start(process.end(grace=_LAST_OUTPUT_SECONDS))

        held = context.leases.grant(on_lease_dropped, place=self._node.key)
        said: deque[str] = deque(maxlen=20)

        def log(line: str) -> None:
            if line.strip() == script.PROLOGUE_FAILED:
                context.post(Notice(f"{line}{''.join(list(said)[-3:])}".strip()))
            said.append(line)
            context.logs.add(self.name, line)

        errors = asyncio.create_task(copy_lines(process.stderr, log))
        try:
            driver = self._driver = context.driver
            node, self._variables = self._node, context.variables
            software = replace(software, env=(*software.env, *context.variables.items()))
            text = script.agent_script(
                settings, software, driver, self._job_id, node, held.script()
            )
            process.write(framed(text))
            learnt = context.imported[software.image, software.python]
            libraries = to_preload(
                preloadable(driver.modules), learnt, self._expected, self._memory
            )
            process.write(
                config.agent_input(
                    settings, software, driver, node, context.keys, context.threaded, libraries
                )
            )
            async for line in lines(process.stdout):
                if not line:
                    continue
                if not line.startswith(MARK):
                    log(line.decode(errors="replace") + "\n")
                elif (message := json.loads(line.removeprefix(MARK)))["op"] == "ready":
                    self._post_measurement(message)
                    await self._become_ready(process, held, errors)
                    self._prefer(launcher, problems)
                elif message["op"] == "ending":
                    break
                else:
                    self._hear(message)
            if self._ready:
                await self._let_workers_save(held)
                return None
            held.close()
            status = None
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_LAST_OUTPUT_SECONDS):
                    await errors
                    status = await process.wait()
            return self._explain(status, "".join(said).strip())
        finally:
            self._ready = None
            self.end_at(self._ends_at)  # which now only stops the timer
            held.close()
            errors.cancel()
            await tasks.cancel()
            await process.end(grace=_LAST_OUTPUT_SECONDS)

    async def _let_workers_save(self, held: HeldLease) -> None:
        """The agent takes no more messages. If its lease lasts, then so do its workers."""
        self._ready, saving = None, self.workers.keys() - self._stopping
        while self._stopping:  # their reports would come too late
            self.stop(self._stopping.pop())
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(held.dropped.wait(), _GUARD_NOTICES_SECONDS)
            return
        self._context.post(AgentEnding(self._node.key, tuple(saving & self.workers.keys())))
        while saving & self.workers.keys() and not held.dropped.is_set():
            await asyncio.sleep(_SAVED_SECONDS)
        for name in self.workers.keys() - saving:  # booked meanwhile, and never started
            self.stop(name)

    async def _become_ready(
        self, process: Process, held: HeldLease, ended: asyncio.Task[None]
    ) -> None:
        taken = asyncio.ensure_future(held.taken.wait())
        try:
            await asyncio.wait([taken, ended], return_when=asyncio.FIRST_COMPLETED)
        finally:
            taken.cancel()
        if held.taken.is_set():
            self._ready = process, held
            self.end_at(self._ends_at)
            self._send_start(list(self.workers.values()))

    def _post_measurement(self, found: dict[str, Any]) -> None:
        if self._context.settings.site == "local":  # its capacity was measured in the same way
            return
        memory = found["memory"]
        if not self._node.memory_known:
            memory = min(memory or math.inf, found["total_memory"])
        self._context.post(NodeMeasured(self._node.key, found["cores"], memory, found["gpus"]))

    def _prefer(self, launcher: Launcher, problems: list[str]) -> None:
        if problems and self._context.launchers.prefer(launcher, self._is_part):
            self._context.post(Notice(f"Using {launcher.name} from now on. {problems[0]}"))

    def _send_start(self, bookings: list[Booking]) -> None:
        if self._ready:
            process, held = self._ready
            protocol, port = self._context.scheduler
            scheduler = f"{protocol}://{unparse_host_port(held.route, port)}"
            probe = [held.route, self._context.leases.port]
            message = {"op": "start", "workers": bookings, "scheduler": scheduler, "probe": probe}
            process.write(encode(message))

    def _hear(self, message: dict[str, Any]) -> None:
        context = self._context
        match message:
            case {"op": "output", "name": name, "text": text}:
                context.logs.add(name, text)
            case {"op": "died", "name": name, "address": address, "suspects": suspects}:
                if name in self.workers:
                    context.logs.note_death(name)
                keys = None if suspects is None else frozenset(suspects)
                context.post(WorkerCrashed(address, keys, message["out_of_memory"]))
            case {"op": "borrow", "name": name, "least": least, "most": most, "tasks": tasks}:
                context.post(LoanAsked(name, least, most, frozenset(tasks), message["stuck"]))
            case {"op": "repay", "name": name, "loan": loan}:
                context.post(LoanRepaid(name, loan))
            case {"op": "used", "kinds": kinds}:
                for kind, used in kinds.items():
                    context.post(Used(kind, **used))
            case {"op": "checked", "outdated": outdated}:
                outdated |= not self._driver.gives_the_same_workers(context.driver)
                outdated |= self._variables != context.variables
                while self._checks:
                    if not (check := self._checks.popleft()).done():
                        check.set_result(outdated)
                if outdated:
                    raise _StartAgain
            case {"op": "ended", "name": name, "error": error, "retryable": retryable}:
                del self.workers[name]
                self._stopping.discard(name)
                words = f"Worker {name} {error}. Its log ends:\n{context.logs.tail(name)}"
                context.logs.retire(name)
                context.post(
                    WorkerRemoved(name, self._fault(words, True, retryable) if error else None)
                )
            case {"op": "running", "tasks": tasks}:
                context.post(TasksRunning(tasks))
            case {"op": "imported", "modules": modules}:
                software = self._software
                context.imported[software.image, software.python].update(preloadable(modules))
            case {"op": "flushed"}:
                self._flushed.set()
            case {"op": "notice", "text": text}:
                context.post(Notice(text))
            case {"op": "threaded", "module": module}:
                context.threaded.add(module)
                context.post(
                    Notice(f"Importing {module} starts threads, so each worker imports it.")
                )
                raise _StartAgain

    def _explain(self, status: int | None, words: str) -> Fault:
        if status == script.WRONG_PLACE:
            raise _LauncherFailed(words)
        if status == script.NO_INTERPRETER:
            words += "\nCheck `python`."
        if srun_met_outage(words):
            return replace(self._fault(words), outage=True)
        definite = (boot.UNUSABLE, script.NO_INTERPRETER, apptainer.NO_IMAGE)
        no_interpreter_in_image = "FATAL" in words and (
            "executable file not found" in words or "stat " in words
        )
        of_kind = status in definite or no_interpreter_in_image
        terminal = of_kind or status == apptainer.MISSING or lease.NO_ROUTE in words
        return self._fault(words or f"The agent ended with status {status}.", of_kind, not terminal)

    def _fault(self, words: str, of_kind: bool = False, retryable: bool = True) -> Fault:
        error = LaunchError(f"Workers could not be started on {self._node.name}:\n{words}")
        return Fault(error, of_kind, retryable)
