"""How a driver makes the calls of `pools`: in its own process, or at a site over ssh."""

import contextlib
import json
import logging
import secrets
import shlex
import socket
import time
from collections.abc import Sequence
from typing import Any, Protocol

from ..errors import SettingsError, SlurmPoolError
from ..node.network import interfaces
from ..settings.arguments import is_over_ssh
from ..shell.base import LoginRefused, ShellError
from ..shell.forks import keep_from_children
from ..shell.login import MARK, Login, readable
from ..tasks import LoopThread
from . import gateway, pools, records, versions
from .pools import Pool

logger = logging.getLogger("dask_slurmpool")

# A link to a lasting pool is given up this soon, since opening it again costs little.
SILENCE = 30
_CALL_BACK_SECONDS = 1.5


class Access(Protocol):
    """A way to the site's pools."""

    is_far: bool  # whether the site's files and addresses are out of the driver's reach
    needs_user: bool  # whether opening it again takes a prompt

    def call(self, name: str, *arguments: Any) -> Any:
        """The function of that name in `pools`."""

    def route_to(self, pool: Pool) -> str:
        """The address at which this process reaches that scheduler. No call may follow."""

    def reopen(self, may_ask: bool) -> None: ...

    def close(self) -> None: ...


class DirectAccess:
    """For a driver that has the site's home folder."""

    is_far = needs_user = False

    def call(self, name: str, *arguments: Any) -> Any:
        say = [logger.warning] if name in gateway.SPEAKING else []
        with contextlib.closing(LoopThread()) as loop:
            return loop.run(getattr(pools, name)(*arguments, *say))

    def route_to(self, pool: Pool) -> str:
        return f"{pool.record.protocol}://{pool.address}:{pool.record.port}"

    def reopen(self, may_ask: bool) -> None:
        pass

    def close(self) -> None:
        pass


class SshAccess:
    """Through one login, in which a gateway runs until it becomes the tunnel."""

    is_far = True

    def __init__(
        self,
        site: str,
        name: str | None,
        python: Sequence[str] = (),
        silence: float = SILENCE,
        only_looks: bool = False,
    ) -> None:
        """Without a `python`, that of the pool `name` is tried first. Raises `ShellError`."""
        self._site, self._name, self._python, self._silence = site, name, python, silence
        self._only_looks = only_looks  # for pools that exist already
        self._listener: socket.socket | None = None
        self.needs_user = False
        self._log_in(may_ask=True)

    def can_call_back(self) -> bool:
        """Whether the site's host can connect to this one, as nodes must to a driver's server."""
        token = secrets.token_hex(8)
        own = [one for found in interfaces().values() for one in found if one[:4] != "127."]
        with socket.create_server(("", 0)) as listener:
            port = listener.getsockname()[1]
            tries = (f"echo {token} >/dev/tcp/{address}/{port}" for address in own)
            limit = f"timeout {_CALL_BACK_SECONDS} bash -c"
            self._login.send_script(
                "".join(f"({limit} '{one}' </dev/null &>/dev/null &)\n" for one in tries)
            )
            deadline = time.monotonic() + _CALL_BACK_SECONDS
            while readable([listener], deadline - time.monotonic()):
                with listener.accept()[0] as caller, contextlib.suppress(OSError):
                    if readable([caller], 1) and caller.recv(64).strip() == token.encode():
                        return True
        return False

    def call(self, name: str, *arguments: Any) -> Any:
        try:
            if not self._has_gateway:
                self._start_gateway()
            self._login.send(gateway.encode((name, arguments)))
            while True:
                match gateway.decode(self._login.receive()):
                    case "return", value:
                        return value
                    case "raise", error:
                        raise error
                    case "say", text if text:
                        logger.warning("%s", text)
        except ShellError as error:
            raise SlurmPoolError(f"site={self._site!r}: {error}") from None

    def route_to(self, pool: Pool) -> str:
        """It stays the same when the link is opened again."""
        if self._listener is None:
            self._listener = socket.create_server(("127.0.0.1", 0))
            keep_from_children(self._listener, owner=self)
        self.call("tunnel", self._silence, pool.address, pool.record.port)
        self._login.become_tunnel(self._listener, self._silence)
        return f"{pool.record.protocol}://127.0.0.1:{self._listener.getsockname()[1]}"

    def reopen(self, may_ask: bool) -> None:
        self._login.close()
        try:
            self._log_in(may_ask)
        except ShellError as error:
            self.needs_user |= isinstance(error, LoginRefused)
            raise SlurmPoolError(f"site={self._site!r}: {error}") from None

    def close(self) -> None:
        self._login.close()
        if self._listener:
            self._listener.close()

    def _log_in(self, may_ask: bool) -> None:
        self._login, self._has_gateway = Login(self._site, may_ask, self._silence), False
        self.needs_user = self._login.asked

    def _start_gateway(self) -> None:
        tried = []
        for python in self._pythons():
            check = f"{python} -c {shlex.quote(versions.PROGRAM)} </dev/null 2>/dev/null"
            self._login.send_script(f'echo "{MARK}$({check} | tail -n 1)"')
            answer = self._login.receive()
            theirs = json.loads(answer) if answer.startswith("{") else {}
            if not versions.differences(theirs):
                program = f"from {__package__}.gateway import main; main()"
                self._login.send_script(f"exec {python} -P -c {shlex.quote(program)}")
                self._has_gateway = True
                return
            tried.append((python, theirs))
        if self._only_looks and not self._python and not any(t for p, t in tried if p != "python3"):
            which = f"no pool named {self._name!r}" if self._name else "no pool"
            raise SettingsError(f"There is {which} at {self._site}.")
        python, theirs = next((pair for pair in tried if pair[1]), tried[-1])
        problem = f"has {versions.differences(theirs)}" if theirs else "cannot be run"
        raise SettingsError(
            f"The pool's server runs at {self._site}, and `{python}` there {problem}. "
            + versions.how_to_match(python, theirs)
        )

    def _pythons(self) -> list[str]:
        """As shell words. A leading ~ is the home folder at the site."""
        if self._python:
            words = (
                f"~/{shlex.quote(word[2:])}" if word.startswith("~/") else shlex.quote(word)
                for word in self._python
            )
            return [" ".join(words)]
        own = (
            [f"sh ~/{records.ROOT}/{records.folder_name(self._name)}/python"] if self._name else []
        )
        newest = f'sh "$(ls -t ~/{records.ROOT}/*/python 2>/dev/null | head -n 1)"'
        return [*own, "python3", *[newest] * (self._only_looks or not self._name)]


def access_to(site: str | None, name: str | None, python: Sequence[str] = ()) -> Access:
    """For pools that exist already."""
    if not is_over_ssh(site):
        return DirectAccess()
    try:
        return SshAccess(str(site), name, python, only_looks=True)
    except ShellError as error:
        raise SettingsError(f"site={site!r}: {error}") from None
