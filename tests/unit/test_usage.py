from dask_slurmpool.node import usage
from dask_slurmpool.node.memory import MemoryGuard


def test_no_time_goes_unmetered_between_a_sample_and_a_report(monkeypatch):
    now = 0
    monkeypatch.setattr(usage.time, "monotonic", lambda: now)
    guard, taken = MemoryGuard(print, print, print), []
    for now in range(1, 21):
        if now % 5 == 0:
            taken.append(guard.take_meter())
        guard.meter.sample(100, busy=True)
    totals = usage.totals([*taken, guard.take_meter()])
    assert (totals["byte_seconds"], totals["busy_seconds"]) == (2000, 20)
