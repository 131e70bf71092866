import contextlib
import inspect
import logging
import re
import signal
import sys

import cloudpickle
import pytest
from hypothesis import settings

from dask_slurmpool import SlurmCluster
from dask_slurmpool.remote import records
from dask_slurmpool.remote.access import DirectAccess

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")

# A shell starts background commands with SIGINT ignored, and some tests press Ctrl-C.
signal.signal(signal.SIGINT, signal.default_int_handler)


# A test with one of these reaches into its own process for the pool, or has no home for a record.
_NEEDS_THE_DRIVER = re.compile(r"\.scheduler\b|\._server\b|psutil\.Process\(\)|setattr\(|/nowhere")


def _source(function, seen):
    """With that of the helpers in its module which it calls."""
    seen.add(function)
    text = inspect.getsource(function)
    named = filter(inspect.isfunction, map(function.__globals__.get, re.findall(r"(\w+)\(", text)))
    own = (one for one in named if one.__module__ == function.__module__ and one not in seen)
    return text + "".join(_source(one, seen) for one in own)


def pytest_addoption(parser):
    parser.addoption("--server", help="Run the pools that `make` makes with this `server`.")


def pytest_collection_modifyitems(config, items):
    if config.getoption("server"):
        items[:] = [
            item
            for item in items
            if "make" in item.fixturenames
            and "machine" not in item.fixturenames
            and not _NEEDS_THE_DRIVER.search(_source(item.function, set()))
        ]


@pytest.fixture(autouse=True)
def _tasks_travel_by_value(request):
    """Workers cannot import the tests, any more than they can a notebook."""
    module = sys.modules[request.module.__name__]
    cloudpickle.register_pickle_by_value(module)
    yield
    cloudpickle.unregister_pickle_by_value(module)


@pytest.fixture
def make(request):
    """Makes clusters, by default of one-core workers, and closes them and their clients."""
    with contextlib.ExitStack() as stack:

        def make(**arguments):
            if "kinds" not in arguments:
                arguments = {"cores": 1, "memory": "1GiB", **arguments}
            arguments.setdefault("scheduler_options", {"dashboard_address": None})
            if server := request.config.getoption("server"):
                arguments.setdefault("server", server)
            cluster = stack.enter_context(SlurmCluster(**arguments))
            return cluster, stack.enter_context(cluster.get_client())

        yield make


@pytest.fixture
def said():
    """The package's log messages. A cluster's `silence_logs` would silence `caplog`."""
    messages, handler, logger = [], logging.Handler(), logging.getLogger("dask_slurmpool")
    handler.emit = lambda record: messages.append(record.getMessage())
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    yield messages
    logger.removeHandler(handler)
    logger.setLevel(logging.NOTSET)


@pytest.fixture
def stops_pools():
    """For a test that makes pools which outlive their cluster objects. It starts with none."""
    assert not records.names()
    yield
    for name in records.names():
        DirectAccess().call("stop", name, False)
