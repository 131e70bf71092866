"""Run benchmarks on the login node of the Docker Slurm, and report all that has been recorded."""

import json
import sys
from pathlib import Path
from typing import Any

import click

from . import chart, report, rig, running
from .rows import ROWS
from .summary import number


@click.command(help=__doc__)
@click.argument("rows", nargs=-1, type=click.Choice(list(ROWS)), metavar="[ROW]...")
@click.option("--repeats", type=click.IntRange(1), default=5, show_default=True)
@click.option(
    "--slow-repeats",
    type=click.IntRange(0),
    help="Fewer repeats for the contenders that --list marks as slow.",
)
@click.option("--list", "list_rows", is_flag=True, help="Name the rows, and run nothing.")
@click.option("--report", "report_only", is_flag=True, help="Report again, and run nothing.")
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    default="/out",
    show_default=True,
    help="Where results go. A row that is run replaces only its own.",
)
def main(
    rows: tuple[str, ...],
    repeats: int,
    slow_repeats: int | None,
    list_rows: bool,
    report_only: bool,
    out: Path,
) -> None:
    chosen = rows or tuple(ROWS)
    if list_rows:
        for name in chosen:
            _list(name)
        return
    file = out / "benchmarks.json"
    results: dict[str, Any] = json.loads(file.read_text()) if file.exists() else {}
    if report_only and (missing := set(rows) - set(results) if results else chosen):
        raise click.ClickException(
            f"{file} has no results for {', '.join(missing)}. Run them first."
        )
    if not report_only and not rig.is_here():
        raise click.ClickException("This is not the Docker Slurm's login node. Use `make bench`.")
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise click.BadParameter(str(error), param_hint="--out") from None
    for name in () if report_only else chosen:
        results[name] = {"machine": rig.describe(), "runs": []}
        slow = repeats if slow_repeats is None else slow_repeats
        for contender in running.turns(ROWS[name], repeats, slow):
            run = running.measure(name, ROWS[name], contender)
            results[name]["runs"].append(run)
            file.write_text(json.dumps(results, indent=1) + "\n")
            _tell(name, run)
    (out / "benchmarks.md").write_text(report.markdown(results))
    chart.draw(results, out / "benchmarks.png")
    shown = {name: results[name] for name in chosen if name in results}
    click.echo(report.markdown(shown))
    sys.exit(any(run["error"] for result in shown.values() for run in result["runs"]))


def _list(name: str) -> None:
    row = ROWS[name]
    contenders = (who + " [slow]" * its.slow for who, its in row.contenders.items())
    click.echo(f"{name:12}{(row.method or '').splitlines()[0]}\n{'':12}{'; '.join(contenders)}")


def _tell(name: str, run: dict[str, Any]) -> None:
    values = " ".join(f"{key}={number(value)}" for key, value in run["values"].items())
    failure = f" FAILED, {run['error']} (logs: {run['logs']})" if run["error"] else ""
    click.echo(f"{name}, {run['contender']} [{run['took']:g} s]: {values}{failure}", err=True)


main(prog_name="python -m benchmarks")
