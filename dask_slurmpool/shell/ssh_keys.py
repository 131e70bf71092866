"""The keys to log in with. OpenSSH passes over one that it cannot use; asyncssh would give up."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import asyncssh
from asyncssh.config import SSHConfig

SETTINGS = ("IdentityFile", "CertificateFile", "IdentitiesOnly", "IdentityAgent")
_DEFAULT_KEYS = tuple(
    f"~/.ssh/id_{name}" for name in ("ed25519", "ecdsa", "rsa", "ed25519_sk", "ecdsa_sk", "dsa")
)


def options(config: SSHConfig) -> dict[str, Any]:
    """For `asyncssh.connect`."""
    named: Any = config.get("IdentityFile", _DEFAULT_KEYS)
    certificates = _usable(config.get("CertificateFile", ()), asyncssh.read_certificate)
    chosen: dict[str, Any] = {
        # For an empty list asyncssh would load the default keys, and for None skip the agent.
        "client_keys": _usable(named, asyncssh.read_private_key) or iter(()),
        "client_certs": certificates,
        "pkcs11_provider": None,  # a token asks for its PIN, unless the agent holds its keys
    }
    if config.get("IdentitiesOnly"):
        # A public key, or a locked one, says which of the agent's keys to use.
        files = [f"{name}{suffix}" for name in named for suffix in ("", ".pub", "-cert.pub")]
        public = _usable(files, asyncssh.read_public_key)
        public += _usable(files, asyncssh.read_certificate) + certificates
        chosen |= {"agent_identities": public} if public else {"agent_path": None}
    agent = config.get("IdentityAgent", "SSH_AUTH_SOCK")
    if isinstance(agent, str) and (agent == "SSH_AUTH_SOCK" or agent.startswith("$")):
        chosen.setdefault("agent_path", os.environ.get(agent.removeprefix("$")))
    return chosen


def _usable(names: Any, reader: Callable[[str], object]) -> list[str]:
    return [path for path, changed in stamped(names) if _loads(reader, path, changed)]


def stamped(names: Iterable[str]) -> tuple[tuple[str, int], ...]:
    """Each file that can be read, with the time of its last change."""
    found = []
    for name in names:
        with contextlib.suppress(OSError, RuntimeError):  # the second for an unknown ~user
            if os.access(path := Path(name).expanduser(), os.R_OK):
                found.append((str(path), path.stat().st_mtime_ns))
    return tuple(found)


@functools.lru_cache(maxsize=128)  # checking an RSA key is slow, and every node needs it
def _loads(reader: Callable[[str], object], path: str, changed: int) -> bool:
    try:
        reader(path)
    except (OSError, ValueError):
        return False
    return True
