"""Have workers write their results to the folder, all at once, and keep the folder tidy."""

import asyncio
import contextlib
import itertools
import math
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dask.typing import Key
from distributed.scheduler import TaskState, WorkerState

from ...model.kinds import kind_name
from ...model.tunables import RESULT_OVERHEAD, TOUCH_EVERY, UNKNOWN_SPEED
from ...node import parking as files
from ...node.parking import Outcome
from ...node.plugin import KEYS_AT_ONCE
from ...planning.parking import IRREPLACEABLE, admit, rank
from ...tasks import Yielder
from .folder import Folder, NoAnswer
from .replicas import File, ParkedReplicas, is_computable

# A file stays for as long as any result in it is wanted, and is rewritten once little of it is.
FILE_BYTES = 64 * 2**20
_SPARSE_SHARE, _SPARSE_BYTES = 0.25, 2**20
# What a record takes beyond its value, at a guess.
_RECORD_BYTES = 128
# Drains that start together say what they hold before any takes room.
_SETTLE_SECONDS = 0.02
# A quota cannot be seen beforehand, so results wait this long for others' scattered values.
_TURN_SECONDS = 3
_ROOM_HOLDS_SECONDS = 1
# Workers whose data passes through the server's memory at once.
_RELAYS = 2
# Writing less than this measures only the latency.
_MEASURABLE_BYTES = 32 * 2**20
_NO_ROOM = (
    "there is no room. The pool leaves part of every disk free, and puts at most 5 GiB in a home "
    "folder unless `park_directory` names it"
)

Failures = dict[Key, str]  # why each could not be saved


class _Result(NamedTuple):
    """A result that is to be parked. Its size is a guess until a worker has serialized it."""

    task: TaskState
    rank: int
    size: int


class _Queue:
    """One worker's results, most valuable first. `waiting` counts all workers' bytes by rank."""

    def __init__(self, waiting: Counter[int]) -> None:
        self._waiting = waiting
        self._by_rank: defaultdict[int, deque[_Result]] = defaultdict(deque)

    @property
    def first_rank(self) -> int | None:
        return max((its for its, results in self._by_rank.items() if results), default=None)

    def add(self, result: _Result) -> None:
        self._by_rank[result.rank].append(result)
        self._waiting[result.rank] += result.size

    def take(self, most_bytes: float) -> list[_Result]:
        """The results for one file: at least one. Scattered values have files of their own."""
        batch: list[_Result] = []
        for its_rank in sorted(self._by_rank, reverse=True):
            results = self._by_rank[its_rank]
            while (
                results
                and (not batch or results[0].size <= most_bytes)
                and len(batch) < KEYS_AT_ONCE
            ):
                batch.append(result := results.popleft())
                self._waiting[its_rank] -= result.size
                most_bytes -= result.size
            if results or (batch and its_rank == IRREPLACEABLE):
                break
        return batch

    def clear(self) -> Iterator[_Result]:
        while batch := self.take(math.inf):
            yield from batch


@dataclass(slots=True)
class _Throughput:
    """What one node has written, in the time that it had a write under way."""

    writes: int = 0
    since: float = 0
    seconds: float = 0
    written: int = 0

    def count(self, writes: int, written: int = 0) -> None:
        now = time.monotonic()
        self.seconds += (now - self.since) * bool(self.writes)
        self.since, self.writes, self.written = now, self.writes + writes, self.written + written


class Saver:
    """Parks results within the room that there is: scattered values first, then the costliest."""

    def __init__(
        self, folder: Folder, replicas: ParkedReplicas, cost_of: Callable[[Key], float]
    ) -> None:
        """`cost_of` gives the seconds that it would take to compute a result again."""
        self.speed: float | None = None  # of one node, in bytes a second
        self.written_at = -math.inf
        self.pause = Yielder()  # for all drains, of which there may be thousands at once
        self.files_stay = asyncio.Lock()  # while it is held, none is deleted or rewritten
        self._folder, self._replicas, self._cost_of = folder, replicas, cost_of
        self._numbers = itertools.count(1)
        self._waiting: Counter[int] = Counter()
        self._granted: dict[int, int] = {}  # the most that each file under way may take
        self._scattered_writes = self._queues = 0
        self._room, self._room_at, self._touched_at = 0, -math.inf, time.monotonic()
        self._measuring, self._relays = asyncio.Lock(), asyncio.Semaphore(_RELAYS)
        self._throughputs: defaultdict[str, _Throughput] = defaultdict(_Throughput)

    async def save(self, worker: WorkerState, tasks: Iterable[TaskState]) -> Failures:
        """Returns once each result is parked, has failed, or is no longer on the worker."""
        failures: Failures = {}
        queue = _Queue(self._waiting)
        self._queues += 1
        try:
            for task in tasks:
                cost = self._cost_of(task.key) if is_computable(task) else None
                queue.add(_Result(task, rank(cost), task.get_nbytes() + _RECORD_BYTES))
                await self.pause()
            await asyncio.sleep(_SETTLE_SECONDS)
            if await self._folder.open(worker):
                await self._work_off(worker, queue, failures)
            why = self._folder.trouble
        except (OSError, NoAnswer) as error:
            why = str(error)
        finally:
            self._queues -= 1
            unwritten = list(queue.clear())
        return failures | {result.task.key: why for result in unwritten}

    def seconds_for(self, nbytes: int, results: int) -> float:
        """How long one node would take to park them."""
        return (nbytes + results * RESULT_OVERHEAD) / (self.speed or UNKNOWN_SPEED)

    async def check(self, worker: WorkerState, measure: bool) -> None:
        """Try the folder from this worker and, to `measure` the speed, time a write."""
        folder, size, speed = self._folder, _MEASURABLE_BYTES, UNKNOWN_SPEED
        with contextlib.suppress(OSError, NoAnswer):
            direct = await folder.open(worker) and await folder.sees(worker)
            if direct and measure and await self._free_room() > 4 * size:
                with self._writing(None, [], size) as (path, _):
                    speed = size / await folder.ask(worker, "time_write", path, size)
        if measure:
            self.speed = self.speed or speed

    async def tidy(self) -> None:
        """Delete the files that nothing is wanted of, and rewrite those that are mostly waste."""
        replicas, now = self._replicas, time.monotonic()
        if not self._folder.path or not (replicas.changed or now - self._touched_at > TOUCH_EVERY):
            return
        replicas.changed, self._touched_at = False, now
        try:
            for number, file in list(replicas.files.items()):
                waste = file.size - file.live
                if file.keys and file.live < _SPARSE_SHARE * file.size and waste > _SPARSE_BYTES:
                    await self._rewrite(number, file)
            replicas.files = {number: file for number, file in replicas.files.items() if file.keys}
            keep = replicas.files.keys() | self._granted.keys()
            await self._folder.run(files.tidy, self._folder.path, keep, next(self._numbers))
            self._room_at = -math.inf
        except (OSError, NoAnswer):
            replicas.changed = True

    def new_file(self, kind: str | None, size: int) -> int:
        number = next(self._numbers)
        self._replicas.files[number] = File(kind, size)
        return number

    async def _work_off(self, worker: WorkerState, queue: _Queue, failures: Failures) -> None:
        # After an error such as a full quota, ever smaller files are tried.
        largest, error, turn_at = math.inf, "", time.monotonic() + _TURN_SECONDS
        while (first_rank := queue.first_rank) is not None:
            scattered = first_rank == IRREPLACEABLE
            while not scattered and time.monotonic() < turn_at and self._has_scattered_to_write():
                await asyncio.sleep(_SETTLE_SECONDS)
            await self.pause()
            direct, room = await self._folder.sees(worker), await self._free_room()
            batch = [r for r in queue.take(min(largest, FILE_BYTES)) if self._is_due(r, worker)]
            failures |= {r.task.key: error for r in batch if r.size > largest}
            candidates = ((r, r.rank, r.size) for r in batch if r.size <= largest)
            batch, refused = admit(candidates, room, self._waiting)
            failures |= {r.task.key: _NO_ROOM for r in refused}
            # Sizes are guesses, so the file may also take a share of the room that is spare.
            guess = sum(result.size for result in batch)
            spare = (room - guess - self._waiting.total()) // (2 * self._queues)
            limit, again = guess + max(0, min(FILE_BYTES, spare)), batch
            self._scattered_writes += scattered
            try:
                outcomes = await self._write(worker, [r.task.key for r in batch], limit, direct)
                pairs = list(zip(batch, outcomes, strict=True))
                failures |= {r.task.key: why for r, why in pairs if isinstance(why, str)}
                again = [r._replace(size=size) for r, size in pairs if isinstance(size, int)]
            except OSError as raised:
                largest, error = min(largest, guess) // 2, str(raised)
            finally:
                self._scattered_writes -= scattered
                for result in again:
                    queue.add(result)

    def _has_scattered_to_write(self) -> bool:
        return bool(self._waiting[IRREPLACEABLE] or self._scattered_writes)

    def _is_due(self, result: _Result, worker: WorkerState) -> bool:
        return result.task in worker.has_what and result.task.key not in self._replicas.places

    async def _free_room(self) -> int:
        """The disk is measured while no file is under way. After that, each is counted off."""
        async with self._measuring:
            if time.monotonic() - self._room_at > _ROOM_HOLDS_SECONDS and not self._granted:
                self._room, self._room_at = await self._folder.room(), time.monotonic()
        return self._room - sum(self._granted.values())

    async def _write(
        self, worker: WorkerState, keys: list[Key], limit: int, direct: bool
    ) -> list[Outcome]:
        if not keys:
            return []
        folder, throughput = self._folder, self._throughputs[worker.host]
        throughput.count(+1)
        try:
            with self._writing(kind_name(worker.name), keys, limit) as (path, outcomes):
                if direct:
                    outcomes += await folder.ask(worker, "park", path, keys, limit)
                else:
                    async with self._relays:
                        records = await folder.ask(worker, "encode", keys)
                        outcomes += await folder.run(files.write, path, records, limit)
                await self.pause()
        finally:
            throughput.count(-1)
        self.written_at = time.monotonic()
        throughput.count(0, _size_of(outcomes) + RESULT_OVERHEAD * len(keys))
        if throughput.written >= _MEASURABLE_BYTES:
            self.speed = throughput.written / throughput.seconds
        return outcomes

    async def _rewrite(self, number: int, file: File) -> None:
        if await self._free_room() >= file.live and file.keys:
            keys, spans = self._replicas.by_file(file.keys)[number]
            with (
                contextlib.suppress(OSError),
                self._writing(file.kind, keys, file.live) as (path, outcomes),
            ):
                outcomes += await self._folder.run(
                    files.copy, self._folder.file(number), spans, path
                )
            file.size = file.live  # whatever is left could not be read, and is not tried again

    @contextlib.contextmanager
    def _writing(
        self, kind: str | None, keys: Sequence[Key], limit: int
    ) -> Iterator[tuple[str, list[Outcome]]]:
        """Reserve room for a new file. Yields its path, and a list to put the outcomes in."""
        replicas, number = self._replicas, next(self._numbers)
        outcomes: list[Outcome] = []
        self._granted[number] = limit
        replicas.expect(keys, number)
        try:
            yield self._folder.file(number), outcomes
        finally:
            replicas.files[number] = file = File(kind, _size_of(outcomes))
            for key, outcome in itertools.zip_longest(keys, outcomes):
                replicas.settle(key, number, outcome if isinstance(outcome, tuple) else None)
            del self._granted[number]
            self._room -= file.size
            replicas.changed |= not file.keys or file.live < file.size


def _size_of(outcomes: Iterable[Outcome]) -> int:
    return sum(outcome[1] for outcome in outcomes if isinstance(outcome, tuple))
