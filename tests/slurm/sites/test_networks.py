import socket

import pytest
from distributed import Client
from docker_slurm import COMPUTE_ONLY_INTERFACE, NO_ADDRESS_INTERFACE
from support import told

from dask_slurmpool import LaunchError, SettingsError
from dask_slurmpool.server import scheduler


@pytest.mark.parametrize(
    ("interface", "words"),
    [(COMPUTE_ONLY_INTERFACE, "the driver has no route"), (NO_ADDRESS_INTERFACE, "only on lo, ")],
)
def test_an_interface_that_cannot_serve_gives_way_to_a_route_that_can(make, interface, words):
    cluster, client = make(interface=interface)
    cluster.scale(1)
    cluster.wait_for_workers(1, timeout=60)
    assert client.submit(sum, [1, 2]).result() == 3
    assert told(cluster, words)


def test_an_interface_that_every_host_has_is_used_without_a_word(make):
    cluster, client = make(interface="eth0")
    cluster.scale(1)
    cluster.wait_for_workers(1, timeout=60)
    [(address, host)] = client.run(socket.gethostname).items()
    assert f"//{socket.gethostbyname(host)}:" in address
    assert not told(cluster, "interface")


def test_addresses_that_were_written_for_plain_tcp_work_over_tls(make):
    options = {"port": 19001, "contact_address": "login:19001", "dashboard_address": None}
    make(scheduler_options=options, n_workers=1)
    with Client("login:19001") as client:
        assert client.submit(sum, [1, 2]).result(60) == 3
        assert all(address.startswith("tls://") for address in client.nthreads())


def test_the_schedulers_own_interface_must_have_an_address(make):
    with pytest.raises(SettingsError, match=r"'ib1'.*These have one: lo, eth0"):
        make(scheduler_options={"interface": NO_ADDRESS_INTERFACE})


def test_workers_find_the_scheduler_when_its_first_address_is_no_route(make, monkeypatch):
    routes_to = scheduler.routes_to
    monkeypatch.setattr(scheduler, "routes_to", lambda host: ["127.0.0.9", *routes_to(host)])
    cluster, client = make()
    cluster.scale(1)
    assert client.submit(sum, [1, 2]).result(60) == 3


@pytest.mark.parametrize("submit", ["salloc", "sbatch"])
def test_with_no_route_the_error_lists_what_was_tried(make, submit):
    options = {"host": "127.0.0.1", "dashboard_address": None}
    cluster, _ = make(scheduler_options=options, submit=submit)
    cluster.scale(1)
    with pytest.raises(LaunchError, match=r"route to one of 127\.0\.0\.1:\d+"):
        cluster.wait_for_workers(1, timeout=150)
