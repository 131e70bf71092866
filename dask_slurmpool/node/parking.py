"""Files of parked results, and what is done to their folder, by a worker or by the server.

A file is `MAGIC` and then records. A record is one value as Dask serializes it: the number of
parts and the length of each, as little-endian 64-bit integers, and then the pickled header and the
frames. Each part starts at a multiple of 16 bytes. Whoever reads a record knows its offset, length
and CRC-32 from elsewhere, so a file that has been changed or replaced never gives a wrong value.

Only built-in types go in and out, since a worker has its own copy of this module.
"""

import contextlib
import os
import pickle
import shutil
import struct
import time
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from distributed.protocol import serialize
from distributed.protocol.utils import host_array
from distributed.utils import ensure_memoryview

MAGIC = b"dask-slurmpool parked results, format 1\n"
PREFIX = "slurmpool-parked-"
_ALIGNMENT = 16
# Checking a piece right after it is read or before it is written finds it in the CPU's cache.
_PIECE = 2**18

Span = tuple[int, int, int]  # a record's offset, length and CRC-32
# Of writing a record: where it is; or its size, if it did not fit; or why there is no record.
Outcome = Span | int | str
Parts = Sequence[bytes | memoryview]


def encode(value: Any) -> Parts | str:
    """The pieces of a value's record, or why it can have none."""
    try:
        header, frames = serialize(value, on_error="raise")
        parts = [memoryview(pickle.dumps(header)), *map(ensure_memoryview, frames)]
    except Exception as error:
        return f"it cannot be pickled: {error.__cause__ or error}"
    sizes = memoryview(struct.pack(f"<{len(parts) + 1}Q", len(parts), *map(len, parts)))
    return [piece for part in (sizes, *parts) for piece in (part, bytes(-len(part) % _ALIGNMENT))]


def decode(record: memoryview) -> tuple[dict[str, Any], list[memoryview]]:
    """The header and the frames. The value itself is not unpickled."""
    (number,) = struct.unpack_from("<Q", record)
    parts, end = [], 8 * (number + 1)
    for size in struct.unpack_from(f"<{number}Q", record, 8):
        start = end + -end % _ALIGNMENT
        parts.append(record[start : (end := start + size)])
    return pickle.loads(parts[0]), parts[1:]


def write(path: str, records: Iterable[Parts | str], limit: float) -> list[Outcome]:
    """Write one file, whole or not at all, of no more than `limit` bytes of records."""
    outcomes: list[Outcome] = []
    unfinished = Path(f"{path}.part")
    try:
        with open(unfinished, "xb", _PIECE, opener=_open_private) as file:
            file.write(MAGIC)
            for record in records:
                if isinstance(record, str):
                    outcomes.append(record)
                elif (size := sum(memoryview(part).nbytes for part in record)) > limit:
                    outcomes.append(size)
                else:
                    outcomes.append(_append(file, record, size))
                    limit -= size
            file.flush()
            os.fsync(file)  # network file systems tell of a full quota only now
        unfinished.rename(path)
    finally:
        unfinished.unlink(missing_ok=True)
    return outcomes


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _append(file: BinaryIO, record: Parts, size: int) -> Span:
    offset, checksum = file.tell(), 0
    for piece in (piece for part in record for piece in _pieces(memoryview(part))):
        checksum = zlib.crc32(piece, checksum)
        file.write(piece)
    return offset, size, checksum


def read(path: str, spans: Iterable[Span]) -> list[memoryview | None]:
    """None stands for a record that is damaged."""
    with Path(path).open("rb") as file:
        known = file.read(len(MAGIC)) == MAGIC
        return [_read_one(file, *span) if known else None for span in spans]


def _read_one(file: Any, offset: int, size: int, expected: int) -> memoryview | None:
    record, checksum = host_array(size), 0
    file.seek(offset)
    for piece in _pieces(record):
        if file.readinto(piece) < len(piece):
            return None
        checksum = zlib.crc32(piece, checksum)
    return record if checksum == expected else None


def _pieces(whole: memoryview) -> Iterator[memoryview]:
    return (whole[start : start + _PIECE] for start in range(0, len(whole), _PIECE))


def copy(source: str, spans: Iterable[Span], target: str) -> list[Outcome]:
    """Write some of a file's records to a new one."""
    records = ("damaged" if record is None else [record] for record in read(source, spans))
    return write(target, records, float("inf"))


def time_write(path: str, size: int) -> float:
    record, began = os.urandom(size), time.monotonic()  # some file systems compress
    write(path, [[record]], size)
    return time.monotonic() - began


def create(folder: str) -> None:
    Path(folder).parent.mkdir(parents=True, exist_ok=True)
    Path(folder).mkdir(0o700)


def is_usable(folder: str) -> bool:
    return os.access(folder, os.R_OK | os.W_OK | os.X_OK)


def is_on_own_disk(folder: str) -> bool:
    """Whether it is sure to be this host's alone."""
    path = Path(folder).resolve()
    temporary = any(map(path.is_relative_to, ("/tmp", "/var/tmp", "/dev/shm")))
    return temporary or path.stat().st_dev == Path("/").stat().st_dev


def usage(folder: str) -> tuple[int, int, int]:
    """The disk's size, its free bytes, and the bytes that all pools have parked in this place."""
    disk, parked = shutil.disk_usage(folder), 0
    for other in siblings(folder):
        for file in Path(folder).with_name(other).glob("*"):
            with contextlib.suppress(OSError):  # its pool has just deleted it
                parked += file.stat().st_size
    return disk.total, disk.free, parked


def siblings(folder: str) -> dict[str, float]:
    """The user's pools' folders beside this one, each with when it was last touched."""
    found = {}
    for path in Path(folder).parent.glob(f"{PREFIX}*"):
        with contextlib.suppress(OSError):
            if (status := path.lstat()).st_uid == os.getuid():
                found[path.name] = status.st_mtime
    return found


def tidy(folder: str, keep: Collection[int], below: int) -> None:
    """Delete the files, finished or not, whose numbers are `below` that and not to be kept."""
    for file in Path(folder).glob("[0-9]*"):
        if (number := int(file.stem)) < below and number not in keep:
            file.unlink(missing_ok=True)
    os.utime(folder)


def remove(folder: str) -> None:
    # A worker may still be writing, and would keep the folder from being empty.
    renamed = folder.removesuffix("-ended") + "-ended"
    with contextlib.suppress(FileNotFoundError):
        Path(folder).rename(renamed)
        shutil.rmtree(renamed, ignore_errors=True)


OPERATIONS: dict[str, Callable[..., Any]] = {
    operation.__name__: operation
    for operation in (
        write,
        read,
        copy,
        time_write,
        create,
        is_usable,
        is_on_own_disk,
        usage,
        siblings,
        tidy,
        remove,
    )
}
