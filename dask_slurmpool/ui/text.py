"""The view as plain text."""

from collections.abc import Iterable, Sequence

from .view import Bar, View

_BAR_WIDTH = 8
_MARKS = "#=*+%@"


def render(view: View) -> str:
    marks = {kind.name: _MARKS[kind.place % len(_MARKS)] for kind in view.kinds}
    kinds = [
        (f"{marks[name]} {name}", size, target, *map("{:,}".format, status.counts.values()))
        for _, name, size, target, status in view.kinds
    ]
    nodes = [
        (
            row.names + (f" ({row.number:,} nodes)" if row.number > 1 else ""),
            *(row.jobs, row.time_left, row.workers),
            *(_bar(bar, marks) for bar in row.bars),
            row.held_for,
        )
        for row in view.nodes
    ]
    parts = [
        "Pool: " + ", ".join(map(" ".join, view.figures)),
        table(("Kind", "One worker", "Wanted", "Queued", "Starting", "Running", "Leaving"), kinds),
        f"and {view.kinds_left_out} more kinds" if view.kinds_left_out else "",
        *(printable_lines(f"Kind {name!r} has failed. {text}", 2) for name, text in view.failures),
        table(
            ("Node", "Job", "Time left", "Workers", "Cores", "Memory", "GPUs", "Held for"), nodes
        ),
        table(("Pending", "Asks for", "Waited", "Slurm's reason"), view.pending),
        "\n".join(
            printable_lines(f"{time} {level:7} {text}", 17) for time, level, text in view.events
        ),
    ]
    return "\n\n".join(filter(None, parts))


def printable(text: str) -> str:
    """Escape control characters, which a terminal would interpret."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def printable_lines(text: str, indent: int = 0) -> str:
    """Lines after the first are indented."""
    return f"\n{' ' * indent}".join(map(printable, text.split("\n")))


def _bar(bar: Bar | None, marks: dict[str, str]) -> str:
    if bar is None:
        return ""
    drawn, reached = "", 0.0
    for segment in bar.segments:
        reached += segment.share
        drawn = drawn.ljust(max(1, round(reached * _BAR_WIDTH)), marks.get(segment.kind, "?"))
    return f"[{drawn:.<{_BAR_WIDTH}}] {bar.label}"


def table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Columns that are empty are left out, and so is a table with no rows."""
    cells = zip(heads, *([printable(cell) for cell in row] for row in rows), strict=True)
    columns = [column for column in cells if any(column[1:])]
    padded = ([cell.ljust(max(map(len, column))) for cell in column] for column in columns)
    return "\n".join("  ".join(line).rstrip() for line in zip(*padded, strict=True))
