"""Descriptors, threads and processes on the driver's host, for one node and for four."""

import click
import psutil

from .clusters import pool


@click.command(help=__doc__)
def main():
    print(
        "| `submit` | Nodes | Workers | Descriptors | Threads | Child processes | Their threads |"
    )
    print("|---|---|---|---|---|---|---|")
    me = psutil.Process()
    for submit in ("salloc", "sbatch"):
        with pool(cores=4, submit=submit) as cluster:
            for workers in (4, 16):
                cluster.scale(workers)
                cluster.wait_for_workers(workers)
                children = me.children(recursive=True)
                alive = [child for child in children if child.status() != psutil.STATUS_ZOMBIE]
                counts = me.num_fds(), me.num_threads(), len(alive)
                theirs = sum(child.num_threads() for child in alive)
                row = submit, len(cluster.ledger.nodes), workers, *counts, theirs
                print(f"| {' | '.join(map(str, row))} |")


if __name__ == "__main__":
    main()
