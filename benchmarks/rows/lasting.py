"""How soon a notebook is at work again after its kernel has been restarted."""

import ast
import contextlib
import subprocess
import sys
import textwrap
import time
from functools import partial
from pathlib import Path
from typing import Any

from .. import rig
from ..row import BEST, POOL, Contender, Gain, Limit, Measure, Row, Values

QUEUE_WAIT = 20
WORKERS = 4
_NAME = "benchmark"

IMPORTS = f"""
    import sys, time
    sys.path.insert(0, {str(Path(__file__).parents[2])!r})
    import dask_jobqueue, dask_slurmpool, distributed
    from benchmarks.clusters import best, pool
"""
CELL = """
    began = time.perf_counter()
    cluster = {make}
    cluster.scale({workers})
    client = distributed.Client(cluster)
    assert client.submit(abs, -1, pure=False).result() == 1
    seconds = time.perf_counter() - began
    client.wait_for_workers({workers})
    found = seconds, sorted(client.nthreads())
"""


def restart(make: str, keeps_workers: bool) -> Values:
    """A real Jupyter kernel is restarted, and its cell is run again, with a 20 s queue.

    The cell makes the cluster, scales it to four one-core workers, connects a client and waits for
    one result. The clock starts after the imports. The pool is a lasting one, and the run fails
    unless it has the same workers as before. dask-jobqueue has all four in one job.
    """
    from jupyter_client.manager import start_new_kernel

    manager, kernel = start_new_kernel()
    with rig.queue_wait(QUEUE_WAIT) as directive, contextlib.ExitStack() as stack:
        if keeps_workers:
            stop = [sys.executable, "-m", "dask_slurmpool", "stop", _NAME, "--delete"]
            stack.callback(subprocess.run, stop, check=True)
        stack.callback(manager.shutdown_kernel)
        make = make.format(f"job_extra_directives=[{directive!r}]")
        cell = CELL.format(make=make, workers=WORKERS)
        _, before = _run(kernel, cell)
        manager.restart_kernel()
        kernel.wait_for_ready(60)
        if not keeps_workers:
            rig.cancel_jobs_from(Path.cwd())
        time.sleep(1)
        seconds, after = _run(kernel, cell)
        if keeps_workers and after != before:
            raise RuntimeError(f"The workers were {before}, and are {after}.")
        yield "result", seconds


def _run(kernel: Any, cell: str) -> Any:
    for source in (IMPORTS, cell):
        reply = kernel.execute_interactive(
            textwrap.dedent(source), user_expressions={"found": "found"}, timeout=120
        )["content"]
        if reply["status"] != "ok":
            raise RuntimeError(f"{reply['ename']}: {reply['evalue']}")
    return ast.literal_eval(reply["user_expressions"]["found"]["data"]["text/plain"])


RESTART = Row(
    restart.__doc__,
    {
        POOL: Contender(
            partial(restart, f"pool(name={_NAME!r}, shutdown_on_close=False, {{}})", True)
        ),
        BEST: Contender(partial(restart, f"best(processes={WORKERS}, {{}})", False), slow=True),
    },
    {"result": Measure("First result after a kernel's restart")},
    (Gain("result", (BEST,), 10), Limit("result", 2)),
)
