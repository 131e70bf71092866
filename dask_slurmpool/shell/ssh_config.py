"""Make asyncssh trust what OpenSSH would: it reads neither the system's files nor the policy."""

import contextlib
import functools
import os
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

import asyncssh
from asyncssh.config import SSHClientConfig
from asyncssh.known_hosts import SSHKnownHosts

_CONFIG_FILES = ("~/.ssh/config", "/etc/ssh/ssh_config")
_KNOWN_HOSTS = {
    "UserKnownHostsFile": ("~/.ssh/known_hosts", "~/.ssh/known_hosts2"),
    "GlobalKnownHostsFile": ("/etc/ssh/ssh_known_hosts", "/etc/ssh/ssh_known_hosts2"),
}
_STRICT = "StrictHostKeyChecking"
SSHClientConfig._handlers.setdefault(_STRICT.lower(), (_STRICT, SSHClientConfig._set_string))


class HostKeyPolicy(asyncssh.SSHClient):
    """Refuses a changed key always, and an unknown one unless the user's settings accept it."""

    def __init__(self, known: SSHKnownHosts, accept_new: bool) -> None:
        self._known, self._accept_new = known, accept_new
        self.problem = "its host key is not trusted"

    def validate_host_public_key(self, host: str, addr: str, port: int, key: Any) -> bool:
        keys, authorities, *_ = self._known.match(host, addr, None if port == 22 else port)
        if keys or authorities:
            self.problem = "its host key has changed from the one in the known hosts"
            return False
        self.problem = "its host key is not in the known hosts, so ssh would ask"
        return self._accept_new


class Login(NamedTuple):
    """How to connect to one host, according to the user's ssh settings."""

    options: dict[str, Any]  # for `asyncssh.connect`
    policy: HostKeyPolicy
    jumps: list[str]


def address(url: str) -> tuple[str, dict[str, Any]]:
    """The host in a URL, and the options for the user and the port, if it has those."""
    parts = urlsplit(url)
    given = {"username": unquote(parts.username or ""), "port": parts.port}
    return parts.hostname or "", {name: value for name, value in given.items() if value}


def read(host: str, **given: Any) -> Login:
    """It reads files, so call it in a thread."""
    files = _readable(_CONFIG_FILES)
    config = asyncssh.SSHClientConnectionOptions(
        config=files, host=host, known_hosts=None, client_keys=None, **given
    ).config
    paths = [
        path
        for option, default in _KNOWN_HOSTS.items()
        for path in _readable(config.get(option, default))
    ]
    known = _known_hosts(tuple((path, Path(path).stat().st_mtime_ns) for path in paths))
    accept_new = str(config.get(_STRICT, "ask")).lower() in ("no", "off", "false", "accept-new")
    policy = HostKeyPolicy(known, accept_new)
    options = {"config": files, "known_hosts": known, "client_factory": lambda: policy, **given}
    if identities := config.get("IdentityFile"):
        # OpenSSH skips a key that is missing, and leaves a locked one to the agent.
        options |= {"client_keys": _readable(identities), "ignore_encrypted": True}
    jumps = str(config.get("ProxyJump") or "").replace(",", " ").split()
    return Login(options, policy, jumps)


@functools.lru_cache(maxsize=4)
def _known_hosts(files: tuple[tuple[str, int], ...]) -> SSHKnownHosts:
    known = SSHKnownHosts()
    for path, _ in files:
        for line in Path(path).read_text(errors="replace").splitlines():
            with contextlib.suppress(ValueError):  # OpenSSH skips a damaged line
                known.load(line)
    return known


def _readable(paths: Any) -> list[str]:
    expanded = (str(Path(path).expanduser()) for path in paths)
    return [path for path in expanded if os.access(path, os.R_OK)]
