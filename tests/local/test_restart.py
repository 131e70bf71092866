"""`client.restart()` gives workers what the driver has now."""

import importlib
import os

import pytest
from distributed import Environ

from dask_slurmpool import LaunchError


def agents(client):
    return set(client.run(os.getppid).values())


@pytest.mark.parametrize("nanny", [True, pytest.param(False, marks=pytest.mark.long)])
def test_agents_are_replaced_only_when_what_they_loaded_is_out_of_date(
    make, tmp_path, monkeypatch, nanny
):
    def value(module):
        return client.submit(lambda: importlib.import_module(module).VALUE, pure=False).result()

    (tmp_path / "model.py").write_text("VALUE = 1")
    monkeypatch.syspath_prepend(tmp_path)
    cluster, client = make(site="local", n_workers=2, imports=["model"], nanny=nanny)
    cluster.wait_for_workers(2)
    first, job = agents(client), cluster.ledger.held[0].job_id
    client.restart()
    assert agents(client) == first

    (tmp_path / "model.py").write_text("VALUE = 22")
    client.restart()
    assert (value("model"), len(client.nthreads())) == (22, 2)

    (tmp_path / "more").mkdir()
    (tmp_path / "more/other.py").write_text("import os; VALUE = os.getenv('NEW')")
    monkeypatch.syspath_prepend(tmp_path / "more")
    monkeypatch.setenv("NEW", "it's $new")
    client.restart()
    assert value("other") == "it's $new"
    assert [held.job_id for held in cluster.ledger.held] == [job]
    assert not [entry.text for entry in cluster.ledger.events if entry.level >= 30]


def test_an_edit_that_breaks_the_import_is_reported(make, tmp_path, monkeypatch):
    (tmp_path / "model.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    cluster, client = make(site="local", n_workers=1, imports=["model"])
    cluster.wait_for_workers(1)
    (tmp_path / "model.py").write_text("1 / 0")
    with pytest.raises(LaunchError, match="ZeroDivisionError"):
        client.restart()
    (tmp_path / "model.py").write_text("")
    cluster.scale(1)
    assert client.submit(abs, -1).result() == 1


def test_agents_are_replaced_after_a_package_is_installed_or_a_preloaded_one_is_edited(
    make, tmp_path, monkeypatch
):
    def version():
        return client.submit(lambda: importlib.import_module("zarr").VERSION, pure=False).result()

    (packages := tmp_path / "site-packages").joinpath("zarr").mkdir(parents=True)
    (source := packages / "zarr/__init__.py").write_text("VERSION = 1")
    monkeypatch.syspath_prepend(packages)
    _, client = make(site="local", n_workers=1)
    assert version() == 1
    before = agents(client)
    (packages / "editable.pth").touch()
    client.restart()
    assert agents(client) != before
    assert all(client.run(lambda: "zarr" in __import__("sys").modules).values())

    source.write_text("VERSION = 22")
    client.restart()
    assert version() == 22


def test_variables_from_dasks_plugin_reach_modules_that_read_them_as_they_load(
    make, tmp_path, monkeypatch
):
    (tmp_path / "model.py").write_text("import os; VALUE = os.getenv('SETTING')")
    monkeypatch.syspath_prepend(tmp_path)
    cluster, client = make(site="local", n_workers=2, imports=["model"])
    cluster.wait_for_workers(2)
    client.register_plugin(Environ({"SETTING": 3}))
    assert list(client.run(lambda: __import__("model").VALUE).values()) == ["3", "3"]
    assert not [entry.text for entry in cluster.ledger.events if entry.level >= 30]


def test_a_module_that_exits_as_it_is_imported_is_named(make, tmp_path, monkeypatch):
    (tmp_path / "model.py").write_text("raise SystemExit('config.yml not found')")
    monkeypatch.syspath_prepend(tmp_path)
    cluster, _ = make(site="local", n_workers=1, imports=["model"])
    with pytest.raises(LaunchError, match=r"(?s)config.yml not found.*`imports` names 'model'"):
        cluster.wait_for_workers(1)
