"""Run a row's repeats, each contender in turn, and record whatever comes of them."""

import json
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from . import rig
from .row import Row


def turns(row: Row, repeats: int, slow_repeats: int) -> Iterator[str]:
    """Contenders in the order that they run. Each repeat starts with the next of them."""
    names = list(row.contenders)
    for repeat in range(repeats):
        first = repeat % len(names)
        for name in names[first:] + names[:first]:
            if repeat < slow_repeats or not row.contenders[name].slow:
                yield name


def measure(name: str, row: Row, contender: str) -> dict[str, Any]:
    """One run. The folder of one that fails is kept, for its logs."""
    folder = Path(tempfile.mkdtemp(prefix=f"bench-{name}-", dir=Path.home()))
    values, log = folder / "values.jsonl", folder / "driver.log"
    values.touch()
    command = [row.python, "-m", "benchmarks.driver", name, contender, str(values)]
    load, start, error = os.getloadavg()[0], time.monotonic(), None
    try:
        rig.wait_until_idle()
        with log.open("w") as stream:
            subprocess.run(
                command,
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=stream,
                stderr=stream,
                timeout=row.timeout,
                check=True,
            )
    except TimeoutError as timed_out:
        error = f"not started: {timed_out}"
    except subprocess.TimeoutExpired:
        error = f"timed out after {row.timeout:g} s"
    except subprocess.CalledProcessError as failure:
        last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
        error = f"exit status {failure.returncode}: {last_line}"
    finally:
        rig.cancel_jobs_from(folder)
    run = {
        "contender": contender,
        "values": dict(map(json.loads, values.read_text().splitlines())),
        "error": error,
        "took": round(time.monotonic() - start, 1),
        "load_before": round(load, 2),
    }
    if error:
        return run | {"logs": str(folder)}
    shutil.rmtree(folder)
    return run
