"""Sockets that a forked child of the driver must not keep open.

Their other ends wait for them to close. A child that held them would keep leases and logins alive
after the driver's death.
"""

import os
import socket
import weakref
from typing import Protocol


class _Socket(Protocol):
    """Anything that has a file descriptor."""

    def fileno(self) -> int: ...


_private: weakref.WeakKeyDictionary[object, _Socket] = weakref.WeakKeyDictionary()


def keep_from_children(private: _Socket, owner: object) -> None:
    """Keep the socket out of forked children, for as long as `owner` exists."""
    _private[owner] = private


def _detach_in_child() -> None:
    # Replaced, not closed: the child's copies of their objects still own these numbers.
    with socket.socket() as dummy:
        for private in _private.values():
            if private.fileno() >= 0:
                os.dup2(dummy.fileno(), private.fileno(), inheritable=False)
    _private.clear()


os.register_at_fork(after_in_child=_detach_in_child)
