"""Give each forked worker its own random numbers, as a fresh process would have.

Only generators that were seeded by the system are seeded again. One given a seed keeps it, except
Python's global one, which Python seeds at every fork, and PyTorch's, whose origin cannot be told.
"""

import contextlib
import gc
import os
import random
import sys
import weakref
from collections.abc import Iterator
from itertools import compress
from typing import Any

_python: weakref.WeakSet[random.Random] = weakref.WeakSet()
_numpy: list[Any] = []


@contextlib.contextmanager
def tracking_generators() -> Iterator[None]:
    """Record the generators that imports in this block seed from the system's entropy."""
    drawn = set()
    original = random.Random.seed

    def seed(self: random.Random, a: Any = None, version: int = 2) -> None:
        (_python.add if a is None else _python.discard)(self)
        original(self, a, version)

    def urandom(size: int) -> bytes:  # NumPy draws its seeds through this
        data = os.urandom(size)
        drawn.add(int.from_bytes(data))
        return data

    random.Random.seed, random._urandom = seed, urandom  # type: ignore[method-assign, attr-defined]
    try:
        yield
    finally:
        random.Random.seed, random._urandom = original, os.urandom  # type: ignore[method-assign, attr-defined]
    if module := sys.modules.get("numpy.random"):
        classes = set(module.BitGenerator.__subclasses__())
        objects = gc.get_objects()  # hundreds of thousands, so no Python runs for each
        for generator in compress(objects, map(classes.__contains__, map(type, objects))):
            entropy = getattr(generator._seed_seq, "entropy", None)
            if isinstance(entropy, int) and entropy in drawn:
                _numpy.append(generator)


def reseed() -> None:
    for generator in _python:
        generator.seed()
    for bits in _numpy:
        fresh = type(bits)()
        bits.__init__(fresh._seed_seq)
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
