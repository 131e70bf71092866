"""Make the docs' tables and chart from the published runs, after adding the latest to those.

A page marks the place of a table with a comment that lists its figures, one to a line.
"""

import json
import re
from pathlib import Path

from . import report
from .rows import ROWS

ROOT = Path(__file__).parents[1]
RUNS = "docs/benchmarks.json"
PAGES = ("README.md", "docs/benchmarks.md", "docs/benchmark-methods.md")
_TABLE = re.compile(r"(<!-- (figures|methods)\b(.*?)-->\n).*?(<!-- end -->)", re.S)


def published() -> report.Results:
    return json.loads((ROOT / RUNS).read_text())


def page(name: str, results: report.Results) -> str:
    def table(match: re.Match[str]) -> str:
        start, what, figures, end = match.groups()
        if what == "methods":
            return f"{start}\n{report.methods(results)}\n\n{end}"
        return f"{start}\n{report.comparison(results, figures.strip().splitlines())}\n\n{end}"

    return _TABLE.sub(table, (ROOT / name).read_text())


def main(out: Path = Path("/out")) -> None:
    """The checkout is read-only on the Docker Slurm, so the files go to a folder of their own."""
    from .chart import draw

    latest = out / "benchmarks.json"
    known = {**published(), **(json.loads(latest.read_text()) if latest.exists() else {})}
    results = {name: known[name] for name in ROWS if name in known}
    (folder := out / "published").joinpath("docs").mkdir(parents=True, exist_ok=True)
    (folder / RUNS).write_text(json.dumps(results, indent=1) + "\n")
    draw(results, folder / "docs/benchmarks.png")
    for name in PAGES:
        (folder / name).write_text(page(name, results))


if __name__ == "__main__":
    main()
