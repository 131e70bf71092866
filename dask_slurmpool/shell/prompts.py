"""Show OpenSSH's prompts in the driver's terminal or notebook.

ssh runs in a session of its own, where Ctrl-C does not reach it, and so has no terminal. It runs
the program in SSH_ASKPASS instead, and ours hands each prompt to the driver.
"""

import getpass
import json
import os
import secrets
import shlex
import socket
import sys
import tempfile
from pathlib import Path

from .base import LoginRefused

_ASKPASS = """\
import json, os, socket, sys
with socket.create_connection(("127.0.0.1", int(os.environ["SLURMPOOL_PROMPT_PORT"]))) as driver:
    asked = os.environ["SLURMPOOL_PROMPT_TOKEN"], os.environ.get("SSH_ASKPASS_PROMPT"), sys.argv[1]
    driver.sendall(json.dumps(asked).encode() + b"\\n")
    answer = driver.makefile().readline()
sys.stdout.write(answer)
sys.exit(not answer)
"""


class Prompts:
    """Answers one ssh process. `select` on it, and call `answer` when it is ready."""

    def __init__(self, may_ask: bool) -> None:
        self.asked = False
        self._may_ask, self._token = may_ask, secrets.token_hex(16)
        self._listener = socket.create_server(("127.0.0.1", 0))
        # Not under /tmp, where programs may not be allowed to run.
        (cache := Path.home() / ".cache" / "dask-slurmpool").mkdir(0o700, True, exist_ok=True)
        self._folder = tempfile.TemporaryDirectory(dir=cache)
        self._program = Path(self._folder.name, "askpass")
        python = shlex.join([sys.executable, "-I", "-S", "-c", _ASKPASS])
        self._program.write_text(f'#!/bin/sh\nexec {python} "$@"\n')
        self._program.chmod(0o700)

    @property
    def variables(self) -> dict[str, str]:
        if os.environ.get("SSH_ASKPASS_REQUIRE") in ("force", "prefer") and self._may_ask:
            self.asked = True  # perhaps, by a program that the user has chosen
            return {}
        return {
            "SSH_ASKPASS": str(self._program),
            "SSH_ASKPASS_REQUIRE": "force",
            "DISPLAY": os.environ.get("DISPLAY") or ":0",  # what forces it before OpenSSH 8.4
            "SLURMPOOL_PROMPT_PORT": str(self._listener.getsockname()[1]),
            "SLURMPOOL_PROMPT_TOKEN": self._token,
        }

    def fileno(self) -> int:
        return self._listener.fileno()

    def answer(self) -> None:
        with self._listener.accept()[0] as connection, connection.makefile() as stream:
            connection.settimeout(5)
            try:
                token, style, prompt = json.loads(stream.readline(1 << 16))
            except (OSError, ValueError, TypeError):
                return
            if secrets.compare_digest(str(token).encode(), self._token.encode()):
                connection.sendall(f"{self._ask(style, prompt)}\n".encode())

    def close(self) -> None:
        self._listener.close()
        self._folder.cleanup()

    def _ask(self, style: str | None, prompt: str) -> str:
        if style == "none":  # such as to touch a hardware key
            self.asked = True
            print(prompt, file=sys.stderr)
            return ""
        if self._may_ask and _has_user():
            self.asked = True
            is_question = style == "confirm" or "(yes/no" in prompt
            try:
                return input(prompt) if is_question else getpass.getpass(prompt)
            except (EOFError, NotImplementedError):  # the second is a notebook's, with no input
                pass
        if "passphrase" in prompt:  # ssh goes on to its next key
            return ""
        raise LoginRefused(f"it asks {prompt.strip()!r}, and there is nobody here to answer")


def _has_user() -> bool:
    """Without a terminal, `getpass` would take a line of the program's own input."""
    ipython = sys.modules.get("IPython")
    if ipython and hasattr(ipython.get_ipython(), "kernel"):
        return True
    try:
        os.close(os.open(os.ctermid(), os.O_RDWR | os.O_NOCTTY))
    except OSError:
        return False
    return True
