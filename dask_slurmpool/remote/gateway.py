"""Answer a driver on another computer, at the site, over its ssh session.

Each message is one line: the mark, and a pickle in base64. The driver sends calls. The gateway
answers each with any number of "say" and then "return" or "raise", and after the call "tunnel" it
becomes the far end of the relay.
"""

import asyncio
import base64
import dataclasses
import functools
import os
import pickle
import sys
from collections.abc import Mapping
from typing import Any

import cloudpickle
import dask.config

from ..client.environment import capture
from ..errors import SlurmPoolError
from ..model.driver import Driver
from ..settings.arguments import collect_arguments
from ..settings.cluster import Settings
from ..shell.login import MARK, relay_argv
from . import messages, pools
from .starting import Say

# The calls that tell how they are getting on.
SPEAKING = ("open_pool", "open_from_afar", "resume", "find_all", "stop")
# How often the gateway says that it is at work. A write is also how it finds the driver gone.
_BEAT_SECONDS = 2


def encode(message: object) -> bytes:
    return MARK.encode() + base64.b64encode(cloudpickle.dumps(message)) + b"\n"


def decode(text: str) -> Any:
    return pickle.loads(base64.b64decode(text))


async def open_from_afar(
    name: str | None,
    packed: Mapping[str, bytes],
    config_name: str | None,
    jobqueue: Mapping[str, Any],
    portable: Mapping[str, Any],
    log_level: int,
    say: Say,
) -> pools.Pool:
    """Read the arguments here, so that paths, Python and variables are the site's.

    `jobqueue` is what the driver's configuration has in that section, and goes over the site's.
    """
    dask.config.update(dask.config.config, {"jobqueue": jobqueue})
    given = messages.unpack(packed)
    arguments = dataclasses.replace(collect_arguments(given, config_name), site=None)
    settings = Settings.of(arguments, given)
    here = capture(Driver())
    config = dask.config.merge(here.config, portable["config"])
    driver = dataclasses.replace(here, config=config, imports=portable["imports"])
    return await pools.open_pool(name, settings, driver, log_level, say)


class Gateway:
    """Reads calls from standard input, and writes answers to `output`."""

    def __init__(self, output: int) -> None:
        self._output = output

    def serve(self) -> None:
        while line := sys.stdin.readline():
            name, arguments = decode(line.removeprefix(MARK))
            if name == "tunnel":
                self._become_tunnel(*arguments)
            try:
                self._write("return", asyncio.run(self._call(name, arguments)))
            except SlurmPoolError as error:
                self._write("raise", error)

    async def _call(self, name: str, arguments: tuple[Any, ...]) -> Any:
        function = open_from_afar if name == "open_from_afar" else getattr(pools, name)
        say = [functools.partial(self._write, "say")] if name in SPEAKING else []
        work = asyncio.create_task(function(*arguments, *say))
        while not (await asyncio.wait([work], timeout=_BEAT_SECONDS))[0]:
            self._write("say", "")
        return work.result()

    def _become_tunnel(self, silence: float, host: str, port: int) -> None:
        self._write("return", None)
        os.read(0, 1)  # the driver has read that, and leaves what follows to its relay
        os.dup2(self._output, 1)
        argv = relay_argv(silence, "far", host, port)
        os.execv(argv[0], argv)

    def _write(self, what: str, value: object) -> None:
        with open(self._output, "wb", closefd=False) as stream:
            stream.write(encode((what, value)))


def main() -> None:
    output = os.dup(1)
    os.dup2(2, 1)  # whatever else prints must not get into the tunnel
    Gateway(output).serve()
