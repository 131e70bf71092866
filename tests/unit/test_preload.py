"""The preload hides its own failures, so its steps are tested apart from it."""

import asyncio
import importlib.util
import inspect
import json
import sys
from unittest import mock

import psutil
import pytest

from dask_slurmpool.node import preload
from dask_slurmpool.node.keys import unpack
from dask_slurmpool.server import keys


@pytest.mark.parametrize("tls", [True, False])
def test_the_talk_works_and_leaves_no_thread_or_socket_to_be_forked(tls):
    security = unpack(keys.pack(keys.make_keys(), "worker") if tls else None)

    def held():
        process = psutil.Process()
        return {thread.id for thread in process.threads()} | set(process.net_connections("tcp"))

    before = held()
    asyncio.run(preload.talk(security))
    assert held() <= before


def test_the_routes_are_built_without_a_worker():
    assert any(
        rule.matcher.regex.match("/health") for rule in preload.routes().wildcard_router.rules
    )


def test_a_tracebacks_module_is_found_without_resolving_the_paths_of_all(monkeypatch):
    monkeypatch.setattr(inspect, "modulesbyfile", {})
    monkeypatch.setattr(inspect, "_filesbymodname", {})
    with pytest.raises(ValueError, match="Expecting value") as raised:
        json.loads("")
    preload.index_modules()
    with mock.patch("os.path.realpath", side_effect=AssertionError):
        assert inspect.getmodule(raised.tb.tb_next) is json


def test_indexing_modules_loads_no_lazy_one(monkeypatch, tmp_path):
    (file := tmp_path / "lazy.py").write_text(f"open({str(tmp_path / 'loaded')!r}, 'w').close()")
    spec = importlib.util.spec_from_file_location("lazy", file)
    monkeypatch.setitem(sys.modules, "lazy", module := importlib.util.module_from_spec(spec))
    importlib.util.LazyLoader(spec.loader).exec_module(module)
    preload.index_modules()
    assert inspect.modulesbyfile[str(file)] == "lazy"
    assert not (tmp_path / "loaded").exists()
