"""TLS contexts made from a cluster's keys, for both nodes and the driver."""

import contextlib
import functools
import ssl
from collections.abc import Callable
from typing import Any

from distributed import Worker
from distributed.security import Security

LOADER = f"{__name__}.load"

_spare_context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def _clearing_errors(method: Callable[..., Any]) -> Callable[..., Any]:
    """With OpenSSL 3.4 and later, Python leaves a failed system call on the thread's error queue.

    Every other TLS connection of the thread then fails with that error, so one dead worker would
    take down the cluster (python/cpython#148594). A refused cipher list empties the queue.
    """

    def clearing(*args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        except ssl.SSLError:
            raise
        except OSError:
            with contextlib.suppress(ssl.SSLError):
                _spare_context.set_ciphers("-")
            raise

    return clearing


class _Socket(ssl.SSLSocket):
    """A TLS socket that clears OpenSSL's error queue after a failed system call."""

    read = _clearing_errors(ssl.SSLSocket.read)
    send = _clearing_errors(ssl.SSLSocket.send)
    do_handshake = _clearing_errors(ssl.SSLSocket.do_handshake)


class _Hardened(Security):
    """Dask's `Security`, with cached contexts whose sockets are `_Socket`."""

    tls_min_version: ssl.TLSVersion
    tls_max_version: ssl.TLSVersion | None

    def _get_tls_context(self, tls: dict[str, Any], purpose: ssl.Purpose) -> Any:
        versions = self.tls_min_version, self.tls_max_version
        return _context(tuple(tls.items()), purpose, *versions)

    def __reduce__(self) -> tuple[Any, ...]:
        # Unpickles as Dask's own, for processes that lack this module.
        return Security, (), (None, {name: getattr(self, name) for name in Security.__slots__})


@functools.lru_cache(maxsize=8)  # so that workers inherit theirs from the agent
def _context(tls: tuple[Any, ...], purpose: ssl.Purpose, min_version: Any, max_version: Any) -> Any:
    plain = Security(tls_min_version=min_version, tls_max_version=max_version)
    if context := plain._get_tls_context(dict(tls), purpose):
        context.sslsocket_class = _Socket
        if purpose == ssl.Purpose.CLIENT_AUTH:
            context.num_tickets = 0  # Dask resumes no sessions, and sending one can fail unseen
    return context


def hardened(security: Security) -> Security:
    if type(security) is not Security:
        return security
    copy = _Hardened.__new__(_Hardened)
    for name in Security.__slots__:
        setattr(copy, name, getattr(security, name))
    return copy


def unpack(keys: dict[str, Any] | None) -> Security:
    security = hardened(Security(**keys or {"require_encryption": False}))
    security.get_connection_args("worker")
    security.get_listen_args("worker")
    return security


def load(info: dict[str, str]) -> Security | None:
    """Dask's `security-loader`, which lets a task open `Client(scheduler_address)`."""
    # By port alone: this node may know the scheduler's host by another address.
    port = ":" + info["address"].rpartition(":")[2]
    for worker in Worker._instances:
        if worker.scheduler.address.endswith(port):
            return worker.security
    return None
