"""Hold a connection to the driver, and return when the driver is gone or the time is up.

The kernels keep the connection alive, so a driver that is only busy or stopped keeps it.
This runs on any Python from 3.6, with the standard library alone.
"""

import os
import select
import signal
import socket
import sys
import time

CONNECT_SECONDS = 3
POLL_SECONDS = 0.2
# Exit statuses: as the driver said; it never answered; it has gone.
# They differ from those of a Python that cannot start.
ENDED, UNREACHED, LOST = 0, 68, 69
# Names a process; when that has ended, so does the lease.
GUARDED = "DASK_SLURMPOOL_GUARDED"
# Names the shell that ends an agent once the agent's lease has ended.
GUARD = "DASK_SLURMPOOL_GUARD"
NOTICE = b"!"  # to the driver, on SIGUSR1: Slurm has begun to end the job
NO_ROUTE = "No route to the driver"
NO_PYTHON = "No Python on this node can run the lease"


def keep_alive(connection: socket.socket, interval: float, seconds: float) -> None:
    """Have the kernel probe the other host, and drop `connection` after `seconds` of silence."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (
        ("TCP_KEEPIDLE", interval),
        ("TCP_KEEPINTVL", interval),
        ("TCP_KEEPCNT", min(127, seconds // interval)),
        ("TCP_USER_TIMEOUT", 1000 * seconds),  # where there is one, it replaces the count
    ):
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), int(value))


def take(token: str, host: str, port: int, seconds: float) -> socket.socket:
    # Bytes spare the import of the IDNA codec.
    connection = socket.create_connection((host.encode(), port), CONNECT_SECONDS)  # type: ignore[arg-type]
    # Cancelling the job takes a moment too.
    keep_alive(connection, min(max(1, seconds // 40), 3600), seconds - max(4, seconds / 15))
    connection.settimeout(seconds * 0.75)
    node = os.environ.get("SLURMD_NODENAME", "-")
    connection.sendall(f"{token} {node} {host}\n".encode())
    if connection.recv(1) != b"+":
        raise OSError("something other than the driver answered")
    return connection


def hold(connection: socket.socket) -> int:
    """Each line from the driver is the number of seconds that are left."""
    deadline, guarded = float("inf"), int(os.environ.get(GUARDED, os.getpid()))
    signal.signal(signal.SIGUSR1, lambda *_: connection.send(NOTICE))
    try:
        while time.monotonic() < deadline:
            os.kill(guarded, 0)
            if select.select([connection], [], [], POLL_SECONDS)[0]:
                deadline = time.monotonic() + float(connection.recv(4096).split()[-1])
    except (OSError, IndexError):
        return LOST
    return ENDED


def main(token: str, seconds: str, port: str, *hosts: str) -> int:
    tried = []
    for host in hosts:
        try:
            connection = take(token, host, int(port), float(seconds))
        except OSError as error:
            tried.append(f"{host}:{port} ({error})")
        else:
            return hold(connection)
    print(f"{NO_ROUTE}. Tried {', '.join(tried)}.", file=sys.stderr)
    return UNREACHED


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
