"""The commands that act on pools by name: list, status, scale, logs, report and stop."""

import contextlib
import datetime
import functools
import json
import sys
from collections.abc import Callable, Iterator
from typing import Any

import click

from ..errors import SettingsError, nearest
from ..model.driver import Driver
from ..model.sizes import count
from ..model.snapshot import Snapshot
from ..model.tunables import MOST_WORKERS
from ..remote import records
from ..remote.access import Access, access_to
from ..remote.placement import python_of
from ..remote.pools import Pool
from ..remote.proxy import RemoteServer
from ..settings import values
from ..settings.arguments import collect_arguments
from ..ui.ledger import LedgerView
from ..ui.report import Report
from ..ui.text import printable, printable_lines

# Each command returns what it found or did: as plain data, and as text.
Outcome = tuple[Any, str]


def pool_command(command: Callable[..., Outcome]) -> click.Command:
    """The command gets an `access` to the site's pools, and its outcome is printed."""

    @click.command(command.__name__.removesuffix("_pools"))
    @click.option("--site", help="'ssh://user@login'. Default: this host's home folder.")
    @click.option("--python", help="With --site: a Python there that has this package.")
    @click.option("--json", "as_json", is_flag=True, help="Print JSON.")
    @functools.wraps(command)
    def run(site: str | None, python: str | None, as_json: bool, **given: Any) -> None:
        if "name" in given:
            given["name"] = values.read("The name", given["name"], records.pool_name)
        arguments = collect_arguments({"site": site, "python": python}, without_sites_paths=True)
        access = access_to(arguments.site, given.get("name"), python_of(arguments))
        with contextlib.closing(access):
            data, text = command(access, **given)
        click.echo(json.dumps(data, indent=2) if as_json else text)

    return run


@pool_command
def list_pools(access: Access) -> Outcome:
    """List your pools whose server is outside their driver, live or not."""
    found = [_describe(pool) for pool in access.call("find_all")]
    columns = "name", "state", "server", "host", "since", "saved"
    rows = [[column.capitalize() for column in columns]]
    for pool in found:
        shown = pool | {"saved": ", ".join(pool["saved"])}
        rows.append([printable(shown[column]) for column in columns])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return found, table if found else "There are no pools."


@pool_command
@click.argument("name")
def status(access: Access, name: str) -> Outcome:
    """Show a pool's workers, nodes and latest messages, or how it ended."""
    pool = access.call("find", name)
    data, text = _describe(pool), printable_lines(str(pool))
    if pool.state != "running":
        return data, text
    with observing(access, name) as server:
        snapshot = server.snapshot()
    return data | _figures(snapshot), f"{text}\n\n{LedgerView.of(snapshot)}"


@pool_command
@click.argument("name")
@click.argument("workers", type=click.IntRange(0, MOST_WORKERS))
@click.option("--kind", help="Default: the pool's first.")
def scale(access: Access, name: str, workers: int, kind: str | None) -> Outcome:
    """Have exactly that many workers of a kind."""
    with observing(access, name) as server:
        kinds = server.kinds()
        if (kind := kind or next(iter(kinds))) not in kinds:
            known = ", ".join(map(repr, kinds))
            raise SettingsError(
                f"There is no kind {kind!r}. The kinds are {known}.{nearest(kind, kinds)}"
            )
        server.set_target(kind, workers, Driver())
    text = f"The pool {name!r} is to have {count(workers, 'worker')} of kind {kind!r}."
    return {"name": name, "kind": kind, "workers": workers}, text


@pool_command
@click.argument("name")
def logs(access: Access, name: str) -> Outcome:
    """Show what a pool's server has printed, and its agents and the workers that have died."""
    found = {"server": access.call("log", name)}
    if access.call("find", name).state == "running":
        with observing(access, name) as server:
            found |= server.logs()
    parts = (f"== {title}\n{text.rstrip()}" for title, text in found.items())
    return found, printable_lines("\n\n".join(parts))


@pool_command
@click.argument("name")
def report(access: Access, name: str) -> Outcome:
    """Show what a running pool has been billed, has booked and has used."""
    with observing(access, name) as server:
        found = Report.of(server.snapshot())
    return found.to_dict(), str(found)


@pool_command
@click.argument("name")
@click.option(
    "--delete/--keep",
    default=None,
    help="Delete its published datasets, or save them for the next pool of that name. "
    "Default: save them, and then ask.",
)
def stop(access: Access, name: str, delete: bool | None) -> Outcome:
    """End a pool and cancel its jobs, even if its server hangs."""
    pool = access.call("stop", name, not delete)
    saved = printable(", ".join(pool.record.saved))
    if saved and delete is None and sys.stdin.isatty():
        question = f"The pool has ended. Delete its saved datasets ({saved})?"
        if delete := click.confirm(question, err=True):
            pool = access.call("stop", name, False)
    text = printable_lines(str(pool))
    return _describe(pool), f"{text} `stop --delete` deletes them." if pool.record.saved else text


@contextlib.contextmanager
def observing(access: Access, name: str) -> Iterator[RemoteServer]:
    """Looking at a pool does not keep it from ending. This is the last use of `access`."""
    server = RemoteServer(access, access.call("find_running", name), "observer")
    try:
        yield server
    finally:
        server.leave()


def _describe(pool: Pool) -> dict[str, Any]:
    record = pool.record
    since = datetime.datetime.fromtimestamp(record.since).astimezone()
    return {
        "name": record.name,
        "state": pool.state,
        "since": since.isoformat(timespec="seconds"),
        "lasting": record.lasting,
        "server": record.server,
        "host": record.host,
        "pid": record.pid,
        "job_name": record.job_name,
        "reason": record.reason,
        "saved": list(record.saved),
        "saved_in": record.saved_in if record.saved else "",
        "unsaved": list(record.unsaved),
    }


def _figures(snapshot: Snapshot) -> dict[str, Any]:
    return {
        "kinds": {
            name: {"wanted": kind.wanted, "adaptive": kind.adaptive, "failure": kind.failure}
            | kind.counts
            for name, kind in snapshot.kinds.items()
        },
        "nodes": [node.name for node in snapshot.nodes],
        "jobs": [job.job_id for job in snapshot.held],
        "queued": [{"job": job.job_id, "reason": job.reason} for job in snapshot.pending],
        "messages": [entry.text for entry in snapshot.events],
    }


COMMANDS = [list_pools, status, scale, logs, report, stop]
