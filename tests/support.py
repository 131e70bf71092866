"""Small tools that the tests share."""

import json
import subprocess
import sys
import textwrap
import time
from typing import NamedTuple

import psutil
from click.testing import CliRunner

from dask_slurmpool.cli import main

IMAGES = "/opt/sw/images"
LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


def eventually(condition, seconds=30, what=None):
    """The condition's first true value. `what` says how things stand if none comes."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"not within {seconds} s: {what() if what else ''}"
        time.sleep(0.05)
    return value


def sh(*argv):
    return subprocess.run(argv, check=True, capture_output=True, text=True).stdout.strip()


def cli(*words):
    """What a command of `dask-slurmpool` prints with --json."""
    ran = CliRunner().invoke(main, [*words, "--json"], catch_exceptions=False)
    assert ran.exit_code == 0, ran.output
    return json.loads(ran.stdout)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Job(NamedTuple):
    id: str
    state: str
    nodes: str
    name: str


def queue(*options):
    """Slurm's queue, with jobs that are still completing."""
    lines = sh("squeue", "--noheader", "--all", "--format=%A|%T|%N|%j", *options).splitlines()
    return [Job(*line.split("|", 3)) for line in lines if "|" in line]


def live_jobs(*options):
    return [job for job in queue(*options) if job.state != "COMPLETING"]


def running(cluster, kind=None):
    """Names of the ledger's running workers."""
    workers = cluster.ledger.workers
    return {w.name for w in workers if w.state == "running" and kind in (None, w.kind)}


def nodes(cluster):
    return sorted(node.name for node in cluster.ledger.nodes)


def told(cluster, words):
    """Whether the pool has told the user something with these words in it."""
    return any(words in entry.text for entry in cluster.ledger.events)


def start_driver(source, **popen):
    """Run a script as a driver of its own. It is returned once it has printed a line."""
    driver = subprocess.Popen(
        [sys.executable, "-uc", textwrap.dedent(source)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        **popen,
    )
    driver.first_line = driver.stdout.readline().strip()
    assert driver.first_line, f"the driver exited with {driver.wait()}"
    return driver


def empty(cluster):
    cluster.scale(0)
    eventually(lambda: not cluster.ledger.allocations, what=lambda: cluster.ledger)


def parked_files(park):
    return sorted(park.glob("*/*"))
