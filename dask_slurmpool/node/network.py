"""Check that the scheduler can reach workers on the interface that the user named."""

import socket

import psutil

_PROBE_SECONDS = 3


def objection_to(interface: str, driver: tuple[str, int]) -> str | None:
    """Why workers cannot listen on `interface`; None if they can."""
    interfaces = {
        name: [entry.address for entry in entries if entry.family == socket.AF_INET]
        for name, entries in psutil.net_if_addrs().items()
    }
    if not interfaces.get(interface):
        usable = ", ".join(name for name, addresses in interfaces.items() if addresses)
        return f"nodes have no IPv4 address there, only on {usable}"
    try:
        # The handshake needs a route in both directions.
        socket.create_connection(driver, _PROBE_SECONDS, (interfaces[interface][0], 0)).close()
    except OSError:
        return "the driver has no route to the nodes' addresses there"
    return None
