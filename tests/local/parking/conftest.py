"""A local pool that parks in a folder of the test's own."""

import time

import pytest


@pytest.fixture
def park(tmp_path):
    return tmp_path / "it's $(parked) here"


@pytest.fixture
def pool(make, park):
    def pool(n_workers=1, **arguments):
        options = {"dashboard_address": None, "validate": True}
        arguments = {"park_directory": park, "scheduler_options": options, **arguments}
        cluster, client = make(site="local", n_workers=n_workers, **arguments)
        if n_workers:
            cluster.wait_for_workers(n_workers)
        return cluster, client

    return pool


@pytest.fixture
def counted(tmp_path):
    """A task that returns its argument. `runs()` lists the labels of all its runs."""
    log = tmp_path / "runs"
    log.touch()

    def counted(label, value=None, seconds=0):
        with log.open("a") as file:
            print(label, file=file)
        time.sleep(seconds)
        return label if value is None else value

    counted.runs = lambda: sorted(log.read_text().split())
    return counted
