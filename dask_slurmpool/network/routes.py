"""The driver's addresses."""

import warnings

from distributed.utils import get_ip

from ..node.network import interfaces


def primary() -> str:
    """The address that Dask gives out for this host."""
    with warnings.catch_warnings():
        # It warns where there is no default route, which is usual inside a cluster.
        warnings.simplefilter("ignore", RuntimeWarning)
        return str(get_ip())


def candidates(preferred: str) -> list[str]:
    """Addresses for a node to try, the likeliest first."""
    everywhere = [address for addresses in interfaces().values() for address in addresses]
    ordered = dict.fromkeys([preferred, *everywhere])
    return sorted(ordered, key=lambda address: address.startswith("127."))
