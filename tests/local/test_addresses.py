"""Addresses that were written for plain TCP, and clients that are given no keys.

These are also the contract tests of `dask_internals/clients.py`.
"""

import os
import subprocess
import sys

import dask.config
import pytest
from distributed import Client, Scheduler, Security

import dask_slurmpool_hook as hook
from dask_slurmpool import SettingsError, SlurmCluster, connect
from dask_slurmpool.client.connecting import published
from dask_slurmpool.server.keys import make_keys

QUIET = {"dashboard_address": None}


@pytest.mark.parametrize("written", ["login:19001", "tcp://login:19001", "tls://login:19001"])
def test_a_contact_address_gets_the_schedulers_protocol(make, written):
    cluster, _ = make(site="local", scheduler_options={"contact_address": written, **QUIET})
    assert cluster.scheduler.contact_address == "tls://login:19001"


def test_so_does_one_in_dasks_configuration(make):
    with dask.config.set({"distributed.scheduler.contact-address": "login:19001"}):
        assert make(site="local")[0].scheduler.contact_address == "tls://login:19001"
        plain, _ = make(site="local", security=False)
        assert plain.scheduler.contact_address == "tcp://login:19001"


@pytest.mark.parametrize("written", ["login", "tcp://login", ":1", "login:0", "ucx://login:1"])
def test_a_contact_address_that_no_worker_could_use_is_refused(make, written):
    with pytest.raises(SettingsError, match="contact_address="):
        make(site="local", scheduler_options={"contact_address": written})


def test_clients_reach_a_pool_over_tls_however_its_address_is_written(make):
    cluster, _ = make(site="local", scheduler_options={"host": "tcp://0.0.0.0", **QUIET})
    assert cluster.scheduler_address.startswith("tls://")
    place = cluster.scheduler_address.removeprefix("tls://")
    local = f"localhost:{cluster.scheduler.port}"
    for address in (place, f"tcp://{place}", local, f"tcp://{local}", f"tls://{local}"):
        for opener in (Client, connect):
            with opener(address, timeout=10, set_as_default=False) as client:
                assert client.scheduler.address.startswith("tls://")
                assert client.run_on_scheduler(os.getpid) == os.getpid()
    with pytest.raises(OSError):
        Client(place, None, 0.5, False, None, Security())  # the user's own `security` stands


async def test_a_plain_address_works_on_the_schedulers_own_event_loop():
    arguments = {"site": "local", "cores": 1, "memory": "1GiB", "scheduler_options": QUIET}
    async with SlurmCluster(asynchronous=True, **arguments) as cluster:
        place = cluster.scheduler_address.removeprefix("tls://")
        async with Client(place, asynchronous=True) as client:
            assert client.id in cluster.scheduler.clients


def test_another_process_needs_only_the_import_even_if_it_starts_first(make, tmp_path):
    file = tmp_path / "scheduler.json"
    program = (
        "import sys, dask_slurmpool\n"
        "from distributed import Client\n"
        "print('waiting', flush=True)\n"
        "first = Client(scheduler_file=sys.argv[1])\n"
        "address = first.scheduler.address\n"
        "for client in first, Client(address), Client(address.removeprefix('tls://')):\n"
        "    print(client.gather(client.submit(abs, -9), direct=True))"
    )
    assert hook.MARKER not in os.environ
    argv = [sys.executable, "-c", program, file]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as other:
        try:
            assert other.stdout.readline() == "waiting\n"
            make(site="local", n_workers=1, scheduler_options={"scheduler_file": file, **QUIET})
            assert other.communicate(timeout=60)[0] == "9\n" * 3
        finally:
            other.kill()


def test_closing_removes_the_keys_even_if_home_has_changed(make, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "first"))
    cluster, client = make(site="local")
    (file,) = tmp_path.glob("first/**/keys/*.json")
    monkeypatch.setenv("HOME", str(tmp_path / "second"))
    client.close()
    cluster.close()
    assert not file.exists()
    assert hook.MARKER not in os.environ


def test_a_child_process_needs_no_import_for_a_plain_address(make):
    cluster, _ = make(site="local")
    program = "import sys, distributed; print(distributed.Client(sys.argv[1]).scheduler.address)"
    argv = [sys.executable, "-c", program, cluster.scheduler_address.replace("tls:", "tcp:")]
    assert subprocess.check_output(argv, text=True).strip() == cluster.scheduler_address


async def test_keys_that_a_killed_driver_left_do_not_keep_a_client_from_another_scheduler(tmp_path):
    file = tmp_path / "scheduler.json"
    async with Scheduler(host="127.0.0.1", dashboard_address=":0", scheduler_file=file) as plain:
        published.add(plain.address, make_keys())
        try:
            for target in ({"address": plain.address}, {"scheduler_file": file}):
                async with Client(**target, asynchronous=True) as client:
                    assert client.scheduler.address == plain.address
        finally:
            published.remove(plain.address)
