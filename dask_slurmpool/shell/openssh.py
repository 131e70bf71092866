"""Ask `ssh -G` for one host's settings, where asyncssh cannot work them out from the files."""

import functools
import os
import pwd
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

from ..model.tunables import SSH_CONNECT_TIMEOUT

# Not HostKeyAlgorithms: written out in full, it would no longer prefer a key that is known.
_WORDS = {
    *("hostname", "user", "port", "addressfamily", "bindaddress", "proxyjump", "hostkeyalias"),
    *("identityfile", "certificatefile", "identitiesonly", "identityagent", "forwardagent"),
    *("stricthostkeychecking", "preferredauthentications", "pubkeyauthentication"),
    *("hostbasedauthentication", "enablesshkeysign", "gssapidelegatecredentials"),
    *("ciphers", "kexalgorithms", "macs", "pubkeyacceptedalgorithms", "compression", "sendenv"),
}
_LINES = {"proxycommand", "knownhostscommand", "userknownhostsfile", "globalknownhostsfile"}


def settings_file(host: str, files: Sequence[str], given: dict[str, Any]) -> IO[str]:
    """A file with no conditions in it, which lasts until it is closed.

    Raises OSError if there is no `ssh`, and ValueError if it objects to the settings too.
    """
    arguments = [
        word
        for flag, name in (("-l", "username"), ("-p", "port"))
        if name in given
        for word in (flag, str(given[name]))
    ]
    if _has_usual_home():
        found = _ask(*arguments, "--", host)
    else:  # ssh ignores $HOME
        with _file(f"Include {_quoted(name)}" for name in files) as both:
            found = _ask("-F", both.name, *arguments, "--", host)
    # Where ssh has only its defaults, asyncssh keeps its own.
    return _file(
        f"{name} {value if name in _LINES else _quoted(value)}"
        for name, values in found.items()
        if name in _WORDS | _LINES and values != _defaults().get(name)
        for value in values
    )


def _has_usual_home() -> bool:
    try:
        return Path.home() == Path(pwd.getpwuid(os.getuid()).pw_dir)
    except KeyError:
        return False


@functools.cache
def _defaults() -> dict[str, list[str]]:
    defaults = _ask("-F", os.devnull, "host")
    return {name: values for name, values in defaults.items() if name != "hostname"}


def _ask(*arguments: str) -> dict[str, list[str]]:
    try:
        reply = subprocess.run(
            ["ssh", "-G", "-T", *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=SSH_CONNECT_TIMEOUT,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise ValueError("`ssh -G` did not finish reading its settings") from None
    if reply.returncode:
        raise ValueError(" ".join(reply.stderr.split()) or "`ssh -G` failed")
    found: dict[str, list[str]] = {}
    for line in reply.stdout.splitlines():
        name, _, value = line.partition(" ")
        found.setdefault(name.lower(), []).append(value)
    return found


def _quoted(word: str) -> str:
    return '"' + word.replace("\\", "\\\\").replace('"', '\\"') + '"'


def _file(lines: Any) -> IO[str]:
    text = "".join(f"{line}\n" for line in lines)
    file = tempfile.NamedTemporaryFile("w", prefix="dask-slurmpool-ssh-")  # noqa: SIM115
    file.write(text)
    file.flush()
    return file
