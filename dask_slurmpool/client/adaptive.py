"""`adapt()`'s arguments, and what it returns."""

import asyncio
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import dask.config

from ..errors import SettingsError, nearest
from ..model.kinds import Kind
from ..model.targets import UNLIMITED, Adapt, Budget
from ..model.tunables import MOST_WORKERS, TICK
from ..settings import values

_UNITS = ("", "_jobs", "_cores", "_memory")
_TIMING = ("interval", "wait_count", "target_duration")
_CHOOSING_WORKERS = ("worker_key", "key", "attribute", "memory_ratio")
_KNOWN = [end + unit for end in ("minimum", "maximum") for unit in _UNITS] + list(_TIMING)


def read(options: Mapping[str, Any], kind: Kind) -> Adapt:
    """The minimum falls to `kind`, and "jobs" are groups of its workers."""
    for name in options.keys() - _KNOWN:
        if name in _CHOOSING_WORKERS:
            raise SettingsError(
                f"adapt({name}=...) cannot apply: the pool chooses which workers go, node by node."
            )
        raise SettingsError(f"Unknown argument of adapt: {name!r}.{nearest(name, _KNOWN)}")

    def get(name: str, reader: Callable[[Any], Any], default: Any) -> Any:
        value = options.get(name)
        if value is None:
            value = dask.config.get(f"distributed.adaptive.{name}", None)
        return default if value in (None, math.inf) else values.read(name, value, reader)

    def budget(end: str, default: float, stricter: Callable[[float, float], float]) -> Budget:
        workers = values.whole(0, MOST_WORKERS)
        return Budget(
            stricter(get(end, workers, default), get(f"{end}_jobs", workers, default) * kind.group),
            get(f"{end}_cores", values.whole(0, 10**9), default),
            get(f"{end}_memory", values.size, default),
        )

    minimum, maximum = budget("minimum", 0, max), budget("maximum", math.inf, min)
    for unit, least, most in zip(Budget._fields, minimum, maximum, strict=True):
        if least > most:
            raise SettingsError(
                f"adapt's minimum of {unit}, {least}, is above its maximum, {most}."
            )
    if (workers := minimum.takes(kind)) > MOST_WORKERS:
        raise SettingsError(
            f"adapt's minimum comes to {workers:,} workers of kind {kind.name!r}. "
            f"A kind can have {MOST_WORKERS:,} at most."
        )
    return Adapt(
        minimum,
        maximum,
        get("interval", values.seconds(0), 1),
        get("wait_count", values.whole(0, 10**9), 3),
        get("target_duration", values.seconds(0.001), 5),
    )


class Adaptation:
    """A running `adapt()`. `minimum` and `maximum` count workers."""

    def __init__(self, minimum: int, maximum: float, stop: Callable[[], object]) -> None:
        self.minimum, self.maximum, self._stop = minimum, maximum, stop

    def stop(self, reason: str = "") -> None:
        """Stop adapting, and keep the workers that there are."""
        self._stop()

    def __repr__(self) -> str:
        return f"<Adaptation: minimum={self.minimum}, maximum={self.maximum}>"


def take_unknown(options: dict[str, Any]) -> dict[str, Any]:
    """Remove and return the arguments that are for a user's own `Adaptive` class."""
    return {name: options.pop(name) for name in options.keys() - _KNOWN}


async def follow(own: Any, bounds: Adapt, amend: Callable[[Adapt], bool]) -> None:
    """Let a user's `Adaptive` subclass set the number of workers, until `amend` says no."""
    while True:
        target = min(int(await own.safe_target()), MOST_WORKERS)
        maximum = UNLIMITED._replace(workers=target)
        if not amend(replace(bounds, minimum=Budget(target, 0, 0), maximum=maximum)):
            return
        await asyncio.sleep(max(bounds.interval, TICK))
