"""Every agent of a pool: one for each node and kind of software."""

import asyncio
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import dask.config

from ..errors import LaunchError
from ..model.driver import Driver
from ..model.events import AgentEnded, WorkerRemoved
from ..model.failures import Fault
from ..model.kinds import Kind, Software
from ..model.ledger import Held, Node, NodeKey, Worker
from ..model.tunables import AGENTS_END, PULL_TIMEOUT
from ..settings.kinds import is_remote
from ..shell.base import Shell, ShellError, run
from ..tasks import Tasks
from . import apptainer, config, script
from .agent import Agent, LaunchContext
from .output_files import OutputFiles


class Agents:
    """Starts and ends agents, and passes the reconciler's commands on to them."""

    def __init__(self, context: LaunchContext, login: Shell) -> None:
        """`login` is where images are pulled: unlike nodes, it is likely to reach a registry."""
        self._context, self._login = context, login
        self._agents: dict[NodeKey, dict[Software, tuple[Agent, asyncio.Task[None]]]] = {}
        self._files = OutputFiles()
        self._tasks = Tasks()
        self._leaving: set[asyncio.Task[None]] = set()

    async def prepare(self, kind: Kind) -> None:
        """Pull the kind's image, before any node is paid for."""
        image, settings = kind.software.image, self._context.settings
        if not image or not is_remote(image):
            return
        text = script.pull_script(settings, image) + "\0"
        try:
            reply = await run(self._login, script.login_shell(settings), text, timeout=PULL_TIMEOUT)
        except ShellError as error:
            raise LaunchError(f"The image {image} could not be pulled: {error}") from None
        if reply.status not in (0, apptainer.MISSING):  # with no Apptainer here, a node pulls it
            raise LaunchError(f"The image {image} could not be pulled:\n{reply.stderr[-2000:]}")

    def start_agent(
        self, held: Held, node: Node, kind: Kind, workers: int, early: bool = False
    ) -> Agent:
        """The kind's agent on that node. If there is none, one is launched for so many `workers`.

        What an `early` one needs may not be there yet, so it gets a second try.
        """
        here = self._agents.setdefault(node.key, {})
        if kind.software not in here:
            agent = Agent(self._context, held, node, kind, workers)
            agent.end_at(held.ends_at)
            task = self._tasks.start(self._run(agent, node.key, kind.software, early))
            here[kind.software] = agent, task
        return here[kind.software][0]

    def stop_agent(self, node: NodeKey, kind: Kind) -> str:
        """End the kind's agent on that node, with any workers, and return its last output."""
        if (found := self._agents.get(node, {}).pop(kind.software, None)) is None:
            return ""
        agent, task = found
        task.cancel()
        output = self._context.logs.tail(agent.name)
        self._retire_logs(agent)
        return output

    def start_workers(self, held: Held, node: Node, kind: Kind, workers: Sequence[Worker]) -> None:
        context = self._context
        files = partial(self._files.of, kind, held.job_id, node.name, context.driver.directory)
        bookings = config.bookings(context.settings, kind, node, workers, files)
        self.start_agent(held, node, kind, len(workers)).start(list(bookings))

    def stop_worker(self, node: NodeKey, name: str) -> None:
        if agent := self._agent_of(node, name):
            agent.stop(name)
        else:
            self._context.post(WorkerRemoved(name))

    def lend(self, node: NodeKey, name: str, loan: int, hand_over: bool) -> None:
        """A worker that needs more ends: at once, or after it has had time to `hand_over` data."""
        if agent := self._agent_of(node, name):
            agent.lend(name, loan, hand_over)

    async def refresh(self, driver: Driver | None, variables: Mapping[str, str]) -> list[str]:
        """Launch again the agents that are out of date. Returns the workers that end for it."""

        async def refresh(agent: Agent, running: asyncio.Task[None]) -> list[str]:
            check = asyncio.create_task(agent.refresh())
            try:
                await asyncio.wait([check, running], return_when=asyncio.FIRST_COMPLETED)
                return check.result() if check.done() else []
            finally:
                check.cancel()

        driver = driver or self._context.driver
        config = dask.config.merge(self._context.driver.config, driver.config)
        self._context.driver = replace(driver, config=config)
        self._context.variables = {**self._context.variables, **variables}
        agents = [pair for here in self._agents.values() for pair in here.values()]
        ending = await asyncio.gather(*(refresh(*pair) for pair in agents))
        return [name for names in ending for name in names]

    def retime(self, nodes: Iterable[Node], ends_at: float) -> None:
        for node in nodes:
            for agent, _ in self._agents.get(node.key, {}).values():
                agent.end_at(ends_at)

    def leave(self, node: NodeKey) -> None:
        """End everything on the node."""
        tasks = []
        for agent, task in self._agents.pop(node, {}).values():
            self._retire_logs(agent)
            task.cancel()
            tasks.append(task)
        self._leaving.add(leaving := self._tasks.start(self._disconnect(node, tasks)))
        leaving.add_done_callback(self._leaving.discard)

    async def leave_all(self) -> None:
        try:
            if self._context.settings.log_directory:  # so that its files are complete
                agents = (agent for here in self._agents.values() for agent, _ in here.values())
                await asyncio.gather(*(agent.flush() for agent in agents))
        finally:
            for node in list(self._agents):
                self.leave(node)

    def describe(self, kind: Kind, node: Node, lease: str) -> str:
        """What starts the kind's agent on a node, for people to read."""
        context, software = self._context, kind.software
        # Variables may hold secrets, and this text gets pasted into bug reports.
        driver = replace(context.driver, environment={})
        software = replace(software, start=replace(software.start, exported=()))
        on_node = script.agent_script(context.settings, software, driver, "JOB", node, lease)
        shell = script.agent_shell(context.settings, software)
        launches = "\n# or else\n".join(
            shlex.join(launcher.argv("JOB", node, shell, software.uses_gpus))
            for launcher in context.launchers.chosen
        )
        return (
            f"# On each of its nodes:\n{launches}\n\n"
            f"# Its input, which also carries the driver's environment, `env`, the keys and the\n"
            f"# agent:\n{on_node}\n"
        )

    async def have_left(self) -> None:
        """Wait a moment for the agents that have been told to end."""
        if self._leaving:
            await asyncio.wait(self._leaving, timeout=AGENTS_END)

    async def close(self) -> None:
        """Call it after `leave_all`."""
        await self._tasks.wait()
        await self._context.logs.close()

    async def _run(self, agent: Agent, node: NodeKey, software: Software, early: bool) -> None:
        try:
            fault = await agent.run()
            if fault and early and agent.workers:
                fault = await agent.run()
        except Exception as error:
            fault = Fault(LaunchError(f"The agent on {node.name} failed: {error!r}"))
        if self._agents.get(node, {}).get(software, (None,))[0] is agent:
            del self._agents[node][software]
            self._retire_logs(agent)
            self._context.post(AgentEnded(node, tuple(agent.workers), fault))

    def _agent_of(self, node: NodeKey, worker: str) -> Agent | None:
        agents = (agent for agent, _ in self._agents.get(node, {}).values())
        return next((agent for agent in agents if worker in agent.workers), None)

    def _retire_logs(self, agent: Agent) -> None:
        for name in (*agent.workers, agent.name):
            self._context.logs.retire(name)

    async def _disconnect(self, node: NodeKey, agents: list[asyncio.Task[None]]) -> None:
        await asyncio.gather(*agents, return_exceptions=True)
        for launcher in self._context.launchers.chosen:
            await launcher.forget(node)
