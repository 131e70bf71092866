"""Cover a folder with a read-only view of itself that is as slow as a busy Lustre or NFS.

Usage, as root: slow_files.py FOLDER COUNTER. It returns once mounted, and serves until unmounted.

Each stat or open of a path, found or not, and each listing, waits a millisecond and adds one to the
64-bit number in COUNTER. Calls wait side by side. Contents are cached, and so is the way to a
folder. It speaks the kernel's protocol (linux/fuse.h) itself, because a library's CPU time would
count against whoever makes more calls.
"""

import collections
import contextlib
import ctypes
import errno
import functools
import mmap
import os
import select
import stat
import struct
import sys
import time

DELAY = 0.001
LOOKUP, FORGET, GETATTR, READLINK, READ, INIT, READDIR, INTERRUPT, FORGET_MANY = (
    1, 2, 3, 5, 15, 26, 28, 36, 42,
)  # fmt: skip
# Asynchronous reads, no need to open files or folders, and several lookups in a folder at once.
FEATURES = 1 | 1 << 17 | 1 << 24 | 1 << 18
REQUEST, REPLY = struct.Struct("IIQQ16x"), struct.Struct("IiQ")
FOR_EVER = 10**6


class View:
    """Answers the kernel's questions. A node's number is its place in `paths`."""

    def __init__(self, folder):
        self.root = os.open(folder, os.O_RDONLY)
        self.paths = [None, b"."]

    def answer(self, operation, node, body):
        if operation == LOOKUP:
            return self.entry(self.paths[node] + b"/" + body[:-1])
        if operation == GETATTR:
            lasts, attributes = self.attributes(node)
            return struct.pack("Q8x", lasts) + attributes
        if operation == READLINK:
            return os.readlink(self.paths[node], dir_fd=self.root)
        if operation in (READ, READDIR):
            offset, size = struct.unpack_from("8xQI", body)
            file = os.open(self.paths[node], os.O_RDONLY, dir_fd=self.root)
            try:
                return (os.pread if operation == READ else listing)(file, size, offset)
            finally:
                os.close(file)
        if operation == INIT:
            return struct.pack("IIIIHHI40x", 7, 31, 2**17, FEATURES, 64, 48, 2**12)
        raise OSError(errno.ENOSYS, "")

    @functools.cache  # noqa: B019
    def entry(self, path):
        """A file's name is asked about at each use, and a folder's attributes."""
        os.lstat(path, dir_fd=self.root)
        self.paths.append(path)
        lasts, attributes = self.attributes(node := len(self.paths) - 1)
        return struct.pack("Q8xQQ8x", node, FOR_EVER - lasts, lasts) + attributes

    @functools.cache  # noqa: B019
    def attributes(self, node):
        it = os.lstat(self.paths[node], dir_fd=self.root)
        times = [int(it.st_mtime)] * 3
        numbers = it.st_size, it.st_blocks, *times, it.st_mode, it.st_nlink, it.st_uid, it.st_gid
        lasts = 0 if stat.S_ISDIR(it.st_mode) else FOR_EVER
        return lasts, struct.pack("6Q12x4I12x", node, *numbers)


def listing(folder, size, offset):
    found = b""
    entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    for place, entry in enumerate(entries[offset:], offset + 1):
        name, kind = os.fsencode(entry.name), stat.S_IFMT(entry.stat(follow_symlinks=False).st_mode)
        record = struct.pack(
            f"QQII{len(name)}s0Q", entry.inode(), place, len(name), kind >> 12, name
        )
        if len(found) + len(record) > size:
            break
        found += record
    return found


def serve(device, view, calls):
    waiting = collections.deque()
    while True:
        while waiting and waiting[0][0] <= time.monotonic():
            send(device, waiting.popleft()[1])
        timeout = max(0, waiting[0][0] - time.monotonic()) if waiting else None
        if not select.select([device], [], [], timeout)[0]:
            continue
        try:
            request = os.read(device, 2**14)
        except BlockingIOError:  # its caller was killed meanwhile
            continue
        _, operation, number, node = REQUEST.unpack_from(request)
        if operation in (FORGET, FORGET_MANY, INTERRUPT):
            continue
        try:
            status, body = 0, view.answer(operation, node, request[REQUEST.size :])
        except OSError as error:
            status, body = -error.errno, b""
        reply = REPLY.pack(REPLY.size + len(body), status, number) + body
        if operation in (LOOKUP, GETATTR):
            calls[0] += 1
            waiting.append((time.monotonic() + DELAY, reply))
        else:
            send(device, reply)


def send(device, reply):
    with contextlib.suppress(FileNotFoundError):  # its caller was killed
        os.write(device, reply)


def main(folder, counter):
    with open(counter, "w+b") as file:  # noqa: PTH123
        file.truncate(8)
        calls = memoryview(mmap.mmap(file.fileno(), 8)).cast("Q")
    view, device = View(folder), os.open("/dev/fuse", os.O_RDWR | os.O_NONBLOCK)
    options = f"fd={device},rootmode=40000,user_id=0,group_id=0,allow_other".encode()
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.mount(b"slow", os.fsencode(folder), b"fuse", os.ST_RDONLY, options):
        sys.exit(f"{folder}: {os.strerror(ctypes.get_errno())}")
    if os.fork() == 0:
        os.setsid()
        os.closerange(0, 3)
        with contextlib.suppress(OSError):  # ENODEV, once it is unmounted
            serve(device, view, calls)
    os._exit(0)  # this Python's own files may be in the folder


main(*sys.argv[1:])
