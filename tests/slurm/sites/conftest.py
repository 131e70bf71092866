import os
import tempfile
from pathlib import Path

import pytest
from support import sh


@pytest.fixture
def folder():
    """An empty folder that every host sees."""
    with tempfile.TemporaryDirectory(dir=Path.home()) as name:
        yield Path(name)


@pytest.fixture
def jwt(monkeypatch):
    """A token in SLURM_JWT."""
    token = sh("scontrol", "token").removeprefix("SLURM_JWT=")
    monkeypatch.setenv("SLURM_JWT", token)
    return token


@pytest.fixture
def wrapper(folder):
    """Writes a shell script, as sites put in front of a command, and returns its path."""

    def wrapper(name, text):
        path = folder / name
        path.write_text(f"#!/bin/bash\ncd {os.fspath(folder)}\n{text}\n")
        path.chmod(0o755)
        return path

    return wrapper
