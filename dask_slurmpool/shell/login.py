"""One login by the user's own OpenSSH, so that whatever lets `ssh` in lets the driver in.

Its calls block, since a prompt must come in the user's own thread. The one session first runs
scripts, then carries messages to a program, and last becomes a tunnel.
"""

import contextlib
import math
import os
import selectors
import shlex
import socket
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from ..model.tunables import COMMAND_TIMEOUT
from . import relay, ssh_config
from .base import LoginRefused, ShellError, framed
from .forks import keep_from_children
from .prompts import Prompts

# Starts each line that is ours, among whatever a login's scripts print.
MARK = "slurmpool:"
_RUN_SCRIPTS = 'while IFS= read -r -d "" script; do eval "$script"; done'
_ALIVE_EVERY = 5


class Login:
    """A login shell at the site."""

    def __init__(self, site: str, may_ask: bool, silence: float) -> None:
        """ssh gives the site up after `silence` seconds."""
        self._host, given = ssh_config.address(site)
        options = {
            "User": given.get("username"),
            "Port": given.get("port"),
            "ClearAllForwardings": "yes",
            "RemoteCommand": "none",
            "ServerAliveInterval": _ALIVE_EVERY,
            "ServerAliveCountMax": math.ceil(silence / _ALIVE_EVERY),
        }
        words = [f"-o{name}={value}" for name, value in options.items() if value]
        command = f"bash -lc {shlex.quote(_RUN_SCRIPTS)}"
        self._errors: deque[str] = deque(maxlen=20)
        self._unread = b""
        self._lifeline: socket.socket | None = None
        try:
            prompts = Prompts(may_ask)
        except OSError as error:
            raise ShellError(f"ssh cannot be given a way to prompt: {error}") from None
        with contextlib.closing(prompts):
            self._start(["ssh", "-T", "-x", *words, "--", self._host, command], prompts.variables)
            try:
                self.send_script(f"echo; echo {MARK}")
                self.receive(2 * COMMAND_TIMEOUT, prompts)
            except BaseException as error:
                self._ssh.terminate()
                self.close()
                if isinstance(error, ShellError):
                    kind = LoginRefused if prompts.asked else type(error)
                    raise kind(f"ssh to {self._host} failed: {error}") from None
                raise
        self.asked = prompts.asked

    def send_script(self, script: str) -> None:
        self.send(framed(script))

    def send(self, data: bytes) -> None:
        with contextlib.suppress(OSError):  # `receive` says why
            self._to_ssh.sendall(data)

    def receive(
        self, timeout: float | None = COMMAND_TIMEOUT, prompts: Prompts | None = None
    ) -> str:
        """What follows the mark on the next line that has one."""
        for line in self._lines(timeout, prompts):
            _, mark, text = line.partition(MARK)
            if mark:
                return text.strip()
        self._watcher.join(2)
        raise ShellError("".join(self._errors).strip() or "the connection was lost")

    def become_tunnel(self, listener: socket.socket, silence: float) -> None:
        """Once the other end is about to run the relay, and has printed nothing of it."""
        self._lifeline, theirs = socket.socketpair()
        keep_from_children(self._lifeline, owner=self)
        kept = listener.fileno(), theirs.fileno()
        with theirs, self._to_ssh, self._from_ssh:
            self.send(b"\n")
            process = subprocess.Popen(
                relay_argv(silence, "near", *kept),
                stdin=self._from_ssh.fileno(),
                stdout=self._to_ssh.fileno(),
                stderr=subprocess.DEVNULL,
                pass_fds=kept,
                start_new_session=True,
            )
        threading.Thread(target=process.wait, daemon=True).start()

    def close(self) -> None:
        """ssh ends with its input. It is not killed, since it may be the master of other logins."""
        for end in filter(None, (self._to_ssh, self._from_ssh, self._lifeline)):
            end.close()

    def _start(self, argv: list[str], variables: dict[str, str]) -> None:
        (self._to_ssh, its_input), (self._from_ssh, its_output) = (
            socket.socketpair() for _ in range(2)
        )
        with its_input, its_output:
            try:
                self._ssh = subprocess.Popen(
                    argv,
                    stdin=its_input.fileno(),
                    stdout=its_output.fileno(),
                    stderr=subprocess.PIPE,
                    text=True,
                    errors="replace",
                    env=os.environ | variables,
                    start_new_session=True,
                )
            except OSError as error:
                self.close()
                raise ShellError(f"ssh cannot be run: {error}") from None
        self._watcher = threading.Thread(target=self._keep_errors, daemon=True)
        self._watcher.start()

    def _keep_errors(self) -> None:
        with self._ssh:
            for line in self._ssh.stderr or ():
                self._errors.append(line)

    def _lines(self, timeout: float | None, prompts: Prompts | None) -> Iterator[str]:
        while True:
            while b"\n" in self._unread:
                line, _, self._unread = self._unread.partition(b"\n")
                yield line.decode(errors="replace")
            if not (ready := readable([self._from_ssh, *filter(None, [prompts])], timeout)):
                raise ShellError(f"no answer within {timeout:g} s. {''.join(self._errors)}")
            if prompts and prompts in ready:
                prompts.answer()
                continue
            chunk = b""
            with contextlib.suppress(ConnectionError):
                chunk = self._from_ssh.recv(1 << 16)
            if not chunk:
                return
            self._unread += chunk


def readable(sources: Sequence[Any], timeout: float | None) -> list[Any]:
    with selectors.DefaultSelector() as selector:
        for source in sources:
            selector.register(source, selectors.EVENT_READ)
        return [key.fileobj for key, _ in selector.select(timeout)]


def relay_argv(*arguments: object) -> list[str]:
    return [sys.executable, "-I", "-S", relay.__file__, *map(str, arguments)]
