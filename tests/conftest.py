import contextlib
import signal
import sys

import cloudpickle
import pytest
from hypothesis import settings

from dask_slurmpool import SlurmCluster

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")

# A shell starts background commands with SIGINT ignored, and some tests press Ctrl-C.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _tasks_travel_by_value(request):
    """Workers cannot import the tests, any more than they can a notebook."""
    module = sys.modules[request.module.__name__]
    cloudpickle.register_pickle_by_value(module)
    yield
    cloudpickle.unregister_pickle_by_value(module)


@pytest.fixture
def make():
    """Makes clusters, by default of one-core workers, and closes them and their clients."""
    with contextlib.ExitStack() as stack:

        def make(**arguments):
            if "kinds" not in arguments:
                arguments = {"cores": 1, "memory": "1GiB", **arguments}
            arguments.setdefault("scheduler_options", {"dashboard_address": None})
            cluster = stack.enter_context(SlurmCluster(**arguments))
            return cluster, stack.enter_context(cluster.get_client())

        yield make
