"""Stage faults on the Docker Slurm, from tests that run as ``user`` on its login node.

Each context manager undoes its fault, and returns once the cluster is healthy again.
"""

from __future__ import annotations

import os
import shlex
import socket
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any

NODES = ("node01", "node02", "node03", "node07")
ANNEX_NODE = "annex01"
REST_URL = "http://controller:6820"
COMPUTE_ONLY_INTERFACE = "ib0"  # Joins the compute nodes; login and hub cannot reach it.
NO_ADDRESS_INTERFACE = "ib1"  # On login, with no IPv4 address.
SITE_POLICIES = ("no_interactive", "no_mem", "no_exclusive")

# At the awkward site. It starts only with MODULE_LIBRARIES in LD_LIBRARY_PATH.
MODULE_PYTHON = "/opt/module-python/bin/python"
MODULE_LIBRARIES = "/opt/module-python/lib"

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


def processes_of_user(node: str, name: str = "user") -> list[str]:
    """The command lines of ``user``'s live processes on ``node``."""
    listing = as_root(node, "ps -ww -e -o user=,stat=,args=")
    rows = (line.split(None, 2) for line in listing.splitlines())
    return [args for user, state, args in rows if user == name and not state.startswith("Z")]


def run_on(
    host: str,
    argv: Sequence[str | Path],
    *,
    cwd: str | Path = "/src",
    env: Mapping[str, str] | None = None,
    **popen_options: Any,
) -> subprocess.Popen[Any]:
    """Start ``argv`` on ``host`` as ``user``, with this Python first on its PATH.

    ``env`` is added to a fresh ssh session's environment. Signals sent through the result
    reach the remote process; if one ends it, the return code is ssh's 255.
    """
    variables = {"PATH": f"{Path(sys.executable).parent}:/usr/local/bin:/usr/bin:/bin"}
    variables.update(env or {})
    command = ["env", f"--chdir={cwd}", *(f"{name}={value}" for name, value in variables.items())]
    return _RemoteProcess(host, [*command, *map(os.fspath, argv)], **popen_options)


class _RemoteProcess(subprocess.Popen[Any]):
    def __init__(self, host: str, argv: list[str], **popen_options: Any) -> None:
        self._host = host
        self._pid_file = f"/tmp/.run-on-{uuid.uuid4().hex}"
        script = f"echo $$ >{self._pid_file} && exec {shlex.join(argv)}"
        popen_options.setdefault("stdin", subprocess.DEVNULL)
        super().__init__(["ssh", "-oBatchMode=yes", host, script], **popen_options)

    def send_signal(self, sig: int) -> None:
        def started_or_over() -> bool:
            return self.poll() is not None or bool(self._remote_pid())

        _wait_until(started_or_over, f"nothing started on {self._host}")
        if self.returncode is None:
            as_root(self._host, f"kill -{int(sig)} {self._remote_pid()} || true")

    def _remote_pid(self) -> str:
        return as_root(self._host, f"cat {self._pid_file} || true").strip()


@contextmanager
def site_policy(name: str) -> Iterator[None]:
    """The main cluster's submission filter enforces one of ``SITE_POLICIES``."""
    if name not in SITE_POLICIES:
        raise ValueError(f"{name!r} is not one of {SITE_POLICIES}")
    file = f"/etc/slurm/policies/{name}"
    with _changed("controller", f"touch {file}", undo=f"rm {file}"):
        yield


@contextmanager
def link_down(node: str) -> Iterator[None]:
    """The node is cut off: packets vanish, and its processes carry on."""
    # If Slurm has set the node down meanwhile, it would not try it again for minutes.
    resume = f"scontrol update NodeName={node} State=RESUME 2>/dev/null || true"
    with _recovering(node), _changed("controller", "true", undo=resume), _unplugged(node):
        yield


@contextmanager
def power_off(node: str) -> Iterator[None]:
    """The node dies without a word to anyone, and boots afterwards with its jobs lost."""
    with _recovering(node), ExitStack() as afterwards, _unplugged(node):
        afterwards.callback(_boot, node)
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


def munge_down(host: str = "login") -> AbstractContextManager[None]:
    """Slurm's commands on that host cannot authenticate."""
    stop = "pid=$(</run/munge/munged.pid); kill $pid; while [ -e /proc/$pid ]; do sleep 0.05; done"
    return _changed(host, stop, undo="rig-start munged")


def laptop_cut_off() -> AbstractContextManager[None]:
    return _unplugged("laptop")


def submissions_only_from_login() -> AbstractContextManager[None]:
    def update(hosts: str) -> str:
        names = "$(sinfo --noheader --format=%R)"
        return (
            f"for name in {names}; do scontrol update PartitionName=$name AllocNodes={hosts}; done"
        )

    # Slurm goes by the name that the address has.
    name = (
        as_root("controller", "getent hosts $(getent hosts login | cut -d' ' -f1)")
        .split()[1]
        .split(".")[0]
    )
    return _changed("controller", update(f"login,{name}"), undo=update("ALL"))


def driver_cut_off() -> AbstractContextManager[None]:
    """The login host, where the tests run, loses the network."""
    return _unplugged("login")


def partition_drained(name: str) -> AbstractContextManager[None]:
    update = f"scontrol update PartitionName={name} State="
    return _changed("controller", f"{update}DRAIN", undo=f"{update}UP")


def grace_time(partition: str, seconds: int) -> AbstractContextManager[None]:
    update = f"scontrol update PartitionName={partition} GraceTime="
    return _changed("controller", f"{update}{seconds}", undo=f"{update}0")


def qos_limit(qos: str, limit: str, value: object) -> AbstractContextManager[None]:
    modify = f"sacctmgr -i modify qos {qos} set {limit}="
    return _changed("controller", f"{modify}{value}", undo=f"{modify}-1")


def private_data(what: str) -> AbstractContextManager[None]:
    """At the awkward site, users cannot see "nodes" or "partitions" either."""

    def edit(old: str, new: str) -> str:
        answers = "until scontrol ping >/dev/null; do sleep 0.1; done"
        change = f"sed -i 's/^PrivateData={old}/PrivateData={new}/' /etc/slurm/slurm.conf"
        return f"{change} && scontrol reconfigure && {answers}"

    return _changed("controller", edit("", f"{what},"), undo=edit(f"{what},", ""))


@contextmanager
def others_hold(*jobs: str) -> Iterator[None]:
    """The user `other` has a running job with each of these strings of sbatch's options."""
    submit = "runuser -u other -- sbatch --chdir=/ --output=/dev/null --wrap='sleep 900'"
    queued = "squeue --noheader --user=other --states=PENDING"
    change = " && ".join(f"{submit} {options}" for options in jobs)
    with _changed("controller", change, undo="scancel --user=other"):
        _wait_until(lambda: not as_root("controller", queued), "the other user's jobs did not run")
        yield


def others_keep_busy(seed: int = 0) -> AbstractContextManager[None]:
    """The user `other` keeps most CPUs in use, with a stream of short jobs."""
    start = f"setpriv --reuid other --regid other --clear-groups rig-busy {seed} &>/dev/null &"
    stop = "pid=$(</run/busy.pid); kill $pid; while [ -e /proc/$pid ]; do sleep 0.05; done"
    return _changed(
        "controller", f"{start} echo $! >/run/busy.pid", undo=f"{stop}; scancel --user=other"
    )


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


def mounted(host: str, folder: Path, options: str) -> AbstractContextManager[None]:
    """On that host alone, an empty tmpfs with these options covers the folder."""
    path = shlex.quote(str(folder))
    return _changed(host, f"mount -t tmpfs -o {options} tmpfs {path}", undo=f"umount -l {path}")


@contextmanager
def slow_files(*nodes: str) -> Iterator[Callable[[], int]]:
    """On those nodes, each metadata call under this Python's prefix takes a millisecond.

    It yields a function that gives the number of such calls so far, on all of them.
    """
    counter = "/run/slow-files"
    mount = f"{sys.executable} -IS /src/containers/host/slow_files.py {sys.prefix} {counter}"
    with ExitStack() as stack:
        for node in nodes:
            stack.enter_context(_changed(node, mount, undo=f"umount -l {sys.prefix}"))
        yield lambda: sum(int(as_root(node, f"od -An -tu8 {counter}")) for node in nodes)


def login_script(node: str, line: str) -> AbstractContextManager[None]:
    """Login shells on ``node`` run this line."""
    file = "/etc/profile.d/staged.sh"
    return _changed(node, f"echo {shlex.quote(line)} >{file}", undo=f"rm {file}")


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


def _boot(node: str) -> None:
    # Slurm would take minutes to miss the jobs of a node that it never saw go down.
    as_root("controller", f"scontrol update NodeName={node} State=DOWN Reason='power cut'")
    as_root(node, "rig-start sshd slurmd")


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
