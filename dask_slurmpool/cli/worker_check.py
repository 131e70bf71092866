"""For `doctor`: run a task on one real worker, and say what is amiss with it."""

import asyncio
import os
import re
import socket
from pathlib import Path, PurePosixPath
from typing import Any

import click
import psutil
from distributed import Client

from ..cluster import SlurmCluster
from ..errors import SlurmPoolError
from ..ui.text import printable_lines

_IN_THIS_PROCESS: dict[str, Any] = {"server": "driver", "shutdown_on_close": True}
_WORKER_SECONDS = 240
_FIREWALL = "If a firewall is in the way, open a port and name it in `scheduler_options`."
_BUILD_ONE = "`dask-slurmpool image` builds an image that matches this client."
_LOCAL_DISK = "Set `local_directory` to a disk of the node, such as '$TMPDIR' or '/tmp'."
_SHARED_TYPES = re.compile(
    r"nfs|lustre|gpfs|beegfs|ceph|cifs|smb|panfs|weka|gluster|dvs|afs|daos|quobyte|pvfs"
)


def say(result: str, check: str, text: str) -> None:
    colour = {"ok": "green", "FAULT": "red"}.get(result, "yellow")
    click.echo(f"{click.style(f'{result:5}', colour)}  {check:10}  {printable_lines(text, 19)}")


async def try_worker(
    arguments: dict[str, Any], software: str, kind: str | None = None, queueing: float = 0
) -> bool:
    """Whether a cluster with these arguments ran a task. `software` is "image" or "python".

    With the name of a `kind`, everything is told under that check.
    """
    about = f"{kind}: " if kind else ""
    worker_check, software_check = ("kind", "kind") if kind else ("worker", software)
    seconds = _WORKER_SECONDS + queueing
    try:
        async with (
            asyncio.timeout(seconds),
            SlurmCluster(asynchronous=True, **arguments | _IN_THIS_PROCESS) as cluster,
            Client(cluster, asynchronous=True) as client,
        ):
            cluster.scale(1)
            await _wait_for_node(cluster, queueing)
            await cluster.wait_for_workers(1)
            host = await client.submit(socket.gethostname)
            suits, differences = _compare(await client.get_versions())
            if not kind:
                say("ok", software_check, suits)
            if differences:
                say("note", software_check, about + "\n".join([*differences, _BUILD_ONE]))
            joined = f"Joined {cluster.scheduler_address} and ran a task on {host}."
            say("ok", worker_check, about + joined)
            if trouble := await _scratch_trouble(client, host):
                say("note", "scratch", f"{about}{trouble}\n{_LOCAL_DISK}")
    except _StillQueued as error:
        say("FAULT", worker_check, f"{about}{error}")
    except TimeoutError:
        say("FAULT", worker_check, f"{about}None ran a task within {seconds:g} s.\n{_FIREWALL}")
    except SlurmPoolError as error:
        if "but the client" in str(error):
            say("FAULT", software_check, f"{about}{error}\n{_BUILD_ONE}")
        else:
            say("FAULT", worker_check, f"{about}{error}")
    else:
        return True
    return False


class _StillQueued(Exception):
    """The job did not start in the time that the user allows."""


async def _wait_for_node(cluster: SlurmCluster, seconds: float) -> None:
    """Returns once there is a worker, or after `seconds` if its job has started."""
    if not seconds:
        return
    try:
        await asyncio.wait_for(cluster.wait_for_workers(1), seconds)
    except TimeoutError:
        if pending := cluster.ledger.pending:
            reason = pending[0].reason and f" ({pending[0].reason})"
            text = f"No node came within {seconds:g} s{reason}. Give a longer --wait."
            raise _StillQueued(text) from None


def _compare(versions: dict[str, Any]) -> tuple[str, list[str]]:
    ours = versions["client"]["packages"]
    theirs = next(iter(versions["workers"].values()))["packages"]
    python = ".".join(theirs.pop("python").split(".")[:3])
    differences = [
        f"{name}: {version or 'missing'} there, {ours[name]} here"
        for name, version in theirs.items()
        if ours.get(name) not in (None, version)
    ]
    return f"Python {python} and distributed {theirs['distributed']} suit the client.", differences


async def _scratch_trouble(client: Client, host: str) -> str:
    # Only functions that every worker can import are sent.
    assert client.scheduler
    [worker] = (await client.scheduler.identity())["workers"].values()
    folder = await client.submit(os.path.realpath, worker["local_directory"])
    mounts = await client.submit(psutil.disk_partitions, all=True)
    seen_here = host != socket.gethostname() and await asyncio.to_thread(Path(folder).exists)
    return scratch_trouble(folder, {one.mountpoint: one.fstype for one in mounts}, seen_here)


def scratch_trouble(folder: str, mounts: dict[str, str], seen_elsewhere: bool) -> str:
    """What is wrong with a worker's own folder, given the type of each mount on its node."""
    path = PurePosixPath(folder)
    fstype = next((mounts[str(one)] for one in (path, *path.parents) if str(one) in mounts), "")
    base = str(path).partition("/dask-scratch-space")[0]
    if seen_elsewhere or _SHARED_TYPES.match(fstype.removeprefix("fuse.")):
        return f"Workers spill to {base}, on a shared file system ({fstype}). That is slow for all."
    if fstype in ("tmpfs", "ramfs"):
        return f"Workers spill to {base}, which is in memory ({fstype}), so spilling frees none."
    return ""
