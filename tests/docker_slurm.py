"""Stage faults on the Docker Slurm, from tests that run as ``user`` on its login node.

Each context manager undoes its fault, and returns once the cluster is healthy again.
"""

from __future__ import annotations

import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

NODES = ("node01", "node02", "node03", "node07")

_SHARED = Path("/var/lib/rig")
_HOST_KEY = "/etc/ssh/ssh_host_ed25519_key"
_USABLE_STATES = {"idle", "mix", "alloc", "plnd"}


def as_root(host: str, shell_command: str) -> str:
    """Run a bash command as root on ``host`` and return its stdout; raise if it fails.

    It goes through a socket in a shared volume, so it works while the host's link is down.
    """
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(300)
        connection.connect(str(_SHARED / f"{host}.sock"))
        connection.sendall(shell_command.encode() + b"\0")
        with connection.makefile("rb") as stream:
            reply = stream.read().decode(errors="replace")
    status, _, rest = reply.partition("\0")
    stdout, _, stderr = rest.rpartition("\0")
    if status != "0":
        raise RuntimeError(f"{shell_command!r} on {host} ended with {status}: {stderr or stdout}")
    return stdout


def processes_of_user(node: str) -> list[str]:
    """The command lines of ``user``'s live processes on ``node``."""
    listing = as_root(node, "ps -ww -e -o user=,stat=,args=")
    rows = (line.split(None, 2) for line in listing.splitlines())
    return [args for user, state, args in rows if user == "user" and not state.startswith("Z")]


@contextmanager
def link_down(node: str) -> Iterator[None]:
    """The node is cut off: packets vanish, and its processes carry on."""
    with _recovering(node), _unplugged(node):
        yield


@contextmanager
def power_off(node: str) -> Iterator[None]:
    """The node dies without a word to anyone, and boots again afterwards."""
    with _recovering(node), ExitStack() as boot, _unplugged(node):
        boot.callback(as_root, node, "rig-start sshd slurmd")
        as_root(node, "rig-crash")
        yield


@contextmanager
def controller_down() -> Iterator[None]:
    """slurmctld is stopped. Jobs keep running, and it remembers them afterwards."""
    with (
        _recovering(*NODES),
        _changed("controller", "rig-stop slurmctld", undo="rig-start slurmctld"),
    ):
        yield


@contextmanager
def ssh_refused(*nodes: str) -> Iterator[None]:
    """sshd on these nodes refuses to authenticate ``user``. Open connections stay."""
    with ExitStack() as stack:
        for node in nodes:
            stack.enter_context(_sshd_setting(node, "DenyUsers user"))
        yield


@contextmanager
def apptainer_missing(*nodes: str) -> Iterator[None]:
    """``apptainer`` is not on PATH on these nodes, short of ``module load apptainer``."""
    wrapper, hidden = "/usr/local/bin/apptainer", "/root/apptainer"
    with ExitStack() as stack:
        for node in nodes:
            stack.enter_context(
                _changed(node, f"mv {wrapper} {hidden}", undo=f"mv {hidden} {wrapper}")
            )
        yield


@contextmanager
def host_key_changed(node: str) -> Iterator[None]:
    """The node shows an ssh host key other than the one in the known hosts."""
    change = f"rm {_HOST_KEY} && ssh-keygen -q -t ed25519 -N '' -f {_HOST_KEY} && rig-reload-sshd"
    undo = f"cp {_SHARED}/keys/{node} {_HOST_KEY} && rm {_HOST_KEY}.pub && rig-reload-sshd"
    with _changed(node, change, undo=undo):
        yield


@contextmanager
def _changed(host: str, change: str, *, undo: str) -> Iterator[None]:
    as_root(host, change)
    try:
        yield
    finally:
        as_root(host, undo)


@contextmanager
def _sshd_setting(node: str, line: str) -> Iterator[None]:
    file = "/etc/ssh/sshd_config.d/fault.conf"
    change = f"echo '{line}' >{file} && rig-reload-sshd"
    with _changed(node, change, undo=f"rm {file} && rig-reload-sshd"):
        yield


@contextmanager
def _unplugged(node: str) -> Iterator[None]:
    with _changed(node, "rig-link down", undo="rig-link up"):
        yield


@contextmanager
def _recovering(*nodes: str) -> Iterator[None]:
    try:
        yield
    finally:
        _wait_until(lambda: all(map(_is_usable, nodes)), f"{', '.join(nodes)} did not recover")


def _is_usable(node: str) -> bool:
    command = ["sinfo", "--noheader", "--format=%t", "--partition=shared", f"--nodes={node}"]
    state = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    return state.strip().rstrip("-") in _USABLE_STATES


def _wait_until(condition: Callable[[], bool], failure: str, timeout: float = 120) -> None:
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(failure)
        time.sleep(0.2)
