"""Look at the Docker Slurm from outside the contenders.

Slurm is asked as root, so that every RPC that `sdiag` puts down to the user is a contender's.
"""

import contextlib
import getpass
import os
import platform
import random
import re
import threading
import time
from collections.abc import Callable, Iterator
from datetime import datetime
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from tests.docker_slurm import NODES, as_root, processes_of_user

USER = getpass.getuser()
IMAGE = "/opt/sw/images/science.sif"
TORCH_PYTHON = "/opt/sw/torch/bin/python"
_PACKAGES = ("dask", "distributed", "dask-jobqueue", "pandas")


def is_here() -> bool:
    return platform.node() == "login" and Path(IMAGE).exists()


def _slurm(command: str) -> str:
    return as_root("login", command)


def wait_until(condition: Callable[[], object], every: float, seconds: float, what: str) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {seconds:g} s for {what}.")
        time.sleep(every)


def wait_for_empty_queue() -> None:
    """Jobs that are still completing count as queued."""
    wait_until(lambda: not _slurm("squeue --noheader --all"), 0.05, 120, "an empty queue")


def wait_until_idle() -> None:
    """No job, every node idle, and none of the user's processes on any."""

    def is_idle() -> bool:
        states = _slurm("sinfo --noheader --partition=shared --format=%t").split()
        return states == ["idle"] and not any(map(processes_of_user, NODES))

    wait_for_empty_queue()
    wait_until(is_idle, 0.2, 120, "idle nodes")


def cancel_jobs_from(folder: Path) -> None:
    """Cancel the jobs that were submitted from this working directory, and no others."""
    for line in _slurm(f"squeue --noheader --all --user={USER} --format='%A %Z'").splitlines():
        job, _, its_folder = line.partition(" ")
        if Path(its_folder) == folder:
            _slurm(f"scancel {job}")


def rpcs() -> int:
    """How many RPCs the controller has had from the user."""
    found = re.search(rf"^\s*{USER}\s+\(\s*\d+\)\s+count:(\d+)", _slurm("sdiag"), re.MULTILINE)
    return int(found[1]) if found else 0


def pss() -> int:
    """Bytes, over all of the user's processes on all nodes."""
    files = f"$(pgrep -u {USER} | sed 's|.*|/proc/&/smaps_rollup|')"
    listings = (as_root(node, f"cat /dev/null {files} 2>/dev/null || true") for node in NODES)
    total = sum(map(int, re.findall(r"^Pss:\s+(\d+) kB", "".join(listings), re.MULTILINE)))
    if not total:
        raise RuntimeError("No process's memory could be read on the nodes.")
    return total * 1024


class Record(NamedTuple):
    """A job that started, by Slurm's accounts, which count whole seconds."""

    waited: int
    seconds: int
    nodes: int
    cpus: int


def records() -> list[Record]:
    """The jobs that were submitted from this working directory, once all have ended."""
    command = (
        f"SLURM_TIME_FORMAT=%s sacct --noheader --parsable2 --allocations --user={USER} "
        "--starttime=now-1hours --format=WorkDir,Submit,Start,End,NNodes,AllocCPUS,NodeList"
    )

    def jobs() -> list[list[str]]:
        lines = (line.split("|") for line in _slurm(command).splitlines())
        return [fields for folder, *fields in lines if Path(folder) == Path.cwd()]

    def all_ended() -> bool:
        return bool(found := jobs()) and all(end.isdigit() for _, _, end, *_ in found)

    wait_for_empty_queue()
    wait_until(all_ended, 0.2, 30, "Slurm's accounts")
    return [
        Record(int(start) - int(submit), int(end) - int(start), int(nodes), int(cpus))
        for submit, start, end, nodes, cpus, names in jobs()
        if names != "None assigned"
    ]


def node_seconds() -> int:
    return sum(record.nodes * record.seconds for record in records())


@contextlib.contextmanager
def queue_wait(seconds: int) -> Iterator[str]:
    """A directive that makes each job wait this long.

    Slurm notices that a job's `--begin` has come only at its next scheduling pass, up to a minute
    later. An update of the job brings that pass forward, so that all jobs wait alike.
    """
    done = threading.Event()
    command = f"SLURM_TIME_FORMAT=%s squeue --noheader --user={USER} -t PD --format='%A %V'"

    def usher() -> None:
        ushered = set()
        while not done.wait(0.5):
            for job, submitted in map(str.split, _slurm(command).splitlines()):
                if job not in ushered and time.time() >= int(submitted) + seconds:
                    ushered.add(job)
                    _slurm(f"scontrol update JobId={job} StartTime=now || true")

    thread = threading.Thread(target=usher, daemon=True)
    thread.start()
    try:
        yield f"--begin=now+{seconds}"
    finally:
        done.set()
        thread.join()


def _as_other(options: str, seconds: int) -> str:
    sbatch = f"sbatch --parsable --chdir=/ --output=/dev/null --time=10 {options}"
    return _slurm(f"runuser -u other -- {sbatch} --wrap='sleep {seconds}'").strip()


def _cpus_of_others(states: str) -> int:
    return sum(map(int, _slurm(f"squeue --noheader --user=other -t {states} --format=%C").split()))


@contextlib.contextmanager
def others_hold(cpus: int) -> Iterator[None]:
    """Another user's jobs hold this many CPUs of every node."""
    jobs = [_as_other(f"--nodelist={node} --cpus-per-task={cpus}", 590) for node in NODES]
    try:
        wait_until(lambda: _cpus_of_others("R") == cpus * len(NODES), 0.2, 60, "the others' jobs")
        yield
    finally:
        _slurm(f"scancel {' '.join(jobs)}")


@contextlib.contextmanager
def others_stream(share: float) -> Iterator[None]:
    """Another user's seeded stream of jobs keeps this share of the CPUs running or queued."""
    wanted = share * int(_slurm("sinfo --noheader --partition=shared --format=%C").split("/")[-1])
    draw, done, jobs = random.Random(0), threading.Event(), []

    def submit() -> None:
        while not done.wait(0.5):
            asked = _cpus_of_others("PD,R")
            while asked < wanted:
                asked += (cpus := draw.randint(1, 8))
                jobs.append(_as_other(f"--cpus-per-task={cpus}", draw.randint(5, 20)))

    thread = threading.Thread(target=submit, daemon=True)
    thread.start()
    try:
        wait_until(lambda: _cpus_of_others("R") >= 0.9 * wanted, 0.2, 60, "the others' jobs")
        yield
    finally:
        done.set()
        thread.join()
        _slurm(f"scancel {' '.join(jobs)}")


def describe() -> dict[str, str]:
    """The hardware and the versions."""
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return {
        "date": datetime.now().astimezone().date().isoformat(),
        "host": f"{len(NODES)} nodes share {len(os.sched_getaffinity(0))} cores of "
        f"{model[1] if model else platform.machine()} and {memory / 2**30:.0f} GiB",
        "versions": ", ".join(
            [
                f"Linux {platform.release()}",
                _slurm("sinfo --version").strip(),
                _slurm("/usr/local/bin/apptainer --version").strip().replace(" version", ""),
                f"Python {platform.python_version()}",
                *(f"{name} {version(name)}" for name in _PACKAGES),
            ]
        ),
    }
