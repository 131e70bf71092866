"""Choose the libraries that an agent imports for its workers, beyond the user's `imports`."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from ..model.tunables import LEARNT_MEMORY_SHARE, PRELOAD_MEMORY_SHARE, PRELOAD_SECONDS_PER_WORKER


class Cost(NamedTuple):
    """Of importing most of a library, beyond NumPy, pandas and the libraries listed before it."""

    seconds: float
    mebibytes: int  # that count towards each worker's memory, whether or not it uses them
    needs: str = ""  # a library that it imports in turn
    for_tasks: bool = True  # or else a notebook mostly imports it for itself


# Each has a test that a worker forked after its import is as good as a fresh one. Those that are
# likeliest to be used come first.
LIBRARIES = {
    "xarray": Cost(0.1, 10),
    "zarr": Cost(0.1, 6),
    "pyarrow": Cost(0.05, 3),
    "joblib": Cost(0.05, 1),
    "scipy": Cost(0.6, 36),
    "sklearn": Cost(0.3, 20, needs="scipy"),
    "torch": Cost(1.5, 130),
    "matplotlib": Cost(0.4, 25, for_tasks=False),
}
# It picks a backend from the process's surroundings, which tasks often set first.
_NEVER = ("matplotlib.pyplot", "matplotlib.pylab")


def preloadable(modules: Iterable[str]) -> list[str]:
    """Of these names, the listed libraries and their public parts."""
    parts = ((name, name.split(".")) for name in modules)
    return [
        name
        for name, (library, *rest) in parts
        if library in LIBRARIES and len(rest) <= 1 and "._" not in name and name not in _NEVER
    ]


def to_preload(
    in_driver: Collection[str], in_workers: Collection[str], workers: int, memory: int
) -> list[str]:
    """The modules to import for that many workers, each of which has that much memory.

    What earlier workers have imported will be needed. What the driver has imported may not be, so
    it may take only as long as forking saves.
    """
    seconds = PRELOAD_SECONDS_PER_WORKER * (workers - 1)
    mebibytes, chosen = PRELOAD_MEMORY_SHARE * memory / 2**20, list[str]()
    for library, cost in LIBRARIES.items():
        known = [name for name in in_workers if name.partition(".")[0] == library]
        known *= cost.mebibytes * 2**20 <= LEARNT_MEMORY_SHARE * memory  # a larger kind used it
        guessed = [name for name in in_driver if name.partition(".")[0] == library]
        affordable = cost.seconds <= seconds and cost.mebibytes <= mebibytes
        if guessed and affordable and cost.for_tasks and cost.needs in ("", *chosen):
            seconds, mebibytes = seconds - cost.seconds, mebibytes - cost.mebibytes
            known += guessed
        chosen += sorted(set(known))
    return chosen
