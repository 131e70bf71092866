"""What goes into an image that matches this client."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from ..errors import SettingsError
from ..remote import versions
from ..remote.versions import RECOMMENDED, REQUIRED, requirements

PYTHON = versions.PYTHON


def default_base(conda: bool) -> str:
    return "docker://condaforge/miniforge3" if conda else f"docker://python:{PYTHON}-slim"


def pins(requested: Iterable[str]) -> list[str]:
    """The client's versions, except optional ones for which the user has chosen a version."""
    chosen = {_name(line) for line in requested if re.search(r"[=<>@]", line.partition("#")[0])}
    return requirements([*REQUIRED, *(name for name in RECOMMENDED if name not in chosen)])


def read_environment(file: Path) -> dict[str, Any]:
    """The user's conda environment, with the client's Python and with pip."""
    try:
        content = yaml.safe_load(file.read_bytes())
    except yaml.YAMLError as error:
        raise SettingsError(f"{file} is not YAML: {error}") from None
    if not (isinstance(content, dict) and isinstance(content.get("dependencies"), list)):
        raise SettingsError(f"{file} is no conda environment: it has no list of `dependencies`.")
    return {
        "channels": content.get("channels") or ["conda-forge"],
        "dependencies": [f"python={PYTHON}", "pip", *content["dependencies"]],
    }


def requested_in(environment: dict[str, Any]) -> list[str]:
    """Its conda and pip requirements together."""
    groups = (
        d.get("pip") or [] if isinstance(d, dict) else [d] for d in environment["dependencies"]
    )
    return [str(line) for group in groups for line in group]


def _name(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement.rpartition("::")[2].strip())[0].lower()
