"""The releases on which a driver and a server must agree, and how to install them."""

import contextlib
import functools
import importlib.metadata
import shlex
import sys
from collections.abc import Iterable, Mapping

PYTHON = "{}.{}".format(*sys.version_info)
# Client and workers cannot work together unless they agree on these.
REQUIRED = ("dask", "distributed")
# These serialise or define the data that is sent between them.
RECOMMENDED = ("cloudpickle", "lz4", "msgpack", "numpy", "pandas", "pyarrow", "toolz", "tornado")
_OF_A_SERVER = ("dask-slurmpool", *REQUIRED)

# Prints what `ours` returns, in any Python that a site may have.
PROGRAM = f"""\
import json, sys
found = {{"Python": "%d.%d" % sys.version_info[:2]}}
for name in {_OF_A_SERVER!r}:
    try:
        import importlib.metadata
        found[name] = importlib.metadata.version(name)
    except ImportError:
        pass
print(json.dumps(found))
"""


@functools.cache
def ours() -> dict[str, str]:
    return {"Python": PYTHON, **_installed(_OF_A_SERVER)}


def requirements(names: Iterable[str]) -> list[str]:
    """For pip: this process's release of each that it has."""
    return [f"{name}=={version}" for name, version in _installed(names).items()]


def differences(theirs: Mapping[str, str]) -> str:
    """In words, such as "no dask-slurmpool; Python 3.9, not 3.12". Empty if there are none."""
    return "; ".join(
        f"{name} {theirs[name]}, not {version}" if name in theirs else f"no {name}"
        for name, version in ours().items()
        if theirs.get(name) != version
    )


def how_to_match(python: str, theirs: Mapping[str, str]) -> str:
    """The command that makes an environment like this one, beside a `python` that has `theirs`."""
    folder = f"~/dask-slurmpool-env-{PYTHON}"
    make = f"conda create --yes --channel conda-forge --prefix {folder} python={PYTHON} pip"
    if theirs.get("Python") == PYTHON:
        make = f"{python} -m venv {folder}"
    wanted = shlex.join(requirements([*_OF_A_SERVER, *RECOMMENDED, "bokeh"]))
    return (
        f"Run this there, and then pass python='{folder}/bin/python':\n"
        f"    {make} && {folder}/bin/python -m pip install {wanted}"
    )


def _installed(names: Iterable[str]) -> dict[str, str]:
    found = {}
    for name in names:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found
