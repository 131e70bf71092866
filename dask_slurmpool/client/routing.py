"""Send work to a kind, and keep that through the optimisation of arrays and bags."""

import contextlib
import copy
import importlib
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import Any

import dask
import dask.config
from dask.blockwise import optimize_blockwise
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph, Layer

_OPTIMIZERS = {"array_optimize": "dask.array.optimization", "bag_optimize": "dask.bag.core"}


# The resources that the kinds of this process's pools offer.
_offered: set[str] = set()
_kind: ContextVar[str | None] = ContextVar("kind", default=None)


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


def protect(resources: Iterable[str]) -> None:
    """Make annotations that name these resources survive optimisation."""
    _offered.update(resources)
    for setting in _OPTIMIZERS:
        if not isinstance(current := dask.config.get(setting, None), _KeepKinds):
            dask.config.set({setting: _KeepKinds(setting, current)})


def restore() -> None:
    """Put back the optimisers that `protect` replaced."""
    _offered.clear()
    for setting in _OPTIMIZERS:
        if isinstance(ours := dask.config.get(setting, None), _KeepKinds):
            del dask.config.config[dask.config.canonical_name(setting, dask.config.config)]
            if ours.previous:
                dask.config.set({setting: ours.previous})


class _KeepKinds:
    """Leaves out the steps that drop annotations, for graphs that name a kind and no others."""

    def __init__(self, setting: str, previous: Any) -> None:
        self._setting, self.previous = setting, previous

    def __call__(self, graph: Any, keys: Any, **options: Any) -> Any:
        layers = getattr(graph, "layers", {})
        if not (tagged := {name: _tag(one) for name, one in layers.items() if _names_a_kind(one)}):
            return self._usual()(graph, keys, **options)
        graph = HighLevelGraph({**layers, **tagged}, graph.dependencies)
        keys = list(flatten(keys if isinstance(keys, list | set) else [keys]))
        return optimize_blockwise(graph, keys=keys).cull(set(keys))

    def _usual(self) -> Any:
        return self.previous or importlib.import_module(_OPTIMIZERS[self._setting]).optimize

    def __reduce__(self) -> tuple[Any, ...]:
        # Graphs carry their optimiser to the scheduler. Another cluster's may not have this
        # package; there this unpickles as the usual one.
        return dask.config.get, (self._setting, self._usual())


def _names_a_kind(layer: Layer) -> bool:
    resources = (layer.annotations or {}).get("resources")
    return isinstance(resources, dict) and not _offered.isdisjoint(resources)


def _tag(layer: Layer) -> Layer:
    """Dask fuses layers whose resources differ into one that needs both, unless they also differ
    in an annotation that it does not know.
    """
    assert layer.annotations
    tagged = copy.copy(layer)
    tagged.annotations = {**layer.annotations, "slurmpool": str(layer.annotations["resources"])}
    return tagged
