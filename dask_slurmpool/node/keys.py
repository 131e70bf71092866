"""TLS contexts made from a cluster's keys, for both nodes and the driver."""

import functools
import ssl
from typing import Any

from distributed import Worker
from distributed.security import Security

from .tls import PLAIN_WITHIN_HOST, Socket

LOADER = f"{__name__}.load"


class _Hardened(Security):
    """Dask's `Security`, with cached contexts whose sockets are `Socket`."""

    plain_within_host: bool
    tls_min_version: ssl.TLSVersion
    tls_max_version: ssl.TLSVersion | None

    def _get_tls_context(self, tls: dict[str, Any], purpose: ssl.Purpose) -> Any:
        versions = self.tls_min_version, self.tls_max_version
        return _context(tuple(tls.items()), purpose, *versions, self.plain_within_host)

    def __reduce__(self) -> tuple[Any, ...]:
        # Unpickles as Dask's own, for processes that lack this module.
        return Security, (), (None, {name: getattr(self, name) for name in Security.__slots__})


@functools.lru_cache(maxsize=8)  # so that workers inherit theirs from the agent
def _context(
    tls: tuple[Any, ...],
    purpose: ssl.Purpose,
    min_version: Any,
    max_version: Any,
    plain_within_host: bool,
) -> Any:
    plain = Security(tls_min_version=min_version, tls_max_version=max_version)
    if context := plain._get_tls_context(dict(tls), purpose):
        context.wrap_socket = functools.partial(Socket, context)
        if plain_within_host:
            context.set_alpn_protocols([PLAIN_WITHIN_HOST])
        if purpose == ssl.Purpose.CLIENT_AUTH:
            context.num_tickets = 0  # Dask resumes no sessions, and sending one can fail unseen
    return context


def hardened(security: Security, plain_within_host: bool = False) -> Security:
    if type(security) is not Security:
        return security
    copy = _Hardened.__new__(_Hardened)
    copy.plain_within_host = plain_within_host
    for name in Security.__slots__:
        setattr(copy, name, getattr(security, name))
    return copy


def unpack(keys: dict[str, Any] | None, plain_within_host: bool = False) -> Security:
    security = hardened(Security(**keys or {"require_encryption": False}), plain_within_host)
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
