"""The agent: import once, then start and stop workers on request until the driver disconnects."""

import asyncio
import contextlib
import json
import os
import signal
import sys
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import dask.config
import psutil
from dask.utils import parse_timedelta
from distributed.compatibility import asyncio_run
from distributed.config import get_loop_factory
from distributed.diskutils import WorkDir, WorkSpace
from tornado.ioloop import PeriodicCallback

from . import forking, hardware, keys, network, preload, usage, warm, worker
from .lease import GUARD
from .outdated import LoadedFiles
from .protocol import AgentConfig
from .reporting import Reporter, report_now
from .supervisor import AgentContext, WorkerSupervisor, make_nannies_fork

_GUARD_SECONDS = 0.1
# For the Nannies only. Each would measure this same process, and nobody reads the figures.
_NO_MONITORING = {
    "distributed.admin.system-monitor.disk": False,
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.diagnostics.nvml": False,
    "distributed.worker.profile.enabled": False,
}


class _Monitor:
    """Checks every worker's memory, and reports their use. One timer for all: waking up costs."""

    def __init__(self, supervisors: dict[str, WorkerSupervisor], report: Reporter) -> None:
        self._supervisors, self._report = supervisors, report
        self._descendants = usage.Descendants()
        self._began = self._reported_at = time.monotonic()

    def check(self) -> None:
        guards = [supervisor.memory for supervisor in self._supervisors.values()]
        self._descendants.update({tree.pid: tree for guard in guards if (tree := guard.tree())})
        for guard in guards:
            asyncio.get_running_loop().call_soon(guard.check)
        now = time.monotonic()
        if guards and now - self._reported_at >= usage.report_interval(now - self._began):
            self._reported_at = now
            self.report(self._supervisors)

    def report(self, supervisors: dict[str, WorkerSupervisor]) -> None:
        if self._report.backlogged:
            return
        meters = defaultdict(list)
        for name, supervisor in supervisors.items():
            meters[name.rpartition("-")[0]].append(supervisor.memory.take_meter())
        self._report("used", kinds={kind: usage.totals(its) for kind, its in meters.items()})


def main(config: AgentConfig) -> None:
    # From here on, whatever is printed goes to the log and nothing else reads the driver's lines.
    to_driver, from_driver = os.dup(1), os.dup(0)
    os.dup2(2, 1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    try:
        warm.import_all(config)
    except warm.StartsThreads as error:
        report_now(to_driver, "threaded", module=str(error))
        os._exit(0)
    security = keys.unpack(config["keys"], config["plain_within_host"])
    scratch = _lock_scratch_folder()
    temporary_folders, key_arguments = [scratch.dir_path], []
    if config["command"] and config["keys"]:
        folder = Path(os.path.expandvars(config["key_directory"] or scratch.dir_path)).expanduser()
        temporary_folders.append(tempfile.mkdtemp(dir=folder))
        key_arguments = _write_keys(config["keys"], Path(temporary_folders[-1]))
    dask.config.set(
        {
            "distributed.client.security-loader": keys.LOADER,
            "distributed.worker.use-file-locking": False,  # `scratch` is locked as a whole
        }
    )

    def entry(*arguments: Any) -> None:
        os.close(to_driver)
        os.close(from_driver)
        worker.main(security, *arguments)

    preload.fill_caches(security)
    warm.freeze()
    forker = forking.Forker(entry, temporary_folders)
    make_nannies_fork()
    dask.config.set(_NO_MONITORING)
    context = AgentContext(
        config,
        forker,
        Reporter(to_driver),
        security,
        scratch.dir_path,
        key_arguments,
        hardware.cpus_in_topology_order(),
    )
    asyncio_run(_serve(context, from_driver, temporary_folders), loop_factory=get_loop_factory())


async def _serve(context: AgentContext, from_driver: int, temporary_folders: list[str]) -> None:
    loop = asyncio.get_running_loop()
    messages: asyncio.Queue[dict[str, Any] | None] = asyncio.Queue()
    threading.Thread(
        target=_listen,
        args=(from_driver, lambda message: loop.call_soon_threadsafe(messages.put_nowait, message)),
        daemon=True,
    ).start()
    # The socket becomes readable when the fork server dies.
    loop.add_reader(context.forker.socket, forking.clean_up, temporary_folders)
    loop.add_signal_handler(signal.SIGHUP, forking.clean_up, temporary_folders)
    loop.add_signal_handler(signal.SIGTERM, messages.put_nowait, None)
    supervisors: dict[str, WorkerSupervisor] = {}
    monitor = _Monitor(supervisors, context.report)
    loaded = LoadedFiles(context.config["imports"], context.config["libraries"])

    async def supervise(name: str) -> None:
        await supervisors[name].run()
        monitor.report({name: supervisors.pop(name)})

    seconds = parse_timedelta(dask.config.get("distributed.worker.memory.monitor-interval"))
    PeriodicCallback(monitor.check, 1000 * seconds).start()
    context.report("ready", **hardware.measure())
    async with asyncio.TaskGroup() as group:
        while message := await messages.get():
            if message["op"] == "start":
                _check_interface(context, tuple(message["probe"]))
                for booking in message["workers"]:
                    supervisors[booking["name"]] = WorkerSupervisor(
                        context, booking, message["scheduler"]
                    )
                    group.create_task(supervise(booking["name"]))
            elif message["op"] == "flush":
                for supervisor in supervisors.values():
                    supervisor.output.flush()
                context.report("flushed")
            elif message["op"] == "list":
                found = {name: one.running_tasks() for name, one in supervisors.items()}
                context.report("running", tasks={n: k for n, k in found.items() if k is not None})
            elif message["op"] == "check":
                context.report("checked", outdated=await asyncio.to_thread(loaded.have_changed))
            elif message["op"] == "lend" and message["name"] in supervisors:
                supervisors[message["name"]].memory.answer(message["loan"], message["hand_over"])
            elif message["op"] == "stop" and message["name"] in supervisors:
                supervisors[message["name"]].stop()
        # Slurm's notice ends the login or signals the agent. The workers may yet save their data.
        context.report("ending")
        while supervisors and _is_guarded():
            await asyncio.sleep(_GUARD_SECONDS)
        forking.clean_up(temporary_folders)


def _is_guarded() -> bool:
    """The guard sends SIGHUP as soon as the server has no more use for the agent, or is gone."""
    with contextlib.suppress(psutil.Error):
        guard = os.environ.get(GUARD)
        return bool(guard and psutil.Process(int(guard)).status() != psutil.STATUS_ZOMBIE)
    return False


def _check_interface(context: AgentContext, driver: tuple[str, int]) -> None:
    options = context.config["options"]
    if (name := options.get("interface")) and (reason := network.why_unusable(name, driver)):
        del options["interface"]
        text = f"Workers do not use interface {name!r}: {reason}. They found another route."
        context.report("notice", text=text)


def _listen(descriptor: int, deliver: Callable[[Any], object]) -> None:
    try:
        for line in os.fdopen(descriptor, "rb"):
            deliver(json.loads(line))
    finally:
        deliver(None)


def _lock_scratch_folder() -> WorkDir:
    """Make a locked folder for this agent. Dask removes those whose owners have died."""
    base = os.environ.pop("DASK_SLURMPOOL_SCRATCH", None) or dask.config.get("temporary-directory")
    base = Path(base or tempfile.gettempdir(), "dask-scratch-space")
    try:
        return WorkSpace(str(base)).new_work_dir(prefix="agent-")  # type: ignore[no-any-return]
    except OSError as error:
        sys.exit(f"The scratch folder {base} is unusable: {error}. Set `local_directory`.")


def _write_keys(contents: dict[str, Any], folder: Path) -> list[str]:
    """Write the keys to a private `folder`, since a `worker_command` takes them as files."""
    arguments = []
    for flag, key in ("ca-file", "ca_file"), ("cert", "worker_cert"), ("key", "worker_key"):
        if text := contents[f"tls_{key}"]:
            (folder / key).write_text(text)
            arguments.append(f"--tls-{flag}={folder / key}")
    return arguments
