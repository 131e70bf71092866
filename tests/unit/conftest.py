import pytest
from distributed import Client, Scheduler, Worker
from support import LOOPBACK


@pytest.fixture
async def dask_():
    """Dask alone, with no pool, for the tests of its contracts."""
    async with (
        Scheduler(dashboard=False, **LOOPBACK) as scheduler,
        Worker(scheduler.address, nthreads=1, name="a", memory_limit="20GB", **LOOPBACK) as worker,
        Client(scheduler.address, asynchronous=True) as client,
    ):
        yield scheduler, worker, client
