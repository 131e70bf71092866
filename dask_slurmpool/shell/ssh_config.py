"""Make asyncssh trust what OpenSSH would: it reads neither the system's files nor the policy."""

import contextlib
import functools
import getpass
import os
import re
import socket
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any, NamedTuple
from urllib.parse import unquote, urlsplit

import asyncssh
from asyncssh.config import SSHClientConfig, SSHConfig
from asyncssh.gss import gss_available
from asyncssh.known_hosts import SSHKnownHosts

from ..model.tunables import SSH_CONNECT_TIMEOUT
from . import openssh, ssh_keys

_CONFIG_FILES = ("~/.ssh/config", "/etc/ssh/ssh_config")
_KNOWN_HOSTS = {
    "UserKnownHostsFile": ("~/.ssh/known_hosts", "~/.ssh/known_hosts2"),
    "GlobalKnownHostsFile": ("/etc/ssh/ssh_known_hosts", "/etc/ssh/ssh_known_hosts2"),
}
_STRICT, _COMMAND = "StrictHostKeyChecking", "KnownHostsCommand"
SSHClientConfig._handlers.setdefault(_STRICT.lower(), (_STRICT, SSHClientConfig._set_string))
SSHClientConfig._handlers.setdefault(_COMMAND.lower(), (_COMMAND, SSHClientConfig._set_string_list))


class HostKeyPolicy(asyncssh.SSHClient):
    """Refuses a changed key always, and an unknown one unless the user's settings accept it."""

    def __init__(self, known: list[SSHKnownHosts], accept_new: bool, needs_key: bool) -> None:
        """With `needs_key`, KnownHostsCommand cannot answer until it is shown the host's key."""
        self._known, self._accept_new, self._needs_key = known, accept_new, needs_key
        self.problem = "its host key is not trusted"
        self.key_to_look_up: asyncssh.SSHKey | None = None

    def match(self, host: str, addr: str, port: int | None) -> tuple[list[Any], ...]:
        """The host's known keys, its authorities, and revoked keys."""
        matches = [known.match(host, addr, port) for known in self._known]
        return tuple([key for match in matches for key in match[part]] for part in range(3))

    def validate_host_public_key(self, host: str, addr: str, port: int, key: Any) -> bool:
        if self._needs_key:
            self.key_to_look_up = key
            return False
        keys, authorities, _ = self.match(host, addr, None if port == 22 else port)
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
    advice: str  # for when the host refuses the user
    file: IO[str] | None  # which `options` may name; it is deleted with this object


def address(url: str) -> tuple[str, dict[str, Any]]:
    """The host in a URL, and the options for the user and the port, if it has those."""
    parts = urlsplit(url)
    given = {"username": unquote(parts.username or ""), "port": parts.port}
    return parts.hostname or "", {name: value for name, value in given.items() if value}


def read(host: str, host_key: asyncssh.SSHKey | None = None, **given: Any) -> Login:
    """It reads files and may run commands, so call it in a thread."""
    files = [path for path, _ in ssh_keys.stamped(_CONFIG_FILES)]
    parsed, file = _settings(host, files, given)
    config = parsed.config
    paths: Any = [config.get(option, default) for option, default in _KNOWN_HOSTS.items()]
    known = [_known_hosts(ssh_keys.stamped([*paths[0], *paths[1]]))]
    command: Any = config.get(_COMMAND) or []
    if command:
        known.append(_ask_command(command, _tokens(host, parsed, host_key)))
    policy = HostKeyPolicy(
        known,
        accept_new=str(config.get(_STRICT, "ask")).lower() in ("no", "off", "false", "accept-new"),
        needs_key=host_key is None and any(re.search("%[fIKt]", word) for word in command),
    )
    options = {
        "config": [file.name] if file else files,
        "known_hosts": policy.match,
        "client_factory": lambda: policy,
        **ssh_keys.options(config),
        **given,
    }
    jumps = str(config.get("ProxyJump") or "").replace(",", " ").split()
    return Login(options, policy, jumps, _advice(config), file)


def _settings(host: str, files: list[str], given: dict[str, Any]) -> tuple[Any, IO[str] | None]:
    """asyncssh reads the files where it can, which saves a process for each node."""

    def parse(files: list[str], **more: Any) -> Any:
        return asyncssh.SSHClientConnectionOptions(
            config=files, host=host, known_hosts=None, client_keys=None, **given, **more
        )

    try:
        parsed = parse(files)
    except (ValueError, OSError) as error:
        try:
            file = openssh.settings_file(host, files, given)
        except OSError:
            raise error from None
        return parse([file.name]), file
    # asyncssh makes its second pass only after we have chosen keys and jumps. Red Hat's own
    # `Match final` changes none of those.
    if parsed.config.get("CanonicalizeHostname") or (
        parsed.config.has_match_final()
        and (parsed.host != host or _our_part(parse(files, final=True)) != _our_part(parsed))
    ):
        with contextlib.suppress(ValueError, OSError):
            file = openssh.settings_file(host, files, given)
            return parse([file.name]), file
    return parsed, None


def _our_part(parsed: Any) -> list[object]:
    """The settings that are read here, and not by `asyncssh.connect`."""
    names = (*_KNOWN_HOSTS, *ssh_keys.SETTINGS, _STRICT, _COMMAND, "ProxyJump")
    return [parsed.config.get(name) for name in names]


def _advice(config: SSHConfig) -> str:
    advice = "It needs a key or an agent that works without a prompt."
    if provider := config.get("PKCS11Provider"):
        advice += f" For a token, run `ssh-add -s {provider}`."
    if not gss_available:
        advice += " For Kerberos, install dask-slurmpool[kerberos] and run kinit."
    return advice


def _tokens(host: str, parsed: Any, key: asyncssh.SSHKey | None) -> dict[str, str]:
    """What ssh_config(5) lists for KnownHostsCommand, apart from the hash %C."""
    alias, local = parsed.host_key_alias, socket.gethostname()
    entry = parsed.host if parsed.port == 22 else f"[{parsed.host}]:{parsed.port}"
    kind, encoded = key.export_public_key().decode().split()[:2] if key else ("NONE", "NONE")
    return {
        "%": "%",
        "d": str(Path.home()),
        "f": key.get_fingerprint() if key else "NONE",
        "H": alias or entry,
        "h": parsed.host,
        "I": "HOSTNAME" if key else "ORDER",
        "i": str(os.getuid()),
        "j": parsed.config.get("ProxyJump") or "",
        "K": encoded,
        "k": alias or host,
        "L": local.partition(".")[0],
        "l": local,
        "n": host,
        "p": str(parsed.port),
        "r": parsed.username,
        "t": kind,
        "u": getpass.getuser(),
    }


def _ask_command(command: list[str], tokens: dict[str, str]) -> SSHKnownHosts:
    def expand(match: re.Match[str]) -> str:
        value = tokens.get(match[1]) if match[1] else os.environ.get(match[2])
        if value is None:
            raise ValueError(f"{_COMMAND} has {match[0]}, which cannot be expanded")
        return value

    argv = [command[0], *(re.sub(r"%(.)|\$\{(\w+)\}", expand, word) for word in command[1:])]
    try:
        reply = subprocess.run(
            argv,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=SSH_CONNECT_TIMEOUT,
            check=True,
        )
    except (OSError, subprocess.SubprocessError) as error:  # ssh gives up too
        raise ValueError(f"{_COMMAND} failed: {str(error).rstrip('.')}") from None
    return _parse_known_hosts([reply.stdout])


@functools.lru_cache(maxsize=4)
def _known_hosts(files: tuple[tuple[str, int], ...]) -> SSHKnownHosts:
    return _parse_known_hosts(Path(path).read_bytes() for path, _ in files)


def _parse_known_hosts(texts: Iterable[bytes]) -> SSHKnownHosts:
    known = SSHKnownHosts()
    for text in texts:
        for line in text.decode(errors="replace").splitlines():
            with contextlib.suppress(ValueError):  # OpenSSH skips a damaged line
                known.load(line)
    return known
