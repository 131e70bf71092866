"""What is written of each pool whose server is outside its driver.

A pool's name gives a private folder in the home folder, with these files:

    record-N.json  the record of the Nth server of that name; only the highest counts
    start.pickle   what that server is started with, which only the same release reads
    server.log     what it has printed
    stop.json      asks it to end
    python         a script that runs its Python, for a driver on another computer

Many shared file systems have no locks. So a name is claimed by making the next record with a hard
link, which only one caller can do. From then on, only the server writes that record.
"""

import contextlib
import dataclasses
import json
import os
import re
import socket
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal
from urllib.parse import quote, unquote

import psutil

from ..errors import SettingsError, SlurmPoolError
from ..model.tunables import COMMAND_TIMEOUT
from ..settings import values

VERSION = 1
ROOT = ".local/state/dask-slurmpool/pools"  # under the home folder
_FRESH_SECONDS = 15
_LONGEST_FOLDER = 240
_FILE = re.compile(r"record-(\d+)\.json")


@dataclass(frozen=True)
class Record:
    """One server of a pool. A later release may add fields, and must give them defaults."""

    name: str
    job_name: str  # of the pool's jobs, and of no other pool's
    lasting: bool
    server: str  # "login" or "job"
    generation: int = 1
    phase: Literal["starting", "running", "ending", "ended"] = "starting"
    since: float = field(default_factory=time.time)  # when that phase began
    versions: Mapping[str, str] = field(default_factory=dict)
    # A digest of each setting, so that those which differ can be named.
    settings: Mapping[str, str] = field(default_factory=dict, repr=False)
    commands: Mapping[str, Sequence[str]] = field(default_factory=dict)
    slurm_cluster: str | None = None
    has_slurm: bool = True  # whether Slurm's commands reach its jobs
    # The server's process, or while it is starting, the one that waits for it.
    host: str = ""
    pid: int = 0
    booted_for: float = 0  # how long the host had run when that process began
    # Where the scheduler listens, and a client's keys.
    protocol: str = ""
    addresses: Sequence[str] = ()
    port: int = 0
    keys: dict[str, Any] | None = field(default=None, repr=False)
    parked_in: str = ""  # the folder that a killed server leaves behind
    # How it ended: a clause, or the class and text of the error that kept it from starting.
    reason: str = ""
    error: Sequence[str] = ()
    saved: Sequence[str] = ()  # the names of published datasets
    saved_in: str = ""
    unsaved: Sequence[str] = ()  # what was lost, each with the reason

    @property
    def folder(self) -> Path:
        return folder_of(self.name)

    @property
    def file(self) -> Path:
        return self.folder / f"record-{self.generation}.json"

    @property
    def is_here(self) -> bool:
        return self.host == socket.gethostname()

    def process(self) -> psutil.Process | None:
        """Its process, if that runs on this host. Another may have its pid by now."""
        with contextlib.suppress(psutil.Error):
            found = psutil.Process(self.pid)
            is_it = self.is_here and abs(_booted_for(found) - self.booted_for) < 2
            if is_it and found.status() != psutil.STATUS_ZOMBIE:
                return found
        return None

    def of_this_process(self) -> "Record":
        began = _booted_for(psutil.Process())
        return dataclasses.replace(
            self, host=socket.gethostname(), pid=os.getpid(), booted_for=began
        )

    def as_json(self) -> bytes:
        return json.dumps({"version": VERSION, **vars(self)}, indent=1).encode()


def pool_name(value: Any) -> str:
    if len(folder_name(name := values.word(value))) > _LONGEST_FOLDER:
        raise ValueError("give a shorter name.")
    return name


def folder_name(name: str) -> str:
    return re.sub(r"^\.", "%2E", quote(name, safe=""))


def folder_of(name: str) -> Path:
    return Path.home() / ROOT / folder_name(name)


def names() -> list[str]:
    return sorted(unquote(folder.name) for folder in (Path.home() / ROOT).glob("*/"))


def read(name: str) -> Record | None:
    """The newest record of that name."""
    while generations := _generations(name):
        file = folder_of(name) / f"record-{max(generations)}.json"
        with contextlib.suppress(FileNotFoundError):  # it has just been replaced
            return _parse(file.read_bytes(), file)
    return None


def claim(record: Record) -> bool:
    """Write a first record of its generation. False if another caller has."""
    try:
        (Path.home() / ROOT).mkdir(mode=0o700, parents=True, exist_ok=True)
        record.folder.mkdir(mode=0o700, exist_ok=True)
        try:
            with tempfile.NamedTemporaryFile(dir=record.folder) as draft:
                draft.write(record.as_json())
                draft.flush()
                os.link(draft.name, record.file)
        except (FileExistsError, FileNotFoundError):  # the second: its folder was just removed
            return False
    except OSError as error:
        raise SettingsError(
            f"The pool's record cannot be written: {error}. A server outside the driver needs a "
            "home folder that has room and can be written."
        ) from None
    # A slow caller may have made a record again that a quick one had already replaced.
    *older, newest = sorted(_generations(record.name)) or [0]
    for generation in older:
        (record.folder / f"record-{generation}.json").unlink(missing_ok=True)
    return newest == record.generation


def is_current(record: Record) -> bool:
    newest = read(record.name)
    return newest is not None and newest.job_name == record.job_name


def touch(record: Record) -> None:
    """Tell other hosts that the record's process is still there."""
    with contextlib.suppress(OSError):
        os.utime(record.file)


def is_fresh(record: Record) -> bool:
    with contextlib.suppress(OSError):
        # A caller that starts a server may be waiting for one of Slurm's commands.
        longest = 2 * COMMAND_TIMEOUT if record.phase == "starting" else _FRESH_SECONDS
        return time.time() - record.file.stat().st_mtime < longest
    return False


def write(record: Record) -> None:
    write_private(record.file, record.as_json())


def write_private(file: Path, content: bytes) -> None:
    """Readers see all of it or none."""
    with tempfile.NamedTemporaryFile(dir=file.parent, delete=False) as draft:
        draft.write(content)
    Path(draft.name).replace(file)


def request_stop(record: Record, keep: bool) -> None:
    """Through a file, so that it works from any host and any later release."""
    request = {"version": VERSION, "job_name": record.job_name, "keep": keep}
    write_private(record.folder / "stop.json", json.dumps(request).encode())


def stop_request(record: Record) -> bool | None:
    """If this server has been asked to end, whether its datasets are to be kept."""
    with contextlib.suppress(FileNotFoundError):
        request = json.loads((record.folder / "stop.json").read_bytes())
        if request["job_name"] == record.job_name:
            return bool(request["keep"])
    return None


def remove(record: Record) -> None:
    """The record goes last, since it keeps others from claiming the name."""
    if is_current(record):
        for file in sorted(record.folder.glob("*"), key=lambda file: file == record.file):
            file.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            record.folder.rmdir()


def _parse(text: bytes, file: Path) -> Record:
    try:
        content = dict(json.loads(text))
        if content["version"] > VERSION:
            raise SlurmPoolError(f"{file} is of a later release. Upgrade dask-slurmpool.")
        known = {field.name for field in dataclasses.fields(Record)}
        return Record(**{name: value for name, value in content.items() if name in known})
    except (ValueError, TypeError, KeyError) as error:
        raise SlurmPoolError(
            f"{file} is damaged ({error!r}). If that pool has ended, delete the file."
        ) from None


def _generations(name: str) -> list[int]:
    matches = (_FILE.fullmatch(file.name) for file in folder_of(name).glob("record-*"))
    return [int(match[1]) for match in matches if match]


def _booted_for(process: psutil.Process) -> float:
    """Unlike the time of its creation, this stays the same when the clock is set."""
    return process.create_time() - psutil.boot_time()
