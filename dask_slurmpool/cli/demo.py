"""`dask-slurmpool demo`: two kinds of worker share a node and count primes."""

import logging
import math
import time
from typing import Any

import click
from dask.system import CPU_COUNT
from distributed import Client

from ..cluster import SlurmCluster
from ..model.sizes import count
from .options import cluster_options

_LIMIT = 100_000_000
_CHUNK = 2_000_000
_SIEVES = 4


@click.command()
@cluster_options
def demo(arguments: dict[str, Any]) -> None:
    """Run a real computation on a small pool, and print its ledger."""
    cores = CPU_COUNT if arguments.get("site") == "local" else math.inf
    workers = {"sieve": int(max(1, min(_SIEVES, cores - 1))), "tally": int(cores > 1)}
    defaults: dict[str, Any] = {
        "kinds": {
            "sieve": {"cores": 1, "memory": "768MiB"},
            "tally": {"cores": 1, "memory": "512MiB"},
        },
        "walltime": "00:10:00",
        "shutdown_on_close": True,
        "scheduler_options": {"dashboard_address": None},
    }
    # An error would come twice: from the pool's log, and from the wait that it ends.
    logging.getLogger("dask_slurmpool").addFilter(lambda record: record.levelno < logging.ERROR)
    with SlurmCluster(**defaults | arguments) as cluster, cluster.get_client() as client:
        began, total = time.monotonic(), sum(workers.values())
        click.echo(f"Starting {count(total, 'worker')}.")
        for kind, number in workers.items():
            cluster.scale(number, kind=kind)
        cluster.wait_for_workers(total)
        click.echo(f"They ran after {time.monotonic() - began:.1f} s.")
        primes = _count_primes(client, "tally" if workers["tally"] else "sieve")
        click.echo(f"There are {primes:,} primes below {_LIMIT:,}.\n\n{cluster.ledger}\n")
    click.echo("The pool is closed, and its nodes are released.")


def _count_primes(client: Client, adder: str) -> int:
    # A nested function is pickled by value, so an image needs nothing of this package.
    def primes_between(low: int, high: int) -> int:
        is_prime = bytearray([1]) * (high - low)
        for factor in (2, *range(3, math.isqrt(high) + 1, 2)):
            first = max(factor * factor, low + -low % factor) - low
            is_prime[first::factor] = bytes(len(range(first, high - low, factor)))
        return is_prime[max(0, 2 - low) :].count(1)

    lows = range(0, _LIMIT, _CHUNK)
    highs = [low + _CHUNK for low in lows]
    counts = client.map(primes_between, lows, highs, resources={"sieve": 1})
    return int(client.submit(sum, counts, resources={adder: 1}).result())
