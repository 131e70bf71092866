"""One measurement, in a process of its own: `python -m benchmarks.driver ROW CONTENDER FILE`."""

import json
import sys
from pathlib import Path

from .rows import ROWS

if __name__ == "__main__":
    row, contender, file = sys.argv[1:]
    # A line at a time, so that what was measured before a failure is kept.
    with Path(file).open("w", buffering=1) as stream:
        for pair in ROWS[row].contenders[contender].run():
            print(json.dumps(pair), file=stream)
