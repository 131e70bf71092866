"""A partition that shares nodes, with default settings and the same script on both sides."""

import time
from functools import partial
from typing import Any

from .. import rig
from ..clusters import NODE_CPUS, naps, opened
from ..row import POOL, Contender, Gain, Measure, Row, Share, Values

PEER = "jobqueue"
_TASK_SECONDS = 5
_WORKERS = (1, 2, 5, 12, 20, 32)
_CASES = {
    **{str(n): f"{n} one-core worker{'s' * (n > 1)}" for n in _WORKERS},
    "gpu": "One GPU worker",
    "groups": "5 two-core workers, in groups of 4",
    "adaptive": "An adaptive run",
}


def _cluster(who: str, **settings: Any) -> Any:
    if who == POOL:
        from dask_slurmpool import SLURMCluster
    else:
        from dask_jobqueue import SLURMCluster
    # On a crowded host, dask-jobqueue's workers would give up before they had started.
    return SLURMCluster(**{"cores": 1, "memory": "1GiB", "death_timeout": 600, **settings})


def billed(who: str) -> Values:
    """What a script is billed.

    It scales, waits for its workers, runs one five-second task for each, and closes. The adaptive
    run is 48 such tasks under `adapt(maximum=8)`, and closes 15 s after the last. CPU-seconds are
    from `sacct`. They include the start, which the shared host makes slow for dask-jobqueue, so the
    CPUs that were allocated are shown too: in a long run, that is the ratio.
    """
    settings: dict[str, dict[str, Any]] = {
        "gpu": {"queue": "gpu", "job_extra_directives": ["--gres=gpu:1"]},
        "groups": {"cores": 8, "processes": 4, "memory": "8GiB"},
    }
    before: list[rig.Record] = []
    for case in _CASES:
        with opened(_cluster(who, **settings.get(case, {}))) as (cluster, client):
            if case == "adaptive":
                cluster.adapt(maximum=8)
                client.gather(naps(client, 48, _TASK_SECONDS))
                time.sleep(15)
            else:
                cluster.scale(workers := {"gpu": 1, "groups": 5}.get(case) or int(case))
                client.wait_for_workers(workers)
                client.gather(naps(client, workers, _TASK_SECONDS))
        new = (records := rig.records())[len(before) :]
        before = records
        yield case, sum(record.cpus * record.seconds for record in new)
        yield f"{case} cpus", sum(record.cpus for record in new)


def half_held(who: str) -> Values:
    """16 one-core workers, while another user holds half of every node.

    The clock runs from `scale(16)` until all have joined.
    """
    with rig.others_hold(NODE_CPUS // 2), opened(_cluster(who)) as (cluster, client):
        start = time.perf_counter()
        cluster.scale(16)
        client.wait_for_workers(16)
        yield "start", time.perf_counter() - start


def busy(who: str) -> Values:
    """A fixed amount of work, while another user keeps the cluster 80% full.

    The other user's jobs take 1 to 8 CPUs for 5 to 20 s, from a seeded stream, and a new one is
    submitted whenever theirs come to less than 80% of the CPUs. The clock runs from `scale(16)`
    until 64 five-second tasks are done.
    """
    with rig.others_stream(0.8), opened(_cluster(who)) as (cluster, client):
        start = time.perf_counter()
        cluster.scale(16)
        client.gather(naps(client, 64, _TASK_SECONDS))
        yield "done", time.perf_counter() - start


def _both(run: Any) -> dict[str, Contender]:
    return {who: Contender(partial(run, who), slow=who == PEER) for who in (POOL, PEER)}


_FIXED = [case for case in _CASES if case != "adaptive"]
BILLED = Row(
    billed.__doc__,
    _both(billed),
    {case: Measure(f"{label}: billed", "CPU-s") for case, label in _CASES.items()}
    | {f"{case} cpus": Measure(f"{_CASES[case]}: allocated", "CPUs") for case in _FIXED},
    tuple(Share(case, (PEER,), 1 if case == "groups" else 1.35) for case in _CASES),
    timeout=900,
)
HALF_HELD = Row(
    half_held.__doc__,
    _both(half_held),
    {"start": Measure("Half of every node held: until 16 workers")},
    (Gain("start", (PEER,), 2),),
)
BUSY = Row(
    busy.__doc__,
    _both(busy),
    {"done": Measure("80% full: until the work is done")},
    (Gain("done", (PEER,), 1, strictly=True),),
)
