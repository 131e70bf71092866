"""Make asyncssh trust what OpenSSH would: it reads neither the system's files nor the policy."""

import functools
import os
from pathlib import Path
from typing import Any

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
        self.objection = "its host key is not trusted"

    def validate_host_public_key(self, host: str, addr: str, port: int, key: Any) -> bool:
        keys, authorities, *_ = self._known.match(host, addr, None if port == 22 else port)
        if keys or authorities:
            self.objection = "its host key has changed from the one in the known hosts"
            return False
        self.objection = "its host key is not in the known hosts, so ssh would ask"
        return self._accept_new


def read(host: str, **given: Any) -> tuple[dict[str, Any], HostKeyPolicy]:
    """Arguments for `asyncssh.connect`. It reads files, so call it in a thread."""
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
    return {
        "config": files,
        "known_hosts": known,
        "client_factory": lambda: policy,
        **given,
    }, policy


@functools.lru_cache(maxsize=4)
def _known_hosts(files: tuple[tuple[str, int], ...]) -> SSHKnownHosts:
    return asyncssh.import_known_hosts(
        "\n".join(Path(path).read_text(errors="replace") for path, _ in files)
    )


def _readable(paths: Any) -> list[str]:
    expanded = (str(Path(path).expanduser()) for path in paths)
    return [path for path in expanded if os.access(path, os.R_OK)]
