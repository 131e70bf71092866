"""These tests run as an ordinary user on the login node of the Docker Slurm."""

import os
import subprocess
import tempfile
from pathlib import Path

import pytest
from docker_slurm import NODES, processes_of_user
from support import eventually, live_jobs, queue, sh


@pytest.fixture(autouse=True)
def _nothing_leaks():
    """Every test starts on an empty cluster, and must leave no job and no process behind."""
    assert os.getuid() != 0
    eventually(lambda: not queue(), 90, queue)
    yield

    def left():
        return {node: found for node in NODES if (found := processes_of_user(node))}

    try:
        eventually(lambda: not live_jobs(), 15, live_jobs)
        eventually(lambda: not left(), 15, lambda: str(left())[:2000])
    finally:
        subprocess.run(["scancel", "--user=user"], check=False)


@pytest.fixture
def occupy():
    """Takes whole nodes with the user's own jobs, and returns their ids."""
    ids = []

    def occupy(*nodes):
        options = "--parsable", "--exclusive", "--output=/dev/null", "--wrap=sleep 900"
        new = [sh("sbatch", f"--nodelist={node}", *options) for node in nodes]
        ids.extend(new)
        eventually(lambda: {j.id for j in queue() if j.state == "RUNNING"} >= set(new), what=queue)
        return new

    yield occupy
    if ids:
        sh("scancel", *ids)


@pytest.fixture
def folder():
    """An empty folder that every host sees."""
    with tempfile.TemporaryDirectory(dir=Path.home()) as name:
        yield Path(name)


@pytest.fixture
def wrapper(folder):
    """Writes a shell script, as sites put in front of a command, and returns its path."""

    def wrapper(name, text):
        path = folder / name
        path.write_text(f"#!/bin/bash\ncd {os.fspath(folder)}\n{text}\n")
        path.chmod(0o755)
        return path

    return wrapper
