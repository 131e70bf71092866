"""Another user of the same hosts can neither join the cluster nor read its keys."""

import multiprocessing
import shlex
import socket
import ssl
import subprocess
import sys
import urllib.request
from pathlib import Path

import psutil
import pytest
from distributed import Client, Security
from docker_slurm import as_root
from support import IMAGES, nodes

from dask_slurmpool import SlurmPoolError, connect


def test_a_client_with_no_keys_or_with_another_clusters_is_refused(make):
    cluster, _ = make()
    other, _ = make()
    address = cluster.scheduler_address
    before = len(cluster.scheduler.clients)
    for target, security in [
        (address, other.security),
        (address, Security.temporary()),
        (address.replace("tls://", "tcp://"), Security()),
    ]:
        with pytest.raises(OSError):
            Client(target, security=security, timeout=1)
    # One that trusts the scheduler, but shows no certificate of its own.
    context = ssl.create_default_context(cadata=cluster.security.tls_ca_file)
    context.check_hostname = False
    host, port = address.removeprefix("tls://").split(":")
    tls = context.wrap_socket(socket.create_connection((host, port)))
    with tls, pytest.raises(ssl.SSLError, match="CERTIFICATE_REQUIRED"):
        tls.recv(1)
    assert len(cluster.scheduler.clients) == before


@pytest.mark.parametrize(
    "command", ["distributed.cli.dask_worker", "distributed.cli.dask_worker --no-dashboard"]
)
def test_keys_and_variables_are_on_no_command_line_and_in_no_file_that_others_can_read(
    make, command
):
    cluster, client = make(n_workers=1, env={"TOKEN": "hunter2hunter2"}, worker_command=command)
    assert client.submit(abs, -1).result() == 1
    key_line = cluster.security.tls_worker_key.splitlines()[2]
    places = "/tmp /var/tmp /dev/shm /home/user /proc/[0-9]*/cmdline"

    def found(host, user):
        # The patterns are in a file, or the search would find its own command line.
        as_root(host, f"printf '%s\\n' {shlex.quote(key_line)} hunter2hunter2 >/run/patterns")
        search = f"runuser -u {user} -- grep -rlsaF -D skip -f /run/patterns {places}"
        return as_root(host, f"{search}; rm /run/patterns").split()

    assert any("/keys/" in file for file in found("login", "user"))  # the search can find them
    for host in ("login", *nodes(cluster)):
        assert found(host, "other") == []
    assert "hunter2" not in cluster.job_script()


def _square_through(address):
    with Client(address) as client:
        return client.submit(pow, 3, 2).result()


def test_the_address_is_enough_in_the_driver_in_its_children_and_in_tasks(make):
    cluster, client = make(cores=2, processes=1, n_workers=1, image=f"{IMAGES}/worker.sif")
    address = cluster.scheduler_address
    assert _square_through(address) == 9
    assert client.submit(lambda: _square_through(address)).result() == 9
    child = (
        "import sys, distributed; print(distributed.Client(sys.argv[1]).submit(abs, -9).result())"
    )
    assert subprocess.check_output([sys.executable, "-c", child, address]) == b"9\n"
    forked = multiprocessing.get_context("fork").Process(target=_square_through, args=(address,))
    forked.start()
    forked.join()
    assert forked.exitcode == 0


def test_connect_works_from_any_other_process_of_the_user(make, tmp_path):
    file = tmp_path / "scheduler.json"
    cluster, _ = make(n_workers=1, scheduler_options={"scheduler_file": str(file)})
    address = cluster.scheduler_address
    program = (
        "import sys, dask_slurmpool\n"
        "for target in sys.argv[1:]:\n"
        "    print(dask_slurmpool.connect(target).submit(abs, -9).result())"
    )
    targets = [address, file, f"login:{address.rpartition(':')[2]}"]
    stranger = {"HOME": str(Path.home())}
    assert (
        subprocess.check_output([sys.executable, "-c", program, *targets], env=stranger)
        == b"9\n" * 3
    )
    cluster.close()
    with pytest.raises(SlurmPoolError, match="no keys"):
        connect(address)


def test_http_is_served_on_loopback_only(make):
    cluster, client = make(n_workers=2, scheduler_options={})
    cluster.wait_for_workers(2)
    with urllib.request.urlopen(cluster.dashboard_link) as page:
        assert b"Dask" in page.read()
    assert cluster.dashboard_link.startswith("http://127.0.0.1:")

    def open_ports():
        sockets = psutil.Process().net_connections()
        return [s.laddr for s in sockets if s.status == "LISTEN" and s.laddr.ip != "127.0.0.1"]

    listening = [(cluster.scheduler.ip, address.port) for address in open_ports()]
    for nanny in (False, True):
        listening += [a for found in client.run(open_ports, nanny=nanny).values() for a in found]
    assert len(listening) >= 6
    for host, port in listening:
        with pytest.raises(OSError):
            urllib.request.urlopen(f"http://{host}:{port}/health", timeout=5)


@pytest.mark.parametrize("security", [None, True])
def test_workers_of_one_node_do_not_encrypt_even_across_images_unless_asked_to(make, security):
    def sends_encrypted(peers, dask_worker):
        comms = {peer: dask_worker.rpc.available[peer] for peer in peers}
        return [{comm.stream.socket.encrypts for comm in comms[peer]} for peer in peers]

    small = {"cores": 1, "memory": "1GiB"}
    kinds = {
        "image": {**small, "image": f"{IMAGES}/worker.sif"},
        "other": {**small, "image": f"{IMAGES}/other.sif"},
        "far": {"cores": 16, "memory": "1GiB"},
    }
    cluster, client = make(kinds=kinds, security=security)
    for kind in kinds:
        cluster.scale(1, kind=kind)
    cluster.wait_for_workers(3)
    workers = {
        about["name"].rpartition("-")[0]: address
        for address, about in client.scheduler_info()["workers"].items()
    }
    data = bytes(range(256)) * 100_000
    for kind in ("other", "far"):
        held = client.scatter(data, workers=[workers[kind]], hash=False)
        assert client.submit(bytearray, held, workers=[workers["image"]]).result() == data
    peers = [workers["other"], workers["far"]]
    (found,) = client.run(sends_encrypted, peers, workers=[workers["image"]]).values()
    assert found == [{bool(security)}, {True}]


def test_security_false_is_plain_tcp(make):
    cluster, client = make(security=False, n_workers=1)
    assert cluster.scheduler_address.startswith("tcp://")
    assert client.submit(abs, -1).result() == 1
