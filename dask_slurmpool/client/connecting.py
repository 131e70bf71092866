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

import dask_slurmpool_hook as hook

from ..errors import SlurmPoolError
from ..node.keys import unpack
from ..server.keys import pack

logger = logging.getLogger(__name__)


class _KeyFiles:
    """The key files of this process's open clusters. While there is one, Dask's loader is ours."""

    def __init__(self) -> None:
        self.files: set[Path] = set()
        self._set_marker = False  # an inherited marker stays, for the parent's pools

    def add(self, address: str, security: Security) -> None:
        if (keys := pack(security, "client")) is None:
            return
        file = _key_file(address)
        try:
            file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=file.parent, delete=False) as private:
                json.dump(keys, private)
            Path(private.name).replace(file)
        except OSError as error:  # usually a home folder that is over its quota
            logger.warning("Only Client(cluster) can connect: the keys cannot be saved. %s", error)
            return
        self.files.add(file)
        if not os.environ.get(hook.MARKER):
            os.environ[hook.MARKER], self._set_marker = "1", True
        hook.install()

    def remove(self, address: str) -> None:
        if (file := _key_file(address)) not in self.files:
            return
        file.unlink(missing_ok=True)
        self.files.remove(file)
        if not self.files and self._set_marker:
            self._set_marker = False
            os.environ.pop(hook.MARKER, None)
            if dask.config.get(hook.SETTING, None) == hook.LOADER:
                dask.config.set({hook.SETTING: hook.fallback})
            hook.fallback = None


published = _KeyFiles()


def load(info: dict[str, str]) -> Security | None:
    """Dask's `security-loader`: the keys for a scheduler's address, if it is a pool's."""
    if info["address"].startswith("tls://") and (file := _key_file(info["address"])).exists():
        return unpack(json.loads(file.read_text()))
    if hook.fallback:
        return import_term(hook.fallback)(info)  # type: ignore[no-any-return]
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
