"""The pool's figures, after Dask's own at /metrics."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import dask.config
from tornado import web

from ..model.sizes import Size
from ..model.snapshot import Snapshot

DASKS_ROUTE = "distributed.http.scheduler.prometheus"


def handler(snapshot: Callable[[], Snapshot]) -> type[web.RequestHandler] | None:
    """Dask's handler, extended; none without prometheus_client.

    Its registry is one for the whole process, where two clusters' figures would clash.
    """
    try:
        from distributed.http.scheduler.prometheus.core import PrometheusHandler
        from prometheus_client import generate_latest
    except ImportError:
        return None

    class Handler(PrometheusHandler):
        """Serves Dask's metrics, followed by the pool's."""

        async def get(self) -> None:
            super().get()  # type: ignore[no-untyped-call]
            self.write(await asyncio.to_thread(generate_latest, _Collector(snapshot())))

    return Handler


class _Collector:
    """Turns one snapshot into Prometheus metrics."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot

    def collect(self) -> Iterator[Any]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        snapshot, kinds = self._snapshot, self._snapshot.kinds
        namespace = dask.config.get("distributed.dashboard.prometheus.namespace")
        stem = f"{namespace}_slurmpool_" if namespace else "slurmpool_"

        def gauge(name: str, text: str, labels: list[str], values: dict[Any, float]) -> Any:
            family = GaugeMetricFamily(stem + name, text, labels=labels)
            for key, value in values.items():
                family.add_metric(key if isinstance(key, tuple) else [key], value)
            return family

        yield gauge("nodes", "Nodes held", [], {(): len({node.name for node in snapshot.nodes})})
        jobs: dict[str, float] = {"pending": len(snapshot.pending), "held": len(snapshot.held)}
        yield gauge("allocations", "Slurm jobs", ["state"], jobs)
        yield gauge(
            "workers",
            "Workers by kind and state",
            ["kind", "state"],
            {(k, state): n for k, status in kinds.items() for state, n in status.counts.items()},
        )
        wanted: dict[str, float] = {kind: status.wanted for kind, status in kinds.items()}
        yield gauge("workers_wanted", "Workers wanted", ["kind"], wanted)
        failed: dict[str, float] = {kind: bool(status.failure) for kind, status in kinds.items()}
        yield gauge("kind_failed", "1 for a kind that has failed", ["kind"], failed)
        booked = free = Size()
        for node in snapshot.nodes:
            booked, free = booked.plus(node.booked), free.plus(node.free)
        for name, used, left in zip(("cores", "memory_bytes", "gpus"), booked, free, strict=True):
            yield gauge(
                name,
                "Capacity of the nodes",
                ["state"],
                {"booked": float(used), "free": float(left)},
            )
        reasons: dict[str, float] = dict(
            Counter(why.word for node in snapshot.nodes for why in snapshot.why_held(node))
        )
        yield gauge("nodes_held_for", "Nodes by what keeps them", ["reason"], reasons)
        yield gauge("parked_results", "Results on disk", [], {(): snapshot.parked.results})
        yield gauge("parked_bytes", "Their size", [], {(): snapshot.parked.bytes})
        yield CounterMetricFamily(stem + "node_seconds", "Node time used", snapshot.node_seconds)
        yield CounterMetricFamily(
            stem + "booked_node_seconds", "The booked part of it", snapshot.booked_node_seconds
        )
