"""Send work to a kind. While a pool is open, Dask's collections and clients are changed for it."""

import contextlib
from collections.abc import Iterable, Iterator
from contextvars import ContextVar

import dask

from ..dask_internals import optimizers
from ..dask_internals.client_calls import ClientCalls
from ..model.driver import Driver
from ..model.routes import SIZES
from .environment import capture

_kind: ContextVar[str | None] = ContextVar("kind", default=None)
_calls = ClientCalls(_kind.get, lambda: capture(Driver()))


@contextlib.contextmanager
def on(kind: str) -> Iterator[None]:
    protect([kind])
    outer = dask.get_annotations().get("resources")
    kept = dict(outer) if isinstance(outer, dict) else {}
    kept.pop(_kind.get(), None)
    token = _kind.set(kind)
    try:
        with dask.annotate(resources={**kept, kind: 1}):
            yield
    finally:
        _kind.reset(token)
        if _calls.installed:
            protect([kind])  # the block may have imported a collection


def protect(resources: Iterable[str]) -> None:
    """Make work that names these resources, or a size, keep them."""
    optimizers.protect([*resources, *SIZES])
    _calls.install()


def restore() -> None:
    """Undo `protect`."""
    optimizers.restore()
    _calls.remove()
