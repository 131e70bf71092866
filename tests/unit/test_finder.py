"""The agent's finder imports exactly what Python's own would."""

import importlib
import importlib.util
import os
import py_compile
import sys
import threading
import zipfile
from importlib import machinery

import pytest

from dask_slurmpool.node import finder

FILES = """
    first/plain.py second/plain.py second/later.py
    first/package/__init__.py first/package/part.py first/package/deep/__init__.py first/package.py
    first/spread/one.py second/spread/two.py
    first/folder/data.txt first/folder.py first/bare second/bare.py first/hidden/x second/hidden.py
    first/native.so first/native.py first/old.pyc first/Upper.py
"""
NAMES = """
    plain later package package.part package.deep package.none spread spread.one spread.two
    folder bare hidden native old upper zipped nowhere
"""


@pytest.fixture(autouse=True, params=["installed, slow", "installed, quick", "the user's, slow"])
def root(request, tmp_path, monkeypatch):
    tmp_path /= "site-packages" if "installed" in request.param else "project"
    monkeypatch.setattr(finder, "_SLOW_SECONDS", -1 if "slow" in request.param else 60)
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    for name in FILES.split():
        (file := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text("value = 1\n")
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.writestr("zipped.py", "")
    for entry in ("all.zip", "second/", "missing", "first"):
        monkeypatch.syspath_prepend(f"{tmp_path}/{entry}")
    before = set(sys.modules)
    yield tmp_path
    forget(sys.modules.keys() - before)


def forget(names):
    for name in names:
        sys.modules.pop(name, None)


def found(name):
    spec = importlib.util.find_spec(name)
    return spec and (spec.origin, type(spec.loader), list(spec.submodule_search_locations or ()))


def test_every_layout_is_found_as_python_finds_it():
    with finder.few_calls(NAMES.split()):
        ours = {name: found(name) for name in NAMES.split()}
        assert isinstance(sys.path_importer_cache[sys.path[0]], finder._Finder)
    forget(NAMES.split())
    assert ours == {name: found(name) for name in NAMES.split()}


def test_compiled_code_that_is_out_of_date_does_not_run(root):
    source = root / "first/package/part.py"
    py_compile.compile(source)
    source.write_text("value = 2\n")
    os.utime(source, (0, 0))
    with finder.few_calls(["package", "package.part"]):
        assert importlib.import_module("package.part").value == 2


def test_an_expected_module_that_nothing_imports_does_not_run(root):
    (root / "first/package/part.py").write_text("raise SystemExit")
    with finder.few_calls(["package.part", "package.deep"]):
        assert importlib.import_module("package.deep").value == 1
    assert "package.part" not in sys.modules


@pytest.mark.parametrize("root", ["the user's, slow"], indirect=True)
@pytest.mark.parametrize("name", ["made", "package.made", "later", "new.made"])
def test_a_module_that_the_users_code_has_just_written_is_found(root, name):
    with finder.few_calls([name]):
        assert importlib.import_module("package.part").value == 1
        (file := root / "first" / f"{name.replace('.', '/')}.py").parent.mkdir(exist_ok=True)
        file.write_text("value = 3")
        for folder in (root / "first", file.parent):
            os.utime(folder, (0, 0))  # Python goes by a clock that may not have ticked yet
        assert importlib.import_module(name).value == 3


@pytest.mark.parametrize("root", ["the user's, slow"], indirect=True)
def test_a_dangling_link_is_passed_over(root):
    (root / "first/later.py").symlink_to("nowhere")
    with finder.few_calls(["later"]):
        assert importlib.import_module("later").__file__ == str(root / "second/later.py")


def test_an_import_may_replace_the_hooks():
    hooks = list(sys.path_hooks)
    with finder.few_calls([]):
        sys.path_hooks = list(hooks)
    assert sys.path_hooks == hooks


def test_another_hook_for_folders_is_not_bypassed(monkeypatch):
    class Loader(machinery.SourceFileLoader):
        pass

    hook = machinery.FileFinder.path_hook((Loader, [".py"]))
    monkeypatch.setattr(sys, "path_hooks", [sys.path_hooks[0], hook, *sys.path_hooks[1:]])
    monkeypatch.setattr(sys, "path_importer_cache", {})
    with finder.few_calls(["plain"]):
        assert type(importlib.import_module("plain").__loader__) is Loader


def test_nothing_of_it_is_left_for_workers(root):
    py_compile.compile(root / "first/package/part.py")
    before = threading.enumerate(), list(sys.path_hooks), list(sys.meta_path)
    with finder.few_calls(["package.part"]):
        module = importlib.import_module("package.part")
    assert (threading.enumerate(), sys.path_hooks, sys.meta_path) == before
    assert not any(isinstance(one, finder._Finder) for one in sys.path_importer_cache.values())
    assert module.__loader__ == machinery.SourceFileLoader("package.part", module.__file__)
