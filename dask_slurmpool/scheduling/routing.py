"""Send work to a kind, and keep that through the optimisation of arrays and bags."""

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

import dask
import dask.config
from dask.blockwise import optimize_blockwise
from dask.core import flatten

# Dask fuses layers whose resources differ into one that needs both. It never fuses layers that
# differ in an annotation that it does not know.
_ANNOTATION = "slurmpool_kind"
_OPTIMIZERS = {"array_optimize": "dask.array.optimization", "bag_optimize": "dask.bag.core"}


@contextlib.contextmanager
def on(kind: str) -> Iterator[None]:
    for setting in _OPTIMIZERS:
        if not isinstance(current := dask.config.get(setting, None), _KeepKinds):
            dask.config.set({setting: _KeepKinds(setting, current)})
    outer = dask.get_annotations()
    resources = outer.get("resources")
    kept = dict(resources) if isinstance(resources, dict) else {}
    kept.pop(outer.get(_ANNOTATION), None)
    with dask.annotate(resources={**kept, kind: 1}, **{_ANNOTATION: kind}):
        yield


def restore() -> None:
    """Put back the optimisers that `on` replaced."""
    for setting in _OPTIMIZERS:
        if isinstance(ours := dask.config.get(setting, None), _KeepKinds):
            del dask.config.config[dask.config.canonical_name(setting, dask.config.config)]
            if ours.previous:
                dask.config.set({setting: ours.previous})


class _KeepKinds:
    """Leaves out the steps that drop annotations, for graphs built under `on` and no others."""

    def __init__(self, setting: str, previous: Any) -> None:
        self._setting, self.previous = setting, previous

    def __call__(self, graph: Any, keys: Any, **options: Any) -> Any:
        layers = getattr(graph, "layers", {}).values()
        if not any(_ANNOTATION in (layer.annotations or ()) for layer in layers):
            return self._usual()(graph, keys, **options)
        keys = list(flatten(keys if isinstance(keys, list | set) else [keys]))
        return optimize_blockwise(graph, keys=keys).cull(set(keys))

    def _usual(self) -> Any:
        return self.previous or importlib.import_module(_OPTIMIZERS[self._setting]).optimize

    def __reduce__(self) -> tuple[Any, ...]:
        # Graphs carry their optimiser to the scheduler. Another cluster's may not have this
        # package; there this unpickles as the usual one.
        return dask.config.get, (self._setting, self._usual())
