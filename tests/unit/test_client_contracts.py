"""What a server outside the driver, and the closing of abandoned pools, assume of Dask."""

import gc
import inspect
import sys
import weakref

from distributed import Client, LocalCluster, Scheduler, Worker, get_client
from distributed.core import rpc

from dask_slurmpool.dask_internals import clients, references

QUIET = {"dashboard_address": "127.0.0.1:0", "protocol": "tcp", "host": "127.0.0.1"}


async def test_only_the_clients_of_tasks_are_named_after_workers():
    async with Scheduler(**QUIET) as scheduler, Worker(scheduler.address):
        client = Client(scheduler.address, asynchronous=True, set_as_default=False)
        async with client:
            own = await client.submit(lambda: get_client().id)
            assert set(scheduler.client_comms) == {client.id, own}
            assert clients.of_users(scheduler) == {client.id}


async def test_each_subscriber_hears_of_workers():
    async with Scheduler(**QUIET) as scheduler, rpc(scheduler.address) as calls:
        clients.allow_many_clusters(scheduler)
        comms = [await calls.live_comm() for _ in range(2)]
        for comm in comms:
            await comm.write({"op": "subscribe_worker_status"})
            await comm.read()
        async with Worker(scheduler.address) as worker:
            for comm in comms:
                [(op, message)] = await comm.read()
                assert (op, list(message["workers"])) == ("add", [worker.address])


def test_shutting_a_client_down_only_closes_its_cluster():
    assert "self.cluster.close()" in inspect.getsource(inspect.unwrap(Client._shutdown))


async def test_every_reference_that_dask_holds_to_a_client_is_known():
    async with LocalCluster(
        n_workers=0, asynchronous=True, dashboard_address="127.0.0.1:0"
    ) as cluster:
        client = weakref.ref(await Client(cluster, asynchronous=True, set_as_default=False))
        await client().scheduler.identity()
        await client().scheduler.identity()
        gc.collect()
        parts = list(references._parts_of_client(client()))
        assert not references._has_others(client, parts), sys.getrefcount(client())
        variable = client()
        assert references._has_others(client, parts)
        await variable.close()
