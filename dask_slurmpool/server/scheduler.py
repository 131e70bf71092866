"""Where the scheduler listens, and who may talk to it."""

import logging
import warnings
from typing import Any, NamedTuple

import dask.config
from distributed import Scheduler
from distributed.comm import get_address_host_port, parse_address
from distributed.security import Security
from distributed.utils import get_ip

from ..errors import SettingsError
from ..node import network
from ..node.keys import hardened
from ..node.network import interfaces
from ..settings.cluster import Settings
from .keys import make_keys

logger = logging.getLogger(__name__)


def scheduler_arguments(settings: Settings) -> tuple[dict[str, Any], Security]:
    """The scheduler's arguments, and the cluster's keys."""
    options = dict(settings.scheduler_options)
    protocol = (options.get("protocol") or settings.protocol or "").removesuffix("://")
    security = options.get("security", settings.security)
    if security is None and protocol not in ("", "tls", "wss"):
        logger.warning(
            "protocol=%r has no TLS: anyone on this network can join the cluster.", protocol
        )
        security = False
    if security is False:
        security = Security(require_encryption=False, tls_ca_file=None)
    elif security is None or security is True:
        security = make_keys()
    security = hardened(security)
    has_keys = bool(security.get_tls_config_for_role("scheduler")["cert"])
    if (
        protocol
        and has_keys != (protocol in ("tls", "wss"))
        and security.require_encryption == has_keys
    ):
        raise SettingsError(f"protocol={protocol!r} contradicts `security`. Leave one of them out.")
    options |= {"protocol": protocol or ("tls" if has_keys else "tcp"), "security": security}
    configured = dask.config.get("distributed.scheduler.contact-address", None)
    if contact := options.get("contact_address") or configured:
        options["contact_address"] = _contact_address(str(contact), options["protocol"])
    options.setdefault("dashboard_address", "127.0.0.1:8787")
    if options["dashboard_address"] is None:  # Dask would serve its other routes to every host
        options |= {"dashboard_address": "127.0.0.1:0", "dashboard": False}
    return _place(options, settings), security


def _contact_address(given: str, protocol: str) -> str:
    """An address that was written for plain TCP, with the protocol that the scheduler speaks."""
    scheme, _, place = given.strip().rpartition("://")
    if (scheme, protocol) not in (("tcp", "tls"), ("ws", "wss")) and scheme not in ("", protocol):
        raise SettingsError(
            f"contact_address={given!r}: the scheduler's protocol is {protocol!r}. "
            f"Leave out '{scheme}://'."
        )
    host, _, port = place.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) <= 65535):
        raise SettingsError(
            f"contact_address={given!r}: give a host and a port, such as 'login:8786'."
        )
    return f"{protocol}://{place}"


def _place(options: dict[str, Any], settings: Settings) -> dict[str, Any]:
    interfaces = network.interfaces()
    if (own := options.get("interface")) and not interfaces.get(own):
        usable = ", ".join(name for name, addresses in interfaces.items() if addresses)
        raise SettingsError(
            f"scheduler_options names the interface {own!r}, which has no IPv4 address on this "
            f"host. These have one: {usable}."
        )
    if own or options.get("host"):
        return options
    if settings.site == "local":
        return options | {"host": "127.0.0.1"}
    # The driver of a server in a job may not be on the network that joins the nodes.
    if interfaces.get(settings.interface or "") and settings.server != "job":
        return options | {"interface": settings.interface}
    primary_address()  # Dask remembers the answer, and would warn if it had to find it
    return options


def primary_address() -> str:
    """The address that Dask gives out for this host."""
    with warnings.catch_warnings():
        # It warns where there is no default route, which is usual inside a cluster.
        warnings.simplefilter("ignore", RuntimeWarning)
        return str(get_ip())


def routes_to(preferred: str) -> list[str]:
    """Addresses for a node to try, the likeliest first."""
    everywhere = [address for addresses in interfaces().values() for address in addresses]
    ordered = dict.fromkeys([preferred, *everywhere])
    return sorted(ordered, key=lambda address: address.startswith("127."))


class SchedulerAddress(NamedTuple):
    """Where a scheduler listens, and the addresses at which a node might find it."""

    protocol: str
    port: int
    bound: str
    routes: list[str]


def scheduler_address(scheduler: Scheduler, for_nodes: bool = True) -> SchedulerAddress:
    """Only nodes are given its `contact_address`."""
    given = scheduler.contact_address if for_nodes else None
    bound, _ = get_address_host_port(scheduler.listen_address)
    contact = given or scheduler.address
    host, port = get_address_host_port(contact)
    anywhere = bound in ("", "0.0.0.0", "::") and not given
    routes = routes_to(host) if anywhere else [host]
    return SchedulerAddress(parse_address(contact)[0], port, bound or "0.0.0.0", routes)
