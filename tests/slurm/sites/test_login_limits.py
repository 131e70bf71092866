"""Login nodes limit a user's open files and processes."""

import resource

import psutil
from support import eventually, live_jobs, queue, start_driver

DRIVER = """
    import os, resource
    from dask_slurmpool import NoRoomError, SlurmCluster

    resource.setrlimit(resource.RLIMIT_NOFILE, (50, {hard}))
    with SlurmCluster(cores=1, memory="1GiB") as cluster, cluster.get_client() as client:
        cluster.scale(16)
        try:
            cluster.wait_for_workers(16, timeout=60)
        except NoRoomError as error:
            print(error)
        else:
            print("All came.")
        cluster.wait_for_workers(cluster.ledger.kinds["default"].wanted, timeout=60)
        print(len(client.run(os.getpid)), len(client.run(os.getpid, nanny=True)))
"""


def outcome(hard):
    driver = start_driver(DRIVER.format(hard=hard))
    with driver:
        counts = driver.stdout.read().split()
    assert driver.returncode == 0
    eventually(lambda: not live_jobs(), 10, queue)
    return driver.first_line, counts


def test_the_soft_limit_on_open_files_is_raised():
    assert outcome(hard=1000) == ("All came.", ["16", "16"])


def test_a_pool_stops_short_of_the_hard_limit_and_says_so():
    words, counts = outcome(hard=150)
    assert "stops at 10 workers" in words
    assert "ulimit -Hn" in words
    assert counts == ["10", "10"]


def test_sbatch_takes_over_before_sallocs_use_up_the_users_processes(make, monkeypatch):
    # A real limit would count the nodes' processes too, since they share the kernel.
    real = resource.getrlimit
    limits = {resource.RLIMIT_NPROC: (64, 64)}
    monkeypatch.setattr(resource, "getrlimit", lambda which: limits.get(which) or real(which))
    cluster, _ = make(cores=16, processes=1, n_workers=4)
    cluster.wait_for_workers(4)
    assert len(live_jobs()) == 4
    assert [child.name() for child in psutil.Process().children()].count("salloc") == 2
