"""TLS keys made for one cluster, and how the same user's other processes find them."""

import asyncio
import contextlib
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

from ..dask_internals import clients
from ..errors import SlurmPoolError
from ..node.keys import unpack
from ..node.network import interfaces
from ..server.keys import pack

logger = logging.getLogger(__name__)

# A scheduler writes its file a moment before the keys are saved.
_KEYS_DELAY = 3


class _KeyFiles:
    """The key files of this process's open clusters. While there is one, Dask's loader is ours."""

    def __init__(self) -> None:
        self._files: dict[str, Path] = {}  # by address: HOME may change while a pool is open
        self._borrowed: list[str] = []  # addresses whose files a server of its own has written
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
        self._files[address] = file
        self._install()

    def borrow(self, address: str) -> None:
        self._borrowed.append(address)
        self._install()

    def _install(self) -> None:
        if not os.environ.get(hook.MARKER):
            os.environ[hook.MARKER], self._set_marker = "1", True
        hook.install()

    def remove(self, address: str) -> None:
        if address in self._borrowed:
            self._borrowed.remove(address)
        elif file := self._files.pop(address, None):
            file.unlink(missing_ok=True)
        if not (self._files or self._borrowed) and self._set_marker:
            self._set_marker = False
            os.environ.pop(hook.MARKER, None)
            if dask.config.get(hook.SETTING, None) == hook.LOADER:
                dask.config.set({hook.SETTING: hook.fallback})
            hook.fallback = None


published = _KeyFiles()


def forget(port: int, keys: dict[str, Any] | None) -> None:
    """Delete the file that a killed server has left. Another may have its port by now."""
    for file in _key_folder().glob(f"*-{port}.json"):
        with contextlib.suppress(OSError, ValueError):
            if json.loads(file.read_text()) == keys:
                file.unlink()


def load(info: dict[str, str]) -> Security | None:
    """Dask's `security-loader`: the keys for a scheduler's address, if it is a pool's."""
    if info["address"].startswith("tls://") and (keys := _saved_keys(info["address"])):
        return keys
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


async def _find_pool(target: clients.Target) -> tuple[str, Security] | None:
    """The TLS address and the keys, if a client with no `security` is bound for a pool."""
    scheme, _, place = target.address.rpartition("://")
    if scheme not in ("", "tcp", "tls"):
        return None
    address, needs_keys = f"tls://{place}", scheme == "tls" and not target.has_keys
    loop = asyncio.get_running_loop()
    deadline = loop.time() + (_KEYS_DELAY if needs_keys and target.from_file else 0)
    while not (keys := await _look_up(address)):
        if loop.time() >= deadline:
            return None
        await asyncio.sleep(0.05)
    # A killed driver leaves its file behind, and another scheduler may have the port by now.
    if needs_keys or await _has_these_keys(address, keys, target.timeout):
        return address, keys
    return None


async def _look_up(address: str) -> Security | None:
    with contextlib.suppress(OSError, ValueError, RuntimeError):  # Dask reports a bad address
        _, port = get_address_host_port(address)
        if any(_key_folder().glob(f"*-{port}.json")):  # other clients wait for no name server
            return await asyncio.to_thread(_saved_keys, address)
    return None


async def _has_these_keys(address: str, keys: Security, timeout: float) -> bool:
    context = keys.get_connection_args("client")["ssl_context"]
    try:
        async with asyncio.timeout(timeout):
            _, writer = await asyncio.open_connection(*get_address_host_port(address), ssl=context)
    except OSError:
        return False
    writer.transport.abort()
    return True


def _saved_keys(address: str) -> Security | None:
    host, port = get_address_host_port(resolve_address(address))
    own = [one for addresses in interfaces().values() for one in addresses]
    # A scheduler on this host may be called by any of its addresses, such as localhost.
    is_local = host in own or host.startswith("127.") or host == "0.0.0.0"
    for candidate in [host, *own] if is_local else [host]:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return unpack(json.loads((_key_folder() / f"{candidate}-{port}.json").read_text()))
    return None


def _key_file(address: str) -> Path:
    host, port = get_address_host_port(resolve_address(address))
    return _key_folder() / f"{host}-{port}.json"


def _key_folder() -> Path:
    return Path.home() / ".cache" / "dask-slurmpool" / "keys"


clients.find_keys_with(_find_pool)
