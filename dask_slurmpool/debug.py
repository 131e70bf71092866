"""Debug logging that can go into a bug report: it has no key, token or variable's value."""

import logging
import re
import shlex
from collections.abc import Sequence

logger = logging.getLogger(__package__)

_LONGEST = 20_000
_SECRETS = {
    re.compile(r"lease-[0-9a-f]{16}"): "lease-...",
    re.compile(r"--export=\S+"): "--export=...",
    re.compile(r"eyJ[\w-]+\.[\w-]+\.[\w-]*"): "...",  # a JWT
    # Slurm shows how a job was submitted, which for salloc includes the lease's script.
    re.compile(r"^( *(?:Command|SubmitLine)=).*?(?=^ +WorkDir=|\Z)", re.M | re.S): r"\1...\n",
}
_ASSIGNMENT = re.compile(r"^(--export=|--export-file=|[A-Za-z_]\w*=).+", re.S)


def debug(text: str, *arguments: object) -> None:
    if logger.isEnabledFor(logging.DEBUG):
        line = text % arguments
        for pattern, replacement in _SECRETS.items():
            line = pattern.sub(replacement, line)
        logger.debug("%s", line[:_LONGEST], stacklevel=2)


def command_line(argv: Sequence[str]) -> str:
    """The command, without scripts and the values of variables."""
    words = ("<script>" if "\n" in word else _ASSIGNMENT.sub(r"\1...", word) for word in argv)
    return shlex.join(words)
