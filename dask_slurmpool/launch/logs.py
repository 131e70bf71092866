"""What workers and agents have printed: a bounded tail in memory, and all of it in files."""

import asyncio
import logging
from collections import OrderedDict
from pathlib import Path
from urllib.parse import quote

from ..tasks import in_thread

logger = logging.getLogger(__name__)

_TAIL_CHARACTERS = 2**14
_DEAD_KEPT = 500
_UNWRITTEN_CHARACTERS = 2**26


class Logs:
    """The output of one pool's workers and agents, by name."""

    def __init__(self, directory: str | None, prefix: str) -> None:
        self._directory, self._prefix = directory, prefix
        self._live: dict[str, str] = {}
        self._dead: OrderedDict[str, str] = OrderedDict()
        self._crashed: set[str] = set()  # live, but an earlier process of theirs died
        self._unwritten: dict[str, list[str]] = {}
        self._backlog = 0
        self._writing: asyncio.Task[None] | None = None

    def add(self, name: str, text: str) -> None:
        self._live[name] = (self._live.get(name, "") + text)[-_TAIL_CHARACTERS:]
        if self._directory and self._backlog < _UNWRITTEN_CHARACTERS:
            self._unwritten.setdefault(name, []).append(text)
            self._backlog += len(text)
            if self._writing is None or self._writing.done():
                self._writing = asyncio.create_task(self._write_all())

    def note_death(self, name: str) -> None:
        self._crashed.add(name)

    def retire(self, name: str) -> None:
        self._crashed.discard(name)
        if text := self._live.pop(name, ""):
            self._dead[name] = text
        if len(self._dead) > _DEAD_KEPT:
            self._dead.popitem(last=False)

    def tail(self, name: str, lines: int = 15) -> str:
        return "\n".join(self._live.get(name, "").strip().splitlines()[-lines:])

    def beyond_dask(self) -> dict[str, str]:
        """The logs that Dask cannot fetch: those of agents, and of workers that have died."""
        live = self._live.items()
        return self._dead | {n: t for n, t in live if n in self._crashed or n.startswith("agent ")}

    async def close(self) -> None:
        if self._writing:
            await self._writing

    async def _write_all(self) -> None:
        while self._unwritten and self._directory:
            batch, self._unwritten, self._backlog = self._unwritten, {}, 0
            await in_thread(self._write, batch)

    def _write(self, batch: dict[str, list[str]]) -> None:
        assert self._directory
        for name, texts in batch.items():
            file = Path(self._directory, quote(f"{self._prefix}-{name}.log".replace(" ", "-"), ""))
            try:
                with file.open("a", encoding="utf-8") as stream:
                    stream.writelines(texts)
            except OSError as error:
                logger.warning("Logs are no longer written to log_directory: %s", error)
                self._directory = None
                return
