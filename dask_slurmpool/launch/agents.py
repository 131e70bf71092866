"""Every agent of a pool: one for each node and kind of software."""

import asyncio
from collections.abc import Iterable, Sequence

from ..errors import LaunchError
from ..model.events import WorkerRemoved
from ..model.failures import Fault
from ..model.kinds import Kind, Software
from ..model.ledger import Held, Node, NodeKey, Worker
from ..model.tunables import AGENTS_END
from ..settings.kinds import is_remote
from ..shell.base import Shell, ShellError, run
from ..tasks import Tasks
from . import apptainer, config, script
from .agent import Agent, LaunchContext


class Agents:
    def __init__(self, context: LaunchContext, login: Shell) -> None:
        """`login` is where images are pulled: unlike nodes, it is likely to reach a registry."""
        self._context, self._login = context, login
        self._agents: dict[NodeKey, dict[Software, tuple[Agent, asyncio.Task[None]]]] = {}
        self._tasks = Tasks()
        self._leaving: set[asyncio.Task[None]] = set()

    async def prepare(self, kind: Kind) -> None:
        """Pull the kind's image, before any node is paid for."""
        image, settings = kind.software.image, self._context.settings
        if not image or not is_remote(image):
            return
        text = script.pull_script(settings, image) + "\0"
        try:
            reply = await run(self._login, script.login_shell(settings), text, timeout=None)
        except ShellError as error:
            raise LaunchError(f"The image {image} could not be pulled: {error}") from None
        if reply.status not in (0, apptainer.MISSING):  # with no Apptainer here, a node pulls it
            raise LaunchError(f"The image {image} could not be pulled:\n{reply.stderr[-2000:]}")

    def warm(self, held: Held, node: Node, kind: Kind, too_soon: bool = False) -> Agent:
        """The kind's agent on that node, which is launched if there is none.

        What it needs may not be there yet if it comes `too_soon`, so its first failure is excused.
        """
        here = self._agents.setdefault(node.key, {})
        if kind.software not in here:
            agent = Agent(self._context, held.job_id, node, kind)
            agent.end_at(held.ends_at)
            task = self._tasks.start(self._run(agent, node.key, kind.software, too_soon))
            here[kind.software] = agent, task
        return here[kind.software][0]

    def cool(self, node: NodeKey, kind: Kind) -> None:
        """End the kind's agent on that node. It has no workers."""
        if found := self._agents.get(node, {}).pop(kind.software, None):
            self._retire_logs(found[0])
            found[1].cancel()

    def start(self, held: Held, node: Node, kind: Kind, workers: Sequence[Worker]) -> None:
        self.warm(held, node, kind).start([config.booking(kind, worker) for worker in workers])

    def stop(self, node: NodeKey, name: str) -> None:
        for agent, _ in self._agents.get(node, {}).values():
            if name in agent.workers:
                agent.stop(name)

    def abandon(self, node: NodeKey, kind: Kind, fault: Fault) -> None:
        """End the kind's agent on that node, with its workers."""
        if found := self._agents.get(node, {}).pop(kind.software, None):
            agent, task = found
            said = self._context.logs.tail(agent.name)
            error = LaunchError(f"{fault.error}\n{said}".strip())
            self._bury(agent, Fault(error, fault.of_kind, fault.lasting))
            task.cancel()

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

    def leave_all(self) -> None:
        for node in list(self._agents):
            self.leave(node)

    async def have_left(self) -> None:
        """Wait a moment for the agents that have been told to end."""
        if self._leaving:
            await asyncio.wait(self._leaving, timeout=AGENTS_END)

    async def flush(self) -> None:
        """Complete the files in `log_directory`, before the jobs are cancelled."""
        if self._context.settings.log_directory:
            agents = (agent for here in self._agents.values() for agent, _ in here.values())
            await asyncio.gather(*(agent.flush() for agent in agents))

    async def close(self) -> None:
        """Call it after `leave_all`."""
        await self._tasks.wait()
        await self._context.logs.close()

    async def _run(self, agent: Agent, node: NodeKey, software: Software, too_soon: bool) -> None:
        try:
            fault = await agent.run()
            if fault and too_soon and agent.workers:
                fault = await agent.run()
        except Exception as error:
            fault = Fault(LaunchError(f"The agent on {node.name} failed: {error!r}"))
        del self._agents[node][software]
        self._bury(agent, fault)

    def _bury(self, agent: Agent, fault: Fault | None) -> None:
        self._retire_logs(agent)
        self._context.post(WorkerRemoved(tuple(agent.workers), fault, with_agent=True))

    def _retire_logs(self, agent: Agent) -> None:
        for name in (*agent.workers, agent.name):
            self._context.logs.retire(name)

    async def _disconnect(self, node: NodeKey, agents: list[asyncio.Task[None]]) -> None:
        await asyncio.gather(*agents, return_exceptions=True)
        for launcher in self._context.launchers:
            await launcher.forget(node)
