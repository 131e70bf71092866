"""What the package assumes of Dask's and Python's private parts. One test for each use."""

import asyncio
import inspect
import os
import pickle
import socket
from unittest import mock

import dask.array as da
import distributed.nanny
import distributed.protocol.core
import distributed.worker
import pytest
from dask_jobqueue import JobQueueCluster
from distributed import (
    Client,
    Event,
    Nanny,
    Scheduler,
    SchedulerPlugin,
    Security,
    Worker,
    secede,
    wait,
    worker_client,
)
from distributed.comm import Comm
from distributed.core import Status
from distributed.diskutils import WorkSpace
from distributed.protocol.serialize import ToPickle
from support import LOOPBACK

from dask_slurmpool import SlurmCluster
from dask_slurmpool.dask_internals.demand import awaited_by_tasks
from dask_slurmpool.dask_internals.history import History
from dask_slurmpool.dask_internals.holds import Holds, fail
from dask_slurmpool.dask_internals.parking.replicas import File, ParkedReplicas
from dask_slurmpool.dask_internals.patches import extend_tcp_timeout, extend_tcp_timeouts
from dask_slurmpool.dask_internals.refusals import Refusals
from dask_slurmpool.node.keys import hardened
from dask_slurmpool.node.plugin import PoolPlugin
from dask_slurmpool.server.keys import make_keys


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.01)


class Recorder(SchedulerPlugin):
    def __init__(self, scheduler):
        self.seen = []
        scheduler.add_plugin(self)

    def transition(self, key, start, finish, *args, **details):
        self.seen.append((finish, details))

    def log_event(self, topic, msg):
        self.seen.append((topic, msg))


async def test_a_finished_tasks_transition_carries_its_times(dask_):
    scheduler, _, client = dask_
    recorder = Recorder(scheduler)
    task = client.submit(abs, 1)
    await task
    (span,) = dict(recorder.seen)["memory"]["startstops"]
    assert (span["action"], span["stop"] >= span["start"]) == ("compute", True)
    prefix = scheduler.tasks[task.key].prefix
    assert prefix.duration_average >= 0 > prefix.max_exec_time


async def test_a_workers_start_is_an_event_under_its_address(dask_):
    scheduler, _, _ = dask_
    recorder = Recorder(scheduler)
    async with Worker(scheduler.address, name="b", **LOOPBACK) as worker:
        await until(lambda: len(scheduler.running) == 2)
        change = dict(recorder.seen)[worker.address]
        assert (change["prev-status"], change["status"]) == ("init", "running")
        assert scheduler.aliases["b"] == worker.address


async def test_a_removal_is_told_after_marking_and_before_rescheduling(dask_):
    scheduler, worker, client = dask_
    task = client.submit(asyncio.sleep, 99)
    await until(lambda: worker.state.executing)
    recorder = Recorder(scheduler)
    await scheduler.remove_worker(worker.address, stimulus_id="test")
    (topic, message), *later = recorder.seen
    assert (topic, message["processing-tasks"]) == (worker.address, {task.key})
    assert {"expected", "stimulus_id", "lost-computed-tasks", "lost-scattered-tasks"} <= set(
        message
    )
    assert "released" in dict(later)
    assert scheduler.tasks[task.key].suspicious == 1


async def test_a_waiting_task_can_be_made_to_raise_and_so_can_its_dependents(dask_):
    scheduler, _, client = dask_
    task = client.submit(abs, 1, resources={"none": 1})
    dependent = client.submit(abs, task)
    await until(lambda: dependent.key in scheduler.tasks)
    fail(scheduler, [task.key], KeyError("why"))
    with pytest.raises(KeyError, match="why"):
        await dependent


async def test_a_closing_worker_starts_no_task_and_its_data_can_be_copied(dask_):
    scheduler, worker, client = dask_
    data = await client.scatter("value")
    tasks = client.map(lambda _: Event("go").wait(), range(2), resources={})
    await until(lambda: len(worker.state.tasks) == 3 and worker.state.executing)
    worker.status = Status.closing_gracefully
    await Event("go").set()
    await wait(tasks, return_when="FIRST_COMPLETED")
    assert sorted(t.state for t in worker.state.tasks.values()) == ["memory", "memory", "ready"]
    async with Worker(scheduler.address, **LOOPBACK) as heir:
        await until(lambda: scheduler.running)
        who_has = {data.key: [worker.address], "unknown": [worker.address]}
        assert await scheduler.gather_on_worker(heir.address, who_has) == {"unknown"}
        assert len(scheduler.tasks[data.key].who_has) == 2


async def test_a_task_that_has_not_started_can_be_moved(dask_):
    scheduler, worker, client = dask_
    stealing = scheduler.extensions["stealing"]
    await stealing.stop()
    first = client.submit(asyncio.sleep, 99, workers=["a"], priority=1)
    second = client.submit(abs, -1, workers=["a"], allow_other_workers=True)
    await until(lambda: len(worker.state.tasks) == 2)
    async with Worker(scheduler.address, **LOOPBACK) as other:
        victim, thief = scheduler.workers[worker.address], scheduler.workers[other.address]
        stealing.move_task_request(scheduler.tasks[second.key], victim, thief)
        assert scheduler.tasks[second.key] in stealing.in_flight
        assert (stealing.in_flight_tasks[victim], stealing.in_flight_tasks[thief]) == (-1, 1)
        assert await second == 1
    assert not first.done()


async def test_a_shuffle_asks_one_method_where_its_outputs_go(dask_):
    scheduler, worker, client = dask_
    plugin, taking_part = scheduler.plugins["shuffle"], set()

    class Watch(SchedulerPlugin):
        def transition(self, *args, **kwargs):
            for shuffle in plugin.active_shuffles.values():
                taking_part.update(shuffle.participating_workers)

    scheduler.add_plugin(Watch())
    array = da.ones((4, 4), chunks=(1, 4)).rechunk((4, 1), method="p2p")
    with mock.patch.object(
        plugin, "_calculate_worker_for", wraps=plugin._calculate_worker_for
    ) as spy:
        assert await client.compute(array.sum()) == 16
    assert spy.called
    assert taking_part == {worker.address}


async def test_the_periodic_callbacks_that_are_changed_exist(dask_):
    scheduler, worker, _ = dask_
    assert scheduler.periodic_callbacks["worker-ttl"].callback == scheduler.check_worker_ttl
    assert callable(scheduler._ongoing_background_tasks.call_soon)
    assert worker.periodic_callbacks["profile"].callback == worker.trigger_profile
    assert worker in Worker._instances


async def test_a_nanny_checks_memory_in_one_periodic_callback():
    nanny = Nanny("tcp://127.0.0.1:1", memory_limit="1GiB")
    check = nanny.periodic_callbacks["memory_monitor"].callback
    await nanny.close()
    assert (check.func, check.args) == (nanny.memory_manager.memory_monitor, (nanny,))


async def test_a_restart_goes_through_one_method(dask_):
    scheduler, _, client = dask_
    assert scheduler.handlers["restart_workers"] == scheduler.restart_workers
    with mock.patch.object(scheduler, "restart_workers", mock.AsyncMock()) as restart:
        await client.restart()
    assert {"wait_for_workers", "timeout"} <= restart.call_args.kwargs.keys()


async def test_a_clients_keys_can_be_released_for_it(dask_):
    scheduler, _, client = dask_
    data = await client.scatter("value")
    assert [task.key for task in scheduler.clients[client.id].wants_what] == [data.key]
    scheduler.client_releases_keys([data.key], client.id, "test")
    assert not scheduler.tasks


async def test_comms_can_be_listed_and_have_a_finalizer(dask_):
    scheduler, worker, _ = dask_
    comm = scheduler.stream_comms[worker.address].comm
    assert comm in Comm._instances
    assert comm._finalizer.alive


async def test_a_seceded_task_keeps_its_resources(dask_):
    scheduler, _, client = dask_
    async with Worker(scheduler.address, resources={"r": 1}, **LOOPBACK) as worker:
        task = client.submit(lambda: secede() or Event("go").wait(), resources={"r": 1})
        await until(lambda: worker.state.long_running)
        assert worker.state.tasks[task.key].resource_restrictions == {"r": 1}
        assert worker.state.available_resources == {"r": 0}
        await Event("go").set()
        await task


async def test_a_nanny_makes_its_process_through_one_name(dask_):
    scheduler, _, _ = dask_
    nanny = Nanny(scheduler.address, memory_limit="1GB", host="127.0.0.1")
    assert nanny.memory_manager.memory_limit == 10**9
    assert {"tick", "ticks", "monitor"} <= nanny.periodic_callbacks.keys()
    with mock.patch.object(distributed.nanny, "WorkerProcess") as factory:
        process = factory.return_value
        process.start = mock.AsyncMock(return_value=Status.running)
        process.kill = mock.AsyncMock()
        process.process.pid, process.worker_address = os.getpid(), "tcp://127.0.0.1:1"
        async with nanny:
            assert nanny.process is process
    assert {"worker_kwargs", "on_exit"} <= factory.call_args.kwargs.keys()
    assert factory.call_args.kwargs["env"] is nanny.env
    assert process.kill.call_args.kwargs.keys() == {"reason", "timeout"}


def test_tasks_are_unpickled_through_one_name():
    frames = distributed.protocol.core.dumps({"run_spec": ToPickle(1)})
    with mock.patch.object(distributed.protocol.core, "pickle") as replacement:
        message = distributed.protocol.core.loads(frames)
    assert message["run_spec"] is replacement.loads.return_value


def test_a_scratch_folder_is_kept_while_its_owner_holds_it(tmp_path):
    held = WorkSpace(str(tmp_path)).new_work_dir(prefix="agent-")
    (tmp_path / "orphan").mkdir()
    (tmp_path / "orphan.dirlock").touch()
    WorkSpace(str(tmp_path)).new_work_dir(prefix="agent-").release()
    assert [str(path) for path in tmp_path.iterdir() if path.is_dir()] == [held.dir_path]
    held.release()


def test_the_private_cluster_methods_that_are_overridden_exist():
    for name in ("_start", "_close", "_update_worker_status", "_get_logs", "_wait_for_workers"):
        ours, theirs = (
            inspect.signature(getattr(c, name)) for c in (SlurmCluster, JobQueueCluster)
        )
        assert list(theirs.parameters) == list(ours.parameters)[: len(theirs.parameters)]


def test_hardened_keys_pickle_as_dasks_own():
    security = hardened(make_keys())
    copy = pickle.loads(pickle.dumps(security))
    assert (type(copy), copy.tls_worker_key) == (Security, security.tls_worker_key)


async def test_a_workers_stream_has_a_socket_by_the_time_that_it_runs(dask_):
    scheduler, worker, _ = dask_
    await until(lambda: scheduler.running)
    extend_tcp_timeout(scheduler, worker.address, 321)
    connection = scheduler.stream_comms[worker.address].comm.stream.socket
    assert connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT) == 321_000
    extend_tcp_timeouts(scheduler, 123)
    assert connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT) == 123_000


async def test_a_tasks_own_client_is_known_by_its_name():
    def parent():
        with worker_client() as inner:
            needed = inner.submit(str, inner.submit(abs, -1, resources={"none": 1}))
            return Event("go", inner).wait() and needed.cancel()

    async with (
        Scheduler(dashboard=False, **LOOPBACK) as scheduler,
        Worker(scheduler.address, **LOOPBACK),
        # Or the worker, being in this process, would use it.
        Client(scheduler.address, asynchronous=True, set_as_default=False) as client,
    ):
        assert awaited_by_tasks(scheduler) is None
        task = client.submit(parent)
        await until(lambda: awaited_by_tasks(scheduler) == {(("none", 1),)})
        await Event("go", client).set()
        await task


async def test_a_task_can_be_held_even_in_the_queue_and_let_go_again(dask_):
    scheduler, _, client = dask_
    holds, tasks = Holds(scheduler), client.map(lambda _: Event("go").wait(), range(10))
    await until(lambda: scheduler.queued)
    held = scheduler.queued.peek()
    holds.hold(held, "test")
    await Event("go").set()
    await wait([task for task in tasks if task.key != held.key])
    assert held.state == "no-worker"
    holds.release(held, "test")
    await wait(tasks)


async def test_a_lost_workers_replica_goes_through_a_method_that_can_supply_another(dask_):
    scheduler, worker, client = dask_
    replicas = ParkedReplicas(scheduler)
    data = await client.scatter("value")
    replicas.files[1] = File(None, 16)
    replicas.expect([data.key], 1)
    replicas.settle(data.key, 1, (0, 16, 0))
    await scheduler.remove_worker(worker.address, stimulus_id="test")
    assert (scheduler.tasks[data.key].state, replicas.is_only_parked(data.key)) == ("memory", True)
    assert await client.who_has([data]) == {data.key: ()}
    scheduler.validate_state()


async def test_a_worker_fetches_every_input_through_one_function(dask_, monkeypatch):
    scheduler, worker, client = dask_
    data, asked = await client.scatter("real"), []

    async def get_data(rpc, keys, worker, **more):
        asked.append(worker)
        return {"status": "OK", "data": dict.fromkeys(keys, "other")}

    monkeypatch.setattr(distributed.worker, "get_data_from_worker", get_data)
    async with Worker(scheduler.address, **LOOPBACK) as second:
        task = client.submit(str.upper, data, workers=second.address)
        await wait(task)
        assert (second.data[task.key], asked) == ("OTHER", [worker.address])


async def test_a_worker_can_refuse_a_functions_tasks_and_the_scheduler_then_keeps_them(
    dask_, monkeypatch
):
    scheduler, worker, client = dask_
    monkeypatch.setattr(
        distributed.worker, "get_data_from_worker", distributed.worker.get_data_from_worker
    )
    await worker.plugin_add(PoolPlugin())
    refusals = Refusals(scheduler)
    refusals.refuse(["a"], frozenset(["abs"]))
    refused = client.map(abs, range(-9, 0))  # enough for Dask's queue
    assert await client.submit(str, 1) == "1"
    await until(lambda: len(scheduler.unrunnable) == 9)
    refusals.refuse(["a"], frozenset())
    assert await client.gather(refused) == list(range(9, 0, -1))


async def test_what_a_removal_undoes_is_redone_under_its_stimulus(dask_):
    scheduler, worker, client = dask_
    history = History(scheduler)
    last = client.submit(abs, client.submit(abs, -1, key="first"), key="last")
    errors = []
    for number in range(3):
        await wait(last)
        (state,) = scheduler.workers.values()
        history.left(state, f"test-{number}")
        history.ended([state.name], at_walltime=True)
        await scheduler.remove_worker(state.address, stimulus_id=f"test-{number}", expected=True)
        await worker.close()
        errors.append([sorted(task.key for task in tasks) for tasks, _ in history.repeating("")])
        await until(lambda: last.status == "lost")
        worker = await Worker(scheduler.address, name=f"w{number}", **LOOPBACK)
    await worker.close()
    assert errors == [[], [], [["first", "last"]]]
    assert history.cost_of("last") >= history.cost_of("first") > 0
