"""A host's interfaces, and whether the scheduler can reach workers on the one that is named."""

import socket

import psutil

_PROBE_SECONDS = 3


def interfaces() -> dict[str, list[str]]:
    """Every interface of this host, with its IPv4 addresses."""
    return {
        name: [entry.address for entry in entries if entry.family == socket.AF_INET]
        for name, entries in psutil.net_if_addrs().items()
    }


def why_unusable(interface: str, driver: tuple[str, int]) -> str | None:
    """Why workers cannot listen on `interface`; None if they can."""
    here = interfaces()
    if not here.get(interface):
        usable = ", ".join(name for name, addresses in here.items() if addresses)
        return f"nodes have no IPv4 address there, only on {usable}"
    try:
        # The handshake needs a route in both directions.
        socket.create_connection(driver, _PROBE_SECONDS, (here[interface][0], 0)).close()
    except OSError:
        return "the driver has no route to the nodes' addresses there"
    return None
