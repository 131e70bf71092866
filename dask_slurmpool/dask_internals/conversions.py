"""Keep a task's kind where Dask converts one collection to another, and drops annotations.

The task is wrapped in a call that does nothing, and whose function is marked with the resources.
That needs only Dask to unpickle, so the graph still runs on any scheduler.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from dask._task_spec import Task, convert_legacy_graph
from dask.highlevelgraph import HighLevelGraph, Layer, MaterializedLayer
from toolz import identity

from ..model.routes import Needs

_MARK = "slurmpool_resources"


class _Marked(Task):
    """A task that Dask does not fuse with its neighbours, which may be of other kinds."""

    __slots__ = ()

    @property
    def block_fusion(self) -> bool:
        return True

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(Task, _data_producer=self.data_producer), (self.key, self.func, *self.args)


def marked(graph: HighLevelGraph, names_a_kind: Callable[[Layer], bool]) -> HighLevelGraph:
    """A copy in which the tasks of those layers are marked."""
    layers, keys = dict(graph.layers), set[Any]()
    for name, layer in graph.layers.items():
        if not names_a_kind(layer):
            continue
        assert layer.annotations
        keys = keys or graph.get_all_external_keys()
        mark = partial(identity)
        setattr(mark, _MARK, tuple(layer.annotations["resources"].items()))
        tasks = convert_legacy_graph(dict(layer), keys)
        layers[name] = MaterializedLayer(
            {key: _wrapped(tasks.get(key, layer[key]), mark) for key in layer},
            layer.annotations,
            layer.collection_annotations,
        )
    return HighLevelGraph(layers, graph.dependencies)


def marks_in(task: Any) -> list[Needs]:
    """The different marks in a task. There are several if Dask has fused tasks of several kinds."""
    found: list[Needs] = []
    stack = [task] if isinstance(task, Task) else []
    while stack:
        node = stack.pop()
        if type(node.func) is partial and (mark := getattr(node.func, _MARK, None)):
            if mark not in found:
                found.append(mark)
            continue
        for argument in node.args:
            if isinstance(argument, Task):
                stack.append(argument)
            elif type(argument) is dict and _is_fused(node):
                stack += [inner for inner in argument.values() if isinstance(inner, Task)]
    return found


def has_marks(graph: HighLevelGraph) -> bool:
    plain = (layer for layer in graph.layers.values() if isinstance(layer, MaterializedLayer))
    return any(marks_in(task) for layer in plain for task in layer.mapping.values())


def _is_fused(task: Task) -> bool:
    return getattr(task.func, "__name__", "") == "_execute_subgraph"


def _wrapped(task: Any, mark: Callable[[Any], Any]) -> Any:
    """Data and aliases run no code. A shuffle finds its barrier by its class."""
    if type(task) is not Task or task.is_coro or marks_in(task):
        return task
    return _Marked(task.key, mark, task, _data_producer=task.data_producer)
