"""Capturing the driver's state while other threads run."""

import os

import pytest

from dask_slurmpool.client import environment
from dask_slurmpool.model.driver import Driver


@pytest.mark.parametrize("status", ["the system's", "missing", "without the umask"])
def test_the_umask_is_read_without_being_set(monkeypatch, tmp_path, status):
    if status != "the system's":
        monkeypatch.setattr(environment, "_STATUS", tmp_path / "status")
    if status == "without the umask":
        (tmp_path / "status").write_text("Name:\tpython\n")
    before = os.umask(0o027)
    try:
        with monkeypatch.context() as patch:
            patch.delattr(os, "umask")
            assert environment.capture(Driver()).umask == 0o027
    finally:
        os.umask(before)


def test_a_variable_that_another_thread_removes_meanwhile_is_left_out(monkeypatch):
    monkeypatch.setenv("FIRST", "1")
    monkeypatch.setenv("SECOND", "2")
    read = type(os.environ).__getitem__

    def read_and_remove(self, name):
        if name == "FIRST":
            os.environ.pop("SECOND", None)
        return read(self, name)

    monkeypatch.setattr(type(os.environ), "__getitem__", read_and_remove)
    captured = environment.capture(Driver()).environment
    assert ("FIRST" in captured, "SECOND" in captured) == (True, False)
