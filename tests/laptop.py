"""Drive a Python in a terminal on the Docker Slurm's `laptop`, as the user `ada` would."""

import ast
import contextlib
import json
import re
import secrets
import shlex
import socket

from docker_slurm import as_root
from support import eventually

SITE = "ssh://hpc"
SITE_PYTHON = "/opt/sw/python/bin/python"

_PROMPT, _DONE = b"Password: ", re.compile(rb"<(value|error)>(.*)</done>", re.S)
# Runs each line, and prints the value of its last expression.
_CELLS = """\
import ast, json, os, sys
print(f"<value>{os.getpid()}</done>")
for _line in sys.stdin:
    try:
        *_first, _last = ast.parse(json.loads(_line)).body
        if not isinstance(_last, ast.Expr):
            _first, _last = [*_first, _last], ast.parse("None").body[0]
        exec(compile(ast.Module(_first, []), "cell", "exec"))
        print(f"<value>{eval(compile(ast.Expression(_last.value), 'cell', 'eval'))!r}</done>")
    except BaseException as _error:
        print(f"<error>{type(_error).__name__}: {_error}</done>")
"""


class CellError(Exception):
    """A cell raised."""


def one_time_code():
    as_root("login", f"touch /run/codes/{(code := secrets.randbelow(10**8))}")
    return code


class Terminal:
    """Call it with a cell's source. It types a new code at each prompt, and counts those."""

    def __init__(self):
        self.prompts, self.shown = 0, ""
        name = f"/var/lib/rig/terminal-{secrets.token_hex(4)}"
        variables = "HOME=/Users/ada PATH=/usr/bin:/bin LANG=C.UTF-8 ONLY_ON_THE_LAPTOP=1"
        python = f"/opt/laptop/python/bin/python -uc {shlex.quote(_CELLS)}"
        as_ada = "setpriv --reuid ada --regid ada --clear-groups"
        script = f"cd /Users/ada; exec {as_ada} env -i {variables} {python}"
        listen = f"UNIX-LISTEN:{name},user=user,mode=600"
        run = f"'EXEC:sh {name}.sh,pty,setsid,ctty,stderr,echo=0'"
        as_root(
            "laptop",
            f"echo {shlex.quote(script)} >{name}.sh; socat {listen} {run} &>/dev/null &",
        )
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(150)
        eventually(lambda: self._socket.connect_ex(name) == 0)
        self.pid = self._answer()
        self("from dask_slurmpool import SlurmCluster, WorkerKind")

    def __call__(self, source):
        self._socket.sendall(json.dumps(source).encode() + b"\n")
        return self._answer()

    def press_ctrl_c_during(self, source):
        """`source` prints "now" when it is time."""
        self._socket.sendall(json.dumps(source).encode() + b"\n")
        output = b""
        while b"now" not in output:  # the last answer's line ending may come first
            output += (chunk := self._socket.recv(1 << 16))
            assert chunk, f"Python has exited: {output!r}"
        self._socket.sendall(b"\x03")
        return self._answer()

    def kill(self):
        as_root("laptop", f"kill -KILL {self.pid} || true")

    def close(self):
        self.kill()
        self._socket.close()

    def _answer(self):
        output, answered = b"", 0
        while not (done := _DONE.search(output)):
            chunk = self._socket.recv(1 << 16)
            assert chunk, f"Python has exited: {output!r}"
            output += chunk
            if output.count(_PROMPT) > answered:
                answered += 1
                self._socket.sendall(b"%d\n" % one_time_code())
        self.prompts += answered
        self.shown += output.decode()
        if done[1] == b"error":
            raise CellError(done[2].decode().replace("\r", ""))
        with contextlib.suppress(ValueError, SyntaxError):
            return ast.literal_eval(done[2].decode())
        return done[2].decode()
