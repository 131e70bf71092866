"""Have workers write their results to the folder, all at once, and keep the folder tidy."""

import asyncio
import contextlib
import itertools
import math
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from dask.typing import Key
from distributed.scheduler import TaskState, WorkerState

from ...model.kinds import kind_name
from ...model.tunables import RESULT_OVERHEAD, TOUCH_EVERY, UNKNOWN_SPEED
from ...node import parking as files
from ...node.parking import Span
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
_PROBE_BYTES = 32 * 2**20
_NO_ROOM = (
    "there is no room. The pool leaves part of every disk free, and puts at most 5 GiB in a home "
    "folder unless `park_directory` names it"
)

Failures = dict[Key, str]  # why each could not be saved


@dataclass(slots=True)
class _Speed:
    """How fast one node parks: what it has written, in the time that it had a write under way."""

    writes: int = 0
    since: float = 0
    seconds: float = 0
    written: float = 0


class Saver:
    """Parks results within the room that there is: scattered values first, then the costliest."""

    def __init__(
        self, folder: Folder, replicas: ParkedReplicas, cost_of: Callable[[Key], float]
    ) -> None:
        """`cost_of` gives the seconds that it would take to compute a result again."""
        self.speed: float | None = None  # of one node, in bytes a second
        self.written_at = -math.inf
        self.files_stay = asyncio.Lock()  # while it is held, none is deleted or rewritten
        self._folder, self._replicas, self._cost_of = folder, replicas, cost_of
        self._numbers = itertools.count(1)
        self._waiting: Counter[int] = Counter()  # bytes that are yet to be written, by rank
        self._granted: dict[int, int] = {}  # the most that each file under way may take
        self._scattered_writes = self._savers = 0
        self._room, self._room_at, self._touched_at = 0, -math.inf, time.monotonic()
        self._measuring, self._relays = asyncio.Lock(), asyncio.Semaphore(_RELAYS)
        self._speeds: defaultdict[str, _Speed] = defaultdict(_Speed)

    async def save(self, worker: WorkerState, tasks: Sequence[TaskState]) -> Failures:
        """Returns once each result is parked, has failed, or is no longer on the worker."""
        failures: Failures = {}
        queue: deque[tuple[TaskState, int, int]] = deque()
        self._savers += 1
        try:
            await self._enqueue(tasks, queue)
            await asyncio.sleep(_SETTLE_SECONDS)
            if await self._folder.open(worker):
                await self._work_off(worker, queue, failures)
            why = self._folder.trouble
        except (OSError, NoAnswer) as error:
            why = str(error)
        finally:
            self._savers -= 1
            for _, its_rank, size in queue:
                self._waiting[its_rank] -= size
        return failures | {task.key: why for task, _, _ in queue}

    def seconds_for(self, nbytes: int, results: int) -> float:
        """How long one node would take to park them."""
        return (nbytes + results * RESULT_OVERHEAD) / (self.speed or UNKNOWN_SPEED)

    async def check(self, worker: WorkerState, measure: bool) -> None:
        """Try the folder from this worker and, to `measure` the speed, time a write."""
        folder, seconds = self._folder, _PROBE_BYTES / UNKNOWN_SPEED
        with contextlib.suppress(OSError, NoAnswer):
            direct = await folder.open(worker) and await folder.sees(worker)
            if direct and measure and await self._current_room() > 4 * _PROBE_BYTES:
                self._granted[number := next(self._numbers)] = _PROBE_BYTES
                try:
                    seconds = await folder.ask(
                        worker, "time_write", folder.file(number), _PROBE_BYTES
                    )
                finally:
                    self._record(number, None, [], ())
        if measure:
            self.speed = self.speed or _PROBE_BYTES / seconds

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
                    await self._rewrite(number)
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

    async def _enqueue(
        self, tasks: Iterable[TaskState], queue: deque[tuple[TaskState, int, int]]
    ) -> None:
        by_rank: defaultdict[int, list[tuple[TaskState, int, int]]] = defaultdict(list)
        pause = Yielder()
        try:
            for task in tasks:
                its_rank = rank(self._cost_of(task.key) if is_computable(task) else None)
                by_rank[its_rank].append(
                    (task, its_rank, size := task.get_nbytes() + _RECORD_BYTES)
                )
                self._waiting[its_rank] += size
                await pause()
        finally:
            for its_rank in sorted(by_rank, reverse=True):
                queue += by_rank[its_rank]

    async def _work_off(
        self, worker: WorkerState, queue: deque[tuple[TaskState, int, int]], failures: Failures
    ) -> None:
        direct = await self._folder.sees(worker)
        # After an error such as a full quota, ever smaller files are tried.
        largest, error, turn_at = math.inf, "", time.monotonic() + _TURN_SECONDS
        while queue:
            scattered = queue[0][1] == IRREPLACEABLE
            while not scattered and time.monotonic() < turn_at and self._has_scattered_to_write():
                await asyncio.sleep(_SETTLE_SECONDS)
            room = await self._current_room() - sum(self._granted.values())
            batch = self._take(worker, queue, min(largest, FILE_BYTES))
            failures |= {task.key: error for task, _, size in batch if size > largest}
            entries = ((entry, *entry[1:]) for entry in batch if entry[2] <= largest)
            batch, refused = admit(entries, room, self._waiting)
            failures |= {task.key: _NO_ROOM for task, _, _ in refused}
            if not batch:
                await asyncio.sleep(0)
                continue
            # Dask's sizes are guesses, so the file may also take a share of the spare room.
            guess = sum(size for _, _, size in batch)
            spare = (room - guess - self._waiting.total()) // (2 * self._savers)
            limit = guess + max(0, min(FILE_BYTES, spare))
            again: list[tuple[TaskState, int, int]] = []
            self._scattered_writes += scattered
            try:
                outcomes = await self._write(worker, [t.key for t, _, _ in batch], limit, direct)
                for (task, its_rank, _), outcome in zip(batch, outcomes, strict=True):
                    if isinstance(outcome, str):
                        failures[task.key] = outcome
                    elif isinstance(outcome, int):
                        again.append((task, its_rank, outcome))
            except OSError as raised:
                largest, error, again = min(largest, guess) // 2, str(raised), batch
            except NoAnswer:
                again = batch
                raise
            finally:
                self._scattered_writes -= scattered
                queue.extendleft(reversed(again))
                for _, its_rank, size in again:
                    self._waiting[its_rank] += size

    def _has_scattered_to_write(self) -> bool:
        return bool(self._waiting[IRREPLACEABLE] or self._scattered_writes)

    def _take(
        self, worker: WorkerState, queue: deque[tuple[TaskState, int, int]], most: float
    ) -> list[tuple[TaskState, int, int]]:
        """The results for one file. Scattered values have files of their own."""
        batch: list[tuple[TaskState, int, int]] = []
        scattered = queue[0][1] == IRREPLACEABLE
        for _ in range(min(len(queue), KEYS_AT_ONCE)):
            task, its_rank, size = queue[0]
            if (batch and size > most) or scattered != (its_rank == IRREPLACEABLE):
                break
            self._waiting[its_rank] -= size
            if (
                queue.popleft()
                and task in worker.has_what
                and task.key not in self._replicas.places
            ):
                batch.append((task, its_rank, size))
                most -= size
        return batch

    async def _current_room(self) -> int:
        """Between measurements, each file's size is counted off as it is finished."""
        async with self._measuring:
            if time.monotonic() - self._room_at > _ROOM_HOLDS_SECONDS and not self._granted:
                self._room, self._room_at = await self._folder.room(), time.monotonic()
        return self._room

    async def _write(
        self, worker: WorkerState, keys: list[Key], limit: int, direct: bool
    ) -> Sequence[Span | int | str]:
        folder, number = self._folder, next(self._numbers)
        self._granted[number] = limit
        self._replicas.expect(keys, number)
        outcomes: Sequence[Span | int | str] = ()
        speed = self._speeds[worker.host]
        speed.since, speed.writes = (
            speed.since if speed.writes else time.monotonic(),
            speed.writes + 1,
        )
        try:
            if direct:
                outcomes = await folder.ask(worker, "park", folder.file(number), keys, limit)
            else:
                async with self._relays:
                    records = await folder.ask(worker, "encode", keys)
                    outcomes = await folder.run(files.write, folder.file(number), records, limit)
            return outcomes
        finally:
            size = self._record(number, kind_name(worker.name), keys, outcomes)
            self._time(worker.host, size + RESULT_OVERHEAD * len(outcomes))

    def _record(
        self, number: int, kind: str | None, keys: list[Key], outcomes: Sequence[Span | int | str]
    ) -> int:
        spans = [outcome if isinstance(outcome, tuple) else None for outcome in outcomes]
        size = sum(span[1] for span in spans if span)
        self._replicas.files[number] = file = File(kind, size)
        for key, span in itertools.zip_longest(keys, spans):
            self._replicas.settle(key, number, span)
        del self._granted[number]
        self._room -= size
        self._replicas.changed |= not file.keys or file.live < size
        return size

    def _time(self, host: str, written: int) -> None:
        speed, now = self._speeds[host], time.monotonic()
        speed.seconds, speed.since = speed.seconds + now - speed.since, now
        speed.writes, speed.written = speed.writes - 1, speed.written + written
        if written:
            self.written_at = now
        if speed.written >= _PROBE_BYTES:  # less would measure only the latency
            self.speed = speed.written / speed.seconds
        if not speed.writes and speed.written < _PROBE_BYTES:
            del self._speeds[host]

    async def _rewrite(self, old: int) -> None:
        replicas, folder = self._replicas, self._folder
        file = replicas.files[old]
        if await self._current_room() - sum(self._granted.values()) < file.live or not file.keys:
            return
        (keys, spans), number = replicas.by_file(file.keys)[old], next(self._numbers)
        self._granted[number] = file.live
        replicas.expect(keys, number)
        outcomes: Sequence[Span | int | str] = ()
        try:
            with contextlib.suppress(OSError):
                outcomes = await folder.run(
                    files.copy, folder.file(old), spans, folder.file(number)
                )
        finally:
            self._record(number, file.kind, keys, outcomes)
            file.size = file.live  # whatever is left could not be read, and is not tried again
