"""The layout that docs/architecture.md describes, and the check of Dask's private parts."""

import ast
import importlib.util
from pathlib import Path

import distributed.nanny
import pytest
from distributed import Scheduler
from distributed.scheduler import TaskState

import dask_slurmpool
from dask_slurmpool import SlurmCluster, SlurmPoolError
from dask_slurmpool.dask_internals.check import PARTS

ROOT = Path(dask_slurmpool.__file__).parent
ORDER = (
    "node errors limits model debug tasks planning jobqueue settings shell slurm launch "
    "dask_internals server client ui cluster cli __init__ __main__"
)
TREES = {file.relative_to(ROOT): ast.parse(file.read_text()) for file in ROOT.rglob("*.py")}


def imports(file):
    """The modules of this package that a file imports, each as a list of names."""
    package = ".".join([ROOT.name, *file.parts[:-1]])
    for node in ast.walk(TREES[file]):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from ([*base.split(".")[1:], alias.name] for alias in node.names)


def part(file):
    return file.parts[0].removesuffix(".py")


def test_each_part_imports_only_from_those_before_it():
    rank = ORDER.split().index
    wrong = [(f, name) for f in TREES for name in imports(f) if rank(name[0]) > rank(part(f))]
    assert not wrong


def test_the_interfaces_use_the_server_only_through_its_api():
    files = [file for file in TREES if part(file) in ("client", "ui", "cluster", "cli")]
    used = {name[1] for file in files for name in imports(file) if name[0] == "server"}
    assert used == {"server", "trial", "keys"}


def test_every_class_says_what_it_is_for():
    nodes = ((file, node) for file, tree in TREES.items() for node in ast.walk(tree))
    classes = [(file, node) for file, node in nodes if isinstance(node, ast.ClassDef)]
    assert not [(str(file), node.name) for file, node in classes if not ast.get_docstring(node)]


def test_each_attribute_of_the_scheduler_that_is_used_is_checked_at_start_up():
    used = {
        node.attr
        for file, tree in TREES.items()
        for node in ast.walk(tree)
        if part(file) == "dask_internals"
        and isinstance(node, ast.Attribute)
        and ast.unparse(node.value) in ("scheduler", "self._scheduler")
    }
    assert used - {"add_plugin"} <= set(PARTS["distributed.scheduler:Scheduler"].split())


def test_a_private_part_that_has_gone_is_named_before_anything_starts(monkeypatch):
    monkeypatch.delattr(Scheduler, "gather_on_worker")
    monkeypatch.delattr(TaskState, "get_nbytes")
    monkeypatch.delattr(distributed.nanny, "WorkerProcess")
    names = r"Scheduler\.gather_on_worker, .*TaskState\.get_nbytes, .*\.WorkerProcess\. "
    with pytest.raises(SlurmPoolError, match=names):
        SlurmCluster(site="local", cores=1, memory="1GiB")
