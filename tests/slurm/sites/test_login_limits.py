"""Login nodes limit a user's open files and processes."""

import json
import resource

import psutil
import pytest
from support import eventually, live_jobs, queue, start_driver

DRIVER = """
    import contextlib, json, os, re, resource
    from dask_slurmpool import NoRoomError, SlurmCluster

    def reach(cluster):
        try:
            cluster.wait_for_workers(16, timeout=60)
        except NoRoomError as error:
            share = re.search(r"stops at (\\d+) .* limit of {hard} open files", str(error))[1]
            cluster.wait_for_workers(int(share), timeout=60)
        with cluster.get_client() as client:
            return min(len(client.run(os.getpid, nanny=nanny)) for nanny in (False, True))

    resource.setrlimit(resource.RLIMIT_NOFILE, ({soft}, {hard}))
    own = [open(os.devnull) for _ in range({own})]
    with contextlib.ExitStack() as stack:
        settings = dict(cores=1, memory="1GiB", scheduler_options=dict(dashboard_address=None))
        clusters = [stack.enter_context(SlurmCluster(**settings)) for _ in range({pools})]
        for cluster in clusters:
            cluster.scale(16)
        print(json.dumps(list(map(reach, clusters))))
"""


def workers_of_each_pool(soft, hard, own=0, pools=1):
    with start_driver(DRIVER.format(soft=soft, hard=hard, own=own, pools=pools)) as driver:
        assert driver.wait() == 0
    eventually(lambda: not live_jobs(), 10, queue)
    return json.loads(driver.first_line)


@pytest.mark.parametrize(("soft", "own"), [(50, 0), (1024, 980)])
def test_the_soft_limit_on_open_files_is_raised(soft, own):
    assert workers_of_each_pool(soft, hard=2000, own=own) == [16]


@pytest.mark.parametrize(("hard", "own", "pools"), [(100, 0, 1), (1024, 924, 1), (200, 0, 3)])
def test_pools_stop_short_of_the_hard_limit_and_say_so(hard, own, pools):
    workers = workers_of_each_pool(hard, hard, own, pools)
    assert min(workers) >= 1
    assert 4 <= sum(workers) < 16


def test_sbatch_takes_over_before_sallocs_use_up_the_users_processes(make, monkeypatch):
    # A real limit would count the nodes' processes too, since they share the kernel.
    real = resource.getrlimit
    limits = {resource.RLIMIT_NPROC: (64, 64)}
    monkeypatch.setattr(resource, "getrlimit", lambda which: limits.get(which) or real(which))
    cluster, _ = make(cores=16, processes=1, n_workers=4)
    cluster.wait_for_workers(4)
    assert len(live_jobs()) == 4
    assert [child.name() for child in psutil.Process().children()].count("salloc") == 2
