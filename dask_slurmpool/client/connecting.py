"""TLS keys made for one cluster, and how the same user's other processes find them."""

import json
import logging
import os
import tempfile
from pathlib import Path
from typing import Any

import dask.config
from distributed import Client
from distributed.comm import get_address_host_port, resolve_address
from distributed.security import Security
from distributed.utils import import_term

from ..errors import SlurmPoolError
from ..node.keys import unpack
from ..server.keys import pack

logger = logging.getLogger(__name__)

LOADER_VARIABLE = "DASK_DISTRIBUTED__CLIENT__SECURITY_LOADER"
_LOADER_SETTING = "distributed.client.security-loader"
_LOADER = f"{__name__}.load"


class _Published:
    """The key files of this process's open clusters. While there is one, Dask's loader is ours."""

    def __init__(self) -> None:
        self.files: set[Path] = set()
        self.other_loader: str | None = None

    def add(self, address: str, security: Security) -> None:
        if (keys := pack(security, "client")) is None:
            return
        file = _key_file(address)
        try:
            file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=file.parent, delete=False) as private:
                json.dump(keys, private)
            Path(private.name).replace(file)
        except OSError as error:  # a home that is over its quota, as a rule
            logger.warning("Only Client(cluster) can connect: the keys cannot be saved. %s", error)
            return
        if (loader := dask.config.get(_LOADER_SETTING)) != _LOADER:
            self.other_loader = loader
        self.files.add(file)
        dask.config.set({_LOADER_SETTING: _LOADER})
        os.environ[LOADER_VARIABLE] = _LOADER  # for children that are not forked

    def remove(self, address: str) -> None:
        if (file := _key_file(address)) not in self.files:
            return
        file.unlink(missing_ok=True)
        self.files.remove(file)
        if not self.files:
            dask.config.set({_LOADER_SETTING: self.other_loader})
            os.environ.pop(LOADER_VARIABLE, None)
            if self.other_loader:
                os.environ[LOADER_VARIABLE] = self.other_loader


published = _Published()


def load(info: dict[str, str]) -> Security | None:
    """Dask's `security-loader`: the keys for a scheduler's address, if it is a pool's."""
    if info["address"].startswith("tls://") and (file := _key_file(info["address"])).exists():
        return unpack(json.loads(file.read_text()))
    if published.other_loader:
        return import_term(published.other_loader)(info)  # type: ignore[no-any-return]
    return None


def connect(address_or_scheduler_file: str | os.PathLike[str], **client_arguments: Any) -> Client:
    """A client for a cluster that another of this user's processes has open."""
    address = os.fspath(address_or_scheduler_file)
    if (file := Path(address).expanduser()).is_file():
        address = json.loads(file.read_text())["address"]
    elif "://" not in address:
        if not address.rpartition(":")[2].isdigit():
            raise SlurmPoolError(f"{address!r} is neither a scheduler's address nor a file.")
        address = f"tls://{address}"
    if (security := load({"address": address})) is None and address.startswith("tls://"):
        raise SlurmPoolError(
            f"There are no keys for {address} in {_key_file(address).parent}. The cluster is "
            "closed, is another user's, or runs on a host with another home folder."
        )
    return Client(address, security=security, **client_arguments)


def _key_file(address: str) -> Path:
    host, port = get_address_host_port(resolve_address(address))
    return Path.home() / ".cache" / "dask-slurmpool" / "keys" / f"{host}-{port}.json"
