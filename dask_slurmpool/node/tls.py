"""The socket under every TLS connection of a pool, in place of Python's `SSLSocket`.

That one makes a system call for each record of 16 KiB, and so a packet too. With OpenSSL 3.4 and
later it also lets one connection's failure fail all the thread's others (python/cpython#148594).
Here OpenSSL works on memory, and never sees the socket.
"""

import asyncio
import contextlib
import errno
import json
import socket
import ssl
import sys
from collections.abc import Callable
from typing import Any

# Ends that both offer this name, by ALPN, stop encrypting if they find that they share a host.
PLAIN_WITHIN_HOST = "dask-slurmpool/1"
# Bytes for each system call: one packet, as the kernel counts them. A connection keeps buffers of
# this size, and larger ones were no faster.
_BATCH = 60 * 2**10
# From this many bytes on, Python switches threads this often, for this long.
_LARGE, _SWITCH_SECONDS, _HURRY_SECONDS = 2**20, 0.0005, 0.1
_HEADER = 5  # bytes of a record, of which the last two give the length of the rest
_PASSED_ON = (
    "close family fileno getpeername getsockname getsockopt setblocking setsockopt shutdown"
)


class Socket:
    """As much of a non-blocking `SSLSocket` as Tornado and Dask use."""

    def __init__(
        self,
        context: ssl.SSLContext,
        raw: socket.socket,
        *,
        server_side: bool = False,
        server_hostname: str | None = None,
        do_handshake_on_connect: bool,
    ) -> None:
        self.encrypts = True
        self._raw = raw
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side, server_hostname)
        self.cipher, self.getpeercert = self._tls.cipher, self._tls.getpeercert
        self._unsent = memoryview(b"")  # encrypted, and not yet taken by the kernel
        self._taken = 0  # of the caller's bytes, to be acknowledged once those have gone
        self._header, self._rest = b"", 0  # of the handshake's record that is being read
        self._mirrored = b""  # the route, as the other end would tell it from this host

    def __getattr__(self, name: str) -> Any:
        """Nothing that moves data is passed on, since it would not be encrypted."""
        if name not in _PASSED_ON.split():
            raise AttributeError(name)
        return getattr(self._raw, name)

    def do_handshake(self) -> None:
        """Call it again for as long as it wants to read or to write."""
        try:
            self._exchange(self._tls.do_handshake)
            if self._tls.selected_alpn_protocol() == PLAIN_WITHIN_HOST:
                self.encrypts = not self._is_within_host()
            if not self.encrypts and sys.platform == "linux":
                with contextlib.suppress(OSError):  # BBR would pace packets that cross no network
                    self.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
        except BlockingIOError:
            if self._unsent:
                raise ssl.SSLWantWriteError(ssl.SSL_ERROR_WANT_WRITE) from None
            raise ssl.SSLWantReadError(ssl.SSL_ERROR_WANT_READ) from None

    def send(self, data: memoryview) -> int:
        """As with OpenSSL, a call that would block must be repeated with the same first bytes."""
        _hurry_for(len(data))
        if not self.encrypts:
            return self._raw.send(data)
        if not self._taken:
            with data[:_BATCH] as batch:
                while self._taken < len(batch):
                    self._taken += self._tls.write(batch[self._taken :])
        self._flush()
        taken, self._taken = self._taken, 0
        return taken

    def recv_into(self, buffer: bytearray | memoryview, size: int) -> int:
        _hurry_for(size)
        if not self.encrypts:
            return self._raw.recv_into(buffer, size)
        done = 0
        with memoryview(buffer) as view:
            while not done and (self._has_input() or self._fill()):
                with contextlib.suppress(ssl.SSLWantReadError):
                    while done < size and self._has_input():
                        count: Any = self._tls.read(size - done, view[done:])
                        if not count:  # the other end has said goodbye
                            return done
                        done += count
        return done

    def _is_within_host(self) -> bool:
        """Whether only this host's kernel is between the two ends, which have proved their keys.

        Each tells the other, under TLS, where it sees the connection run. Through a relay, they
        would see different ports or hosts.
        """
        here, there = self.getsockname(), self.getpeername()
        if not self._mirrored:
            host = socket.gethostname()
            self._tls.write(json.dumps([host, here, there]).encode())
            self._mirrored = json.dumps([host, there, here]).encode()
        return bool(self._exchange(self._tls.read) == self._mirrored and here[0] == there[0])

    def _exchange(self, step: Callable[[], Any]) -> Any:
        """Take one step of the handshake, with all the reading and writing that it needs."""
        while True:
            self._flush()
            try:
                result = step()
            except ssl.SSLWantReadError:
                self._flush()
                if not self._fill_within_record():
                    raise ConnectionResetError(
                        errno.ECONNRESET, "closed in the handshake"
                    ) from None
            except ssl.SSLError:
                with contextlib.suppress(OSError):
                    self._flush()  # the alert that tells the other end why
                raise
            else:
                self._flush()
                return result

    def _has_input(self) -> bool:
        return bool(self._incoming.pending or self._tls.pending())

    def _fill(self) -> int:
        """Returns zero once the other end has closed."""
        return self._incoming.write(self._raw.recv(_BATCH))

    def _fill_within_record(self) -> int:
        """What follows the handshake must stay with the kernel, where Tornado waits to see it."""
        data = self._raw.recv(self._rest or _HEADER - len(self._header))
        if self._rest:
            self._rest -= len(data)
        elif len(header := self._header + data) < _HEADER:
            self._header = header
        else:
            self._header, self._rest = b"", int.from_bytes(header[-2:])
        return self._incoming.write(data)

    def _flush(self) -> None:
        while self._unsent or self._outgoing.pending:
            self._unsent = self._unsent or memoryview(self._outgoing.read())
            self._unsent = self._unsent[self._raw.send(self._unsent) :] or memoryview(b"")


def _hurry_for(size: int) -> None:
    """Each batch gives up the GIL, which a task in pure Python would then keep for 5 ms."""
    if size >= _LARGE and (usual := sys.getswitchinterval()) > 2 * _SWITCH_SECONDS:
        sys.setswitchinterval(_SWITCH_SECONDS)
        asyncio.get_running_loop().call_later(_HURRY_SECONDS, sys.setswitchinterval, usual)
