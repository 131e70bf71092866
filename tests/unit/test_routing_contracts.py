"""What routing and the care of memory assume of Dask's, joblib's and Python's private parts."""

import asyncio
import ctypes
import inspect
import pickle
import threading
from unittest import mock

import dask.array as da
import dask.dataframe as dd
import dask.dataframe.io.io
import joblib._dask
import pytest
from dask._task_spec import Task, TaskRef, fuse_linear_task_spec
from dask.highlevelgraph import HighLevelGraph
from distributed import Event, SchedulerPlugin

from dask_slurmpool.dask_internals.conversions import marked, marks_in


def spy(owner, name):
    setattr(owner, name, found := mock.Mock(wraps=getattr(owner, name)))
    return found


async def test_the_scheduler_places_tasks_through_the_methods_that_are_replaced(dask_):
    scheduler, _, client = dask_
    names = (
        "is_rootish valid_workers decide_worker_rootish_queuing_enabled "
        "stimulus_queue_slots_maybe_opened _add_to_processing"
    )
    spies = {name: spy(scheduler, name) for name in names.split()}
    assert await client.submit(sum, client.map(abs, range(9))) == 36
    assert [name for name, its in spies.items() if not its.called] == []
    assert scheduler.idle_task_count == set(scheduler.workers.values())


async def test_resources_that_are_set_as_a_task_starts_to_wait_decide_its_worker(dask_):
    class Rewrite(SchedulerPlugin):
        def transition(self, key, start, finish, *args, **details):
            if finish == "waiting":
                scheduler.tasks[key].resource_restrictions = None

    scheduler, _, client = dask_
    scheduler.add_plugin(Rewrite())
    assert await client.submit(abs, -1, resources={"memory": "a lot"}) == 1


async def test_inputs_are_compared_with_the_workers_memory_unless_it_has_no_limit(dask_):
    scheduler, worker, client = dask_
    data = await client.scatter(b"x" * 1000)
    scheduler.workers[worker.address].memory_limit = 10
    with pytest.raises(MemoryError):
        await client.submit(len, data)
    scheduler.workers[worker.address].memory_limit = 0
    assert await client.submit(len, data, key="again") == 1000


async def test_a_client_scatters_and_restarts_through_the_calls_that_are_wrapped(dask_):
    scheduler, _, client = dask_
    names, with_workers = {"scatter", "ncores_running", "replicate"}, set()

    def watched(name, dasks):
        def handle(**arguments):
            with_workers.update({name} if "workers" in arguments else ())
            return dasks(**arguments)

        return handle

    scheduler.handlers |= {name: watched(name, scheduler.handlers[name]) for name in names}
    scatter, restart = spy(client, "_scatter"), spy(client, "_restart")
    await client.scatter(1)
    await client.scatter(2, direct=True, broadcast=True)
    await client.restart(wait_for_workers=False)
    assert with_workers == names
    assert "workers" in scatter.call_args.kwargs
    assert restart.call_args.kwargs.keys() == {"timeout", "wait_for_workers"}


async def test_a_worker_pauses_by_a_fraction_that_can_be_changed_and_lists_its_threads(dask_):
    _, worker, client = dask_
    event = Event()
    task = client.submit(event.wait)
    async with asyncio.timeout(20):
        while not worker.active_threads:
            await asyncio.sleep(0.01)
    assert worker.active_threads.keys() <= {thread.ident for thread in threading.enumerate()}
    worker.memory_manager.memory_pause_fraction = 1e-9
    await worker.periodic_callbacks["memory_monitor"].callback()
    assert (worker.status.name, len(worker.state.executing)) == ("paused", 1)
    await event.set()
    await task


def test_an_exception_that_is_raised_in_a_thread_is_made_before_any_handler_runs():
    seen, started = [], threading.Event()

    class Raised(BaseException):
        def __init__(self):
            seen.append("made")

    def spin():
        try:
            started.set()
            while True:
                pass
        except BaseException:
            seen.append("handled")

    (thread := threading.Thread(target=spin)).start()
    started.wait()
    ctypes.pythonapi.PyThreadState_SetAsyncExc(
        ctypes.c_ulong(thread.ident), ctypes.py_object(Raised)
    )
    thread.join()
    assert seen == ["made", "handled"]


def test_a_mark_blocks_fusion_until_it_is_pickled_and_is_then_found_in_the_fused_task():
    with dask.annotate(resources={"a": 1}):
        graph = HighLevelGraph.from_collections("x", {"x": Task("x", int)})
    tasks = {**marked(graph, lambda _: True), "y": Task("y", abs, TaskRef("x"))}
    assert fuse_linear_task_spec(tasks, ["y"]).keys() == {"x", "y"}
    fused = fuse_linear_task_spec(pickle.loads(pickle.dumps(tasks)), ["y"])
    assert "x" not in fused
    assert [marks for task in fused.values() if (marks := marks_in(task))] == [[(("a", 1),)]]


def test_an_array_becomes_a_dataframe_through_one_flattening():
    module = dask.dataframe.io.io
    with mock.patch.object(module, "ensure_dict", wraps=module.ensure_dict) as flatten:
        dd.from_dask_array(da.ones(2))
    assert isinstance(flatten.call_args.args[0], HighLevelGraph)


def test_joblib_counts_threads_in_one_method_of_a_backend_that_has_a_client():
    backend = joblib._dask.DaskDistributedBackend
    assert list(inspect.signature(backend.effective_n_jobs).parameters) == ["self", "n_jobs"]
    assert "client" in backend.__init__.__code__.co_names
