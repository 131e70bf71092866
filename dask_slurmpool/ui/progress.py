"""Show how a wait for workers is going: in a notebook, in a terminal, or else not at all."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ..model.sizes import count
from ..model.snapshot import Snapshot
from . import html
from .text import printable
from .view import duration

_REDRAW_SECONDS = 0.2
_BAR_WIDTH = 20


class Stage(NamedTuple):
    """One state of the progress bar: its text, and how much of it is filled."""

    words: str
    running: float  # these two are shares of the workers that are waited for
    starting: float


def stage(snapshot: Snapshot, number: int, kind: str | None, waited: float) -> Stage:
    kinds = [status for name, status in snapshot.kinds.items() if kind in (None, name)]
    queued, starting, running = (
        sum(status.counts[state] for status in kinds) for state in ("queued", "starting", "running")
    )
    reasons = (
        job.reason
        for job in snapshot.pending
        if job.reason and (not job.request or kind in (None, job.request.kind.name))
    )
    reason = next(reasons, "") if queued else ""
    words = (
        f"{running:,} of {count(number, f'{kind} worker' if kind else 'worker')} running, "
        f"{starting:,} starting, {queued:,} queued{reason and f' ({reason})'}, {duration(waited)}"
    )
    done = min(1, running / number)
    return Stage(words, done, min(1 - done, starting / number))


@contextlib.contextmanager
def progress(
    snapshot: Callable[[], Snapshot], number: int, kind: str | None
) -> Iterator[Callable[[], None]]:
    """Gives a function to call while waiting. A wait that never calls it shows nothing."""
    began = time.monotonic()
    drawn_at: float | None = None
    with contextlib.ExitStack() as stack:
        show = _in_notebook() or _in_terminal(stack)

        def draw(last: bool = False) -> None:
            nonlocal drawn_at
            now = time.monotonic()
            if show and (last or drawn_at is None or now - drawn_at >= _REDRAW_SECONDS):
                show(stage(snapshot(), number, kind, now - began))
                drawn_at = now

        try:
            yield draw
        finally:
            if drawn_at is not None:
                draw(last=True)


def _in_notebook() -> Callable[[Stage], None] | None:
    ipython = sys.modules.get("IPython")
    if not (ipython and hasattr(ipython.get_ipython(), "kernel")):
        return None
    handle = ipython.display.DisplayHandle()
    send = handle.display

    def show(stage: Stage) -> None:
        nonlocal send
        bundle = {"text/plain": stage.words, "text/html": html.fill("progress.html", stage=stage)}
        send(bundle, raw=True)
        send = handle.update

    return show


def _in_terminal(stack: contextlib.ExitStack) -> Callable[[Stage], None] | None:
    if not (sys.stderr and sys.stderr.isatty()):
        return None
    try:
        from rich.console import Console
        from rich.live import Live
        from rich.text import Text
    except ImportError:
        return None
    # Warnings are printed above the bar. Standard output may be a file, and is left alone.
    live = Live(console=Console(stderr=True), auto_refresh=False, redirect_stdout=False)

    def show(stage: Stage) -> None:
        if not live.is_started:
            stack.enter_context(live)
        running = round(stage.running * _BAR_WIDTH)
        starting = round((stage.running + stage.starting) * _BAR_WIDTH) - running
        marks = "#+." if live.console.options.ascii_only else "█▓░"
        line = Text.assemble(
            (marks[0] * running, "green"),
            (marks[1] * starting, "yellow"),
            (marks[2] * (_BAR_WIDTH - running - starting), "dim"),
            f" {printable(stage.words)}",
        )
        live.update(line, refresh=True)

    return show
