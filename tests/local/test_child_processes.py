"""`Client(address)` in the driver's child processes, whether or not they have this package."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import dask.config
import pytest
from distributed import LocalCluster

import dask_slurmpool_hook as hook

CHECKOUT = Path(__file__).parents[2]
USERS_VARIABLE = "DASK_DISTRIBUTED__CLIENT__SECURITY_LOADER"
CONNECT = "import sys, distributed; print(distributed.Client(sys.argv[1], timeout=9).status)"
LOADER = f"import dask, distributed; print(dask.config.get({hook.SETTING!r}))"
# Hides the package and its entry point, as if this were another Python.
WITHOUT_PACKAGE = """
import sys, importlib.metadata as m
sys.modules.update(dask_slurmpool=None, dask_slurmpool_hook=None)
m.entry_points = lambda **_: m.EntryPoints()
try:
    import importlib_metadata
    importlib_metadata.entry_points = m.entry_points
except ImportError:
    pass
"""


@pytest.fixture
def child(tmp_path):
    """Runs a program in a Python that has the entry points of pyproject.toml."""
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    points = project["entry-points"]["dask.sizeof"]
    (metadata := tmp_path / "dask_slurmpool-0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: dask-slurmpool\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(f"[dask.sizeof]\nslurmpool = {points['slurmpool']}")
    (tmp_path / "own.py").write_text("def load(info): print('own loader')")

    def child(program, *arguments, **variables):
        env = {**os.environ, "PYTHONPATH": f"{tmp_path}{os.pathsep}{CHECKOUT}", **variables}
        argv = [sys.executable, "-c", program, *arguments]
        return subprocess.check_output(argv, env=env, cwd=tmp_path, text=True).strip()

    return child


@pytest.fixture
def plain_address():
    with LocalCluster(
        n_workers=0,
        processes=False,
        protocol="tcp",
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
    ) as cluster:
        yield cluster.scheduler_address


def test_dask_runs_the_hook_on_import_and_it_loads_nothing_else(child):
    program = f"{LOADER}; import sys; print('dask_slurmpool' in sys.modules)"
    assert child(program, **{hook.MARKER: "1"}).split() == [hook.LOADER, "False"]
    assert child(f"import dask_slurmpool_hook; {LOADER}") == "None"


def test_a_child_that_imports_only_distributed_connects_to_the_pool(make, child):
    cluster, _ = make(site="local")
    assert child(CONNECT, cluster.scheduler_address) == "running"


def test_importing_the_package_is_enough_where_it_has_no_entry_point(make, child):
    cluster, _ = make(site="local")
    program = f"{WITHOUT_PACKAGE}del sys.modules['dask_slurmpool'], sys.modules[{hook.__name__!r}]"
    program += f"\nimport dask_slurmpool; {CONNECT}"
    assert child(program, cluster.scheduler_address) == "running"


def test_a_child_without_the_package_connects_to_other_clusters(make, child, plain_address):
    make(site="local")
    assert child(WITHOUT_PACKAGE + CONNECT, plain_address) == "running"


def test_a_childs_own_loader_still_serves_other_clusters(make, child, plain_address):
    make(site="local")
    output = child(CONNECT, plain_address, **{USERS_VARIABLE: "own.load"})
    assert output.splitlines() == ["own loader", "running"]


def test_workers_do_not_get_the_marker_and_closing_restores_everything(make):
    with dask.config.set({hook.SETTING: "logging.debug"}):
        before = dict(os.environ)
        first, client = make(site="local", n_workers=1)
        second, _ = make(site="local")
        assert client.submit(os.getenv, hook.MARKER).result() is None
        second.close()
        assert os.environ.keys() - before.keys() == {hook.MARKER}
        client.close()
        first.close()
        assert (dict(os.environ), dask.config.get(hook.SETTING)) == (before, "logging.debug")


def test_a_child_that_closes_its_own_pool_can_still_reach_its_parents(make, child):
    cluster, _ = make(site="local")
    program = (
        "from dask_slurmpool import SlurmCluster; options = {'dashboard_address': None}\n"
        "SlurmCluster(site='local', cores=1, memory='1GB', scheduler_options=options).close()\n"
    )
    assert child(program + CONNECT, cluster.scheduler_address) == "running"


def test_a_worker_command_whose_python_lacks_the_package_gets_no_loader(make, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['dask_slurmpool'] = None")
    _, client = make(
        site="local",
        n_workers=1,
        worker_command="distributed.cli.dask_worker --no-dashboard",
        env={"PYTHONPATH": str(tmp_path)},
    )
    assert client.submit(lambda: dask.config.get(hook.SETTING)).result() is None
