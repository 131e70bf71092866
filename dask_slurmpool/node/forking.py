"""The fork server: the process that workers are forked from. It never has a second thread.

It outlives the agent's main process for long enough to kill every process that workers started.
"""

import asyncio
import contextlib
import ctypes
import os
import select
import shutil
import signal
import socket
import sys
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import NoReturn

import psutil

from . import entropy

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_EXIT_WAIT_SECONDS = 1
_SPARE_AFTER_SECONDS = 0.5  # so that it takes no time from the workers that are starting
_libc = ctypes.CDLL(None)

Entry = Callable[[Connection, int, int], None]


class Forker:
    """The client of the fork server. Each new process runs `entry(channel, output, running)`."""

    def __init__(self, entry: Entry, temporary_folders: Sequence[str]) -> None:
        self.socket, theirs = socket.socketpair()
        self._spare: socket.socket | None = None
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)
        if os.fork() == 0:
            self.socket.close()
            try:
                _serve(theirs, entry)
            finally:
                clean_up(temporary_folders)
        theirs.close()

    def fork(self, output: int, running: int) -> Connection:
        """The channel to a new process. It yields ("pid", n) first and ("exit", code) last."""
        ours, self._spare = self._spare or self._request_fork(), None
        with ours:
            try:
                socket.send_fds(ours, [b"f"], [output, running])
            except BrokenPipeError:  # something killed the spare
                return self.fork(output, running)
            asyncio.get_running_loop().call_later(_SPARE_AFTER_SECONDS, self._prefork)
            return Connection(ours.detach())

    def _prefork(self) -> None:
        """Forking is a quarter of a lone worker's start, so the next is forked in advance."""
        self._spare = self._spare or self._request_fork()

    def _request_fork(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self.socket, [b"f"], [theirs.fileno()])
        return ours


def clean_up(temporary_folders: Sequence[str]) -> NoReturn:
    """Kill every descendant, remove their folders, and exit."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    descendants = psutil.Process().children(recursive=True)
    for process in descendants:
        with contextlib.suppress(psutil.Error):
            process.kill()
    for folder in temporary_folders:
        shutil.rmtree(folder, ignore_errors=True)
    # Slurm sleeps for a second if a step's task ends before the rest of its processes.
    psutil.wait_procs(descendants, _EXIT_WAIT_SECONDS)
    os._exit(0)


def _serve(requests: socket.socket, entry: Entry) -> None:
    os.setsid()
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # so that tasks' orphaned processes stay descendants
    signals, wakeup = socket.socketpair()
    wakeup.setblocking(False)
    signal.set_wakeup_fd(wakeup.fileno(), warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    channels: dict[int, Connection] = {}
    while True:
        ready = select.select([requests, signals], [], [])[0]
        if signals in ready:
            signals.recv(4096)
            _reap(channels)
        if requests in ready:
            message, descriptors, _, _ = socket.recv_fds(requests, 1, 1)
            if not message:
                return
            channel = Connection(descriptors[0])
            if (pid := os.fork()) == 0:
                signal.set_wakeup_fd(-1)
                for inherited in (requests, signals, wakeup):
                    inherited.close()
                for other in channels.values():
                    other.close()
                _run_child(entry, channel)
            channels[pid] = channel


def _run_child(entry: Entry, channel: Connection) -> NoReturn:
    code = 1
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.setpgid(0, 0)
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        channel.send(("pid", os.getpid()))
        entropy.reseed()
        with socket.socket(fileno=os.dup(channel.fileno())) as same:
            descriptors = socket.recv_fds(same, 1, 2)[1]
        if descriptors:  # a spare process gets none if the agent ends first
            entry(channel, *descriptors)
        code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
        os._exit(code)


def _reap(channels: dict[int, Connection]) -> None:
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            pid, status = ended
            if channel := channels.pop(pid, None):
                with contextlib.suppress(OSError):
                    os.killpg(pid, signal.SIGKILL)  # also kill its tasks' children
                with channel, contextlib.suppress(OSError):
                    channel.send(("exit", os.waitstatus_to_exitcode(status)))


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        _libc.prctl(option, value, 0, 0, 0)
