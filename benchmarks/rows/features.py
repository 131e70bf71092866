"""Parking, sizes, reports and attaching, wherever the driver and the server are."""

import contextlib
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from ..row import Contender, Measure, Row, Values

_NAME = "benchmark"
_SET_UP = """
import time, numpy
from distributed import wait
from dask_slurmpool import SlurmCluster

def attach():
    with SlurmCluster.from_name(cluster.name, site=site) as again, again.get_client() as other:
        assert other.submit(abs, -1, pure=False).result() == 1

def sized(tasks):
    sizes = ({"cores": 2, "memory": 1e9 + 1e7 * number} for number in range(tasks))
    client.gather([client.submit(abs, -1, pure=False, resources=size) for size in sizes])

def park():
    cluster.scale(0)
    while cluster.ledger.nodes:
        time.sleep(0.01)
"""
# Workers, sized tasks, and arrays of 256 KiB.
_SIZES = {"small": (3, 1, 4), "large": (41, 200, 1024)}
_STEPS = {
    "Workers arrive": "cluster.scale({workers}); cluster.wait_for_workers({workers})",
    "`scatter`": "held = client.scatter(list(numpy.ones(({arrays}, 2**15))), hash=False)",
    "`gather`": "assert len(client.gather(held)) == {arrays}",
    "Sized tasks": "sized({tasks})",
    "`report`": "str(cluster.report())",
    "Attaching": "attach()",
    "Parking": "park()",
    "`gather` with no node": "assert len(client.gather(held)) == {arrays}",
}


def features(cells: Callable[[], Any], site: str | None = None, **settings: Any) -> Values:
    """Parking, sizes, reports and attaching, wherever the driver and the server are.

    Small is 3 workers, one sized task and 1 MiB of data. Large is 41 workers, 200 sized tasks that
    each ask for different memory, and 256 MiB in 1,024 arrays. Attaching is `from_name`, a client,
    a first result and closing both. Parking is `scale(0)` until the last node has gone. The
    laptop reaches the site through one ssh login. The partition shares nodes, unless it is named.
    """
    settings |= {"site": site, "name": _NAME, "cores": 1, "memory": "1GiB"}
    with cells() as run:

        def timed(source: str) -> float:
            run(f"began = time.perf_counter(); {source}; took = time.perf_counter() - began")
            return 1000 * run("took")

        run(f"{_SET_UP}\nsite = {site!r}")
        yield "open", timed(f"cluster = SlurmCluster(**{settings}); client = cluster.get_client()")
        for size, (workers, tasks, arrays) in _SIZES.items():
            for step, source in _STEPS.items():
                if step != "Attaching" or "shutdown_on_close" in settings:
                    cell = source.format(workers=workers, tasks=tasks, arrays=arrays)
                    yield f"{step}, {size}", timed(cell)
        yield "close", timed("client.close(); cluster.shutdown()")


@contextlib.contextmanager
def _here() -> Iterator[Callable[[str], Any]]:
    names: dict[str, Any] = {}
    yield lambda source: names[source] if source.isidentifier() else exec(source, names)


def _on_laptop() -> Any:
    sys.path.append(str(Path(__file__).parents[2] / "tests"))
    from laptop import Terminal

    return contextlib.closing(Terminal())


def _lasting(cells: Callable[[], Any] = _here, **settings: Any) -> Values:
    try:
        yield from features(cells, shutdown_on_close=False, **settings)
    finally:
        subprocess.run([sys.executable, "-m", "dask_slurmpool", "stop", _NAME, "--delete"])


FEATURES = Row(
    features.__doc__,
    {
        "default": Contender(partial(features, _here)),
        "whole nodes": Contender(partial(features, _here, queue="whole")),
        "lasting": Contender(_lasting),
        "server in a job": Contender(partial(_lasting, server="job")),
        "laptop": Contender(partial(_lasting, _on_laptop, site="ssh://hpc", python=sys.executable)),
    },
    {
        "open": Measure("The constructor and a client", "ms"),
        **{
            name: Measure(name, "ms")
            for step in _STEPS
            for name in (f"{step}, small", f"{step}, large")
        },
        "close": Measure("`shutdown`", "ms"),
    },
    timeout=180,
)
