"""Keep tasks' kinds through the optimisation of arrays, bags and delayed values."""

import contextlib
import copy
import logging
import operator
import sys
import uuid
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import dask.utils
from dask.base import dont_optimize
from dask.blockwise import optimize_blockwise
from dask.context import GlobalMethod
from dask.core import flatten, keys_in_tasks
from dask.highlevelgraph import HighLevelGraph, Layer, MaterializedLayer
from dask.utils import ensure_dict
from toolz import identity

from .conversions import has_marks, marked

logger = logging.getLogger(__name__)

_SETTINGS = ("array_optimize", "bag_optimize", "delayed_optimize")
_DASKS_OPTIMIZERS = ("dask.array.optimization", "dask.bag.core", "dask.delayed")
_WRAPPER = "slurmpool_wrapper"  # an attribute of GlobalMethod where a pool's scheduler runs
# `from_dask_array` flattens the graph with this one's `ensure_dict`, and calls no optimiser first.
_FLATTENS = "dask.dataframe.io.io"
_dasks_lookup: Any = GlobalMethod.__get__

# The resources that the kinds of this process's pools offer.
_offered: set[str] = set()
_replaced: dict[str, Any] = {}  # methods of `Bag`


def protect(resources: Iterable[str]) -> None:
    """Make annotations that name these resources survive optimisation and conversion."""
    _offered.update(resources)
    receive()
    # Collections look their optimiser up through this. Wrapping the settings instead would miss
    # an optimiser that the user sets later.
    GlobalMethod.__get__ = _lookup  # type: ignore[method-assign]
    _flatten_with(_ensure_marked_dict)
    if (bags := sys.modules.get("dask.bag.core")) and "to_dataframe" not in _replaced:
        _replaced["to_dataframe"], bags.Bag.to_dataframe = bags.Bag.to_dataframe, _to_dataframe


def receive() -> None:
    """A graph is optimised where its scheduler runs, which may be another process."""
    setattr(GlobalMethod, _WRAPPER, partial(_KeepKinds, received=True))


def restore() -> None:
    """Undo `protect` and `receive`."""
    _offered.clear()
    GlobalMethod.__get__ = _dasks_lookup  # type: ignore[method-assign]
    _flatten_with(ensure_dict)
    while _replaced:
        setattr(sys.modules["dask.bag.core"].Bag, *_replaced.popitem())
    with contextlib.suppress(AttributeError):
        delattr(GlobalMethod, _WRAPPER)


def _flatten_with(function: Any) -> None:
    # If that module is imported later, it takes the function from `dask.utils`.
    for module in filter(None, (dask.utils, sys.modules.get(_FLATTENS))):
        vars(module)["ensure_dict"] = function


def _ensure_marked_dict(graph: Any, *, copy: bool = False) -> Any:
    if isinstance(graph, HighLevelGraph) and any(map(_names_a_kind, graph.layers.values())):
        graph = marked(graph, _names_a_kind)
    return ensure_dict(graph, copy=copy)


def _to_dataframe(
    bag: Any, meta: Any = None, columns: Any = None, optimize_graph: bool = True
) -> Any:
    """It is the optimiser that marks the tasks."""
    routed = any(map(_names_a_kind, bag.dask.layers.values()))
    return _replaced["to_dataframe"](bag, meta, columns, optimize_graph or routed)


def _lookup(self: GlobalMethod, instance: Any, owner: Any = None) -> Any:
    method = _dasks_lookup(self, instance, owner)
    of_item = getattr(owner, "__name__", "") == "Item"
    return _KeepKinds(method, of_item=of_item) if self._key in _SETTINGS else method


@dataclass(frozen=True)  # Dask optimises collections together if their optimisers are equal
class _KeepKinds:
    """Wraps an optimiser so that tasks keep their kind. Other graphs pass straight through.

    Unless it was `received` by a scheduler, it is called to convert a collection.
    """

    optimizer: Any
    received: bool = field(default=False, compare=False)
    # A bag's reduction looks for its layer by name, which culling changes. It takes a dict too.
    of_item: bool = field(default=False, compare=False)

    def __call__(self, graph: Any, keys: Any, **options: Any) -> Any:
        layers = getattr(graph, "layers", {})
        names_a_kind = _has_resources if self.received else _names_a_kind
        tagged = {name: _tag(layer) for name, layer in layers.items() if names_a_kind(layer)}
        if not (tagged or (layers and has_marks(graph))):
            return self.optimizer(graph, keys, **options)
        result = (
            graph if self.optimizer is dont_optimize else self._run(graph, tagged, keys, options)
        )
        if self.received:
            return result
        result = marked(result, _names_a_kind)
        return ensure_dict(result) if self.of_item else result

    def _run(
        self, graph: HighLevelGraph, tagged: dict[str, Layer], keys: Any, options: dict[str, Any]
    ) -> HighLevelGraph:
        keys = list(flatten(keys if isinstance(keys, list | set) else [keys]))
        if not _is_dasks(self.optimizer):
            if (result := _run_users(self.optimizer, graph, keys, options)) is not None:
                return result
            logger.warning(
                "The result of the optimiser %r is not used: it merges tasks of different kinds. "
                "It must keep the keys that it is given.",
                self.optimizer,
            )
        # Dask's own steps, less those that drop annotations.
        graph = HighLevelGraph({**graph.layers, **tagged}, graph.dependencies)
        return optimize_blockwise(graph, keys=keys).cull(set(keys))  # type: ignore[no-any-return]

    def __reduce__(self) -> tuple[Any, ...]:
        # Graphs carry their optimiser to the scheduler. Another cluster's may not have this
        # package; there this unpickles as the optimiser alone.
        return operator.call, (_WrapperIfInstalled(), self.optimizer)


class _WrapperIfInstalled:
    """Unpickles as `_KeepKinds` beside a pool's scheduler, and elsewhere as `identity`."""

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (GlobalMethod, _WRAPPER, identity)


def _is_dasks(optimizer: Any) -> bool:
    modules = map(sys.modules.get, _DASKS_OPTIMIZERS)
    return any(optimizer is getattr(module, "optimize", None) for module in modules)


def _run_users(
    optimizer: Any, graph: HighLevelGraph, keys: list[Any], options: dict[str, Any]
) -> HighLevelGraph | None:
    """Run the user's optimiser, and annotate its result again. None if it has mixed kinds.

    Results that pass from one kind to another are given to it as outputs, so that it does not
    fuse across them.
    """
    culled = graph.cull(set(keys))
    origins = {key: name for name, layer in culled.layers.items() for key in layer}
    annotations = {name: dict(layer.annotations or {}) for name, layer in culled.layers.items()}
    kinds = {name: str(found.get("resources")) for name, found in annotations.items()}

    def crossings(needs: Mapping[Any, set[Any]]) -> set[tuple[Any, str]]:
        """Each key that a task of another kind needs, with that kind."""
        return {
            (needed, kinds[origins[key]])
            for key in needs
            for needed in needs[key]
            if kinds[origins[needed]] != kinds[origins[key]]
        }

    before = crossings(_dependencies(ensure_dict(culled), keys))
    copies = {name: _tag(layer) for name, layer in graph.layers.items()}  # it may change them
    outputs = list(dict.fromkeys([*keys, *(key for key, _ in before)]))
    result = optimizer(HighLevelGraph(copies, graph.dependencies), outputs, **options)
    tasks = ensure_dict(result)
    needs = _dependencies(tasks, keys)
    new = needs.keys() - origins.keys()
    for key, needed in needs.items():  # a new task belongs with the first that needs it
        for other in needed:
            origins.setdefault(other, origins[key])
    if not before <= crossings(needs):
        return None

    # One layer for each set of annotations: the original layer's, under any that it has added.
    its_layers = getattr(result, "layers", {})
    its_names = {key: name for name, layer in its_layers.items() for key in layer}
    groups: defaultdict[tuple[str, Any, bool], dict[Any, Any]] = defaultdict(dict)
    for key in needs:
        groups[origins[key], its_names.get(key), key in new][key] = tasks[key]
    layers: dict[str, Layer] = {}
    for (origin, its_name, is_new), group in groups.items():
        # An annotation that is a function of the key may not know a new key.
        merged = {k: v for k, v in annotations[origin].items() if not (is_new and callable(v))}
        added = dict(its_layers[its_name].annotations or {}) if its_name in its_layers else {}
        if "resources" in merged:
            added.pop("resources", None)
        layer = MaterializedLayer(group)
        layer.annotations = merged | added or None  # not those of a block that is open now
        layers[f"{origin}-{uuid.uuid4().hex}"] = layer
    names = {key: name for name, layer in layers.items() for key in layer}
    return HighLevelGraph(
        layers,
        {
            name: {names[other] for key in layer for other in needs[key]} - {name}
            for name, layer in layers.items()
        },
    )


def _dependencies(tasks: Mapping[Any, Any], keys: list[Any]) -> dict[Any, set[Any]]:
    """What each task that `keys` need depends on. A task comes after one that needs it."""
    found: dict[Any, set[Any]] = {}
    stack = [key for key in keys if key in tasks]
    while stack:
        if (key := stack.pop()) not in found:
            found[key] = {other for other in keys_in_tasks(tasks, [tasks[key]]) if other in tasks}
            stack.extend(found[key])
    return found


def _has_resources(layer: Layer) -> bool:
    return isinstance((layer.annotations or {}).get("resources"), dict)


def _names_a_kind(layer: Layer) -> bool:
    return _has_resources(layer) and not _offered.isdisjoint((layer.annotations or {})["resources"])


def _tag(layer: Layer) -> Layer:
    """A copy of the layer that Dask does not fuse with one of another kind.

    It fuses layers whose resources differ into one that needs both, unless they also differ in an
    annotation that it does not know.
    """
    tagged = copy.copy(layer)
    if _has_resources(layer):
        assert layer.annotations
        resources = dict(layer.annotations["resources"])
        marks = {"resources": resources, "slurmpool": str(resources)}
        tagged.annotations = {**layer.annotations, **marks}
    return tagged
