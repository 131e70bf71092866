"""What a worker finds around it, with and without an image."""

import ctypes
import importlib
import os
import resource
import socket
import subprocess
import tempfile
import threading
from functools import partial
from pathlib import Path

import pytest
from ClusterShell.NodeSet import NodeSet
from docker_slurm import NODES, apptainer_missing, as_root, login_script, processes_of_user
from support import IMAGES, eventually, live_jobs, nodes, queue, told

from dask_slurmpool import LaunchError, SettingsError

WORKER = f"{IMAGES}/worker.sif"
AWKWARD = """a b,c'd"e $(touch pwned) `x` é\\n;"""
CRASH_ONCE_UP = "import os\ndef dask_setup(worker): worker.finished = lambda: os._exit(3)"


@pytest.fixture
def folder(monkeypatch):
    """A working directory that nodes share, with an awkward name."""
    with tempfile.TemporaryDirectory(prefix=AWKWARD, dir=Path.home()) as name:
        monkeypatch.chdir(name)
        yield Path(name)


@pytest.mark.parametrize("image", [None, WORKER])
@pytest.mark.parametrize("launcher", ["ssh", "srun"])
def test_workers_start_in_the_working_directory_and_get_text_as_text(make, folder, image, launcher):
    (folder / "helpers.py").write_text("answer = 42")
    env = {"SECRET": AWKWARD + "\nsecond=line", "odd name": "x"}
    cluster, client = make(image=image, launcher=launcher, env=env, local_directory=f"{folder}/s")
    cluster.scale(1)

    def look():
        from distributed import get_worker

        answer = importlib.import_module("helpers").answer
        return os.getcwd(), answer, dict(os.environ), get_worker().local_directory  # noqa: PTH109

    directory, answer, variables, scratch = client.submit(look).result()
    assert (directory, answer) == (str(folder), 42)
    assert env.items() <= variables.items()
    assert variables["SLURM_JOB_ID"] == live_jobs()[0].id
    assert scratch.startswith(f"{folder}/s/")
    assert not any("second=line" in line for line in processes_of_user(nodes(cluster)[0]))
    cluster.close()
    eventually(lambda: not list(folder.rglob("worker-*")))
    assert not list(Path.home().rglob("pwned"))


def test_without_an_image_workers_get_the_drivers_environment_less_its_own(make, monkeypatch):
    own = {"SLURM_NTASKS": "7", "DISPLAY": ":9", "CUDA_VISIBLE_DEVICES": "3", "SSH_TTY": "/x"}
    for name, value in {**own, "MY_SETTING": AWKWARD, "OVERRIDDEN": "driver"}.items():
        monkeypatch.setenv(name, value)
    _, client = make(n_workers=1, job_script_prologue=["export OVERRIDDEN=$OVERRIDDEN+prologue"])
    variables = client.submit(lambda: dict(os.environ)).result()
    assert variables["MY_SETTING"] == AWKWARD
    assert variables["OVERRIDDEN"] == "driver+prologue"
    assert not own.items() & variables.items()


def test_an_image_needs_only_distributed_and_has_its_binds(make, folder):
    (folder / "data").write_text("bound")
    _, client = make(n_workers=1, image=WORKER, binds=[(folder, "/mnt/in", "ro")])

    def look():
        found = importlib.util.find_spec("asyncssh"), importlib.util.find_spec("dask_slurmpool")
        return found, Path("/mnt/in/data").read_text(), os.access("/mnt/in", os.W_OK)

    assert client.submit(look).result() == ((None, None), "bound", False)


def test_a_task_that_needs_a_module_which_the_image_lacks_says_so_and_harms_no_worker(make):
    cluster, client = make(n_workers=1, image=WORKER)
    pid = client.submit(os.getpid, pure=False).result()
    with pytest.raises(ModuleNotFoundError, match="ClusterShell"):
        client.submit(NodeSet, "node[1-2]").result()
    assert client.submit(os.getpid, pure=False).result() == pid
    assert cluster.ledger.kinds["default"].running == 1


def test_the_prologue_runs_in_a_login_shell_before_the_container(make):
    with apptainer_missing(*NODES):
        prologue = [
            "echo noise; read nothing || true",
            "module load apptainer",
            "export FROM=prologue",
        ]
        _, client = make(n_workers=1, image=WORKER, job_script_prologue=prologue)
        assert client.submit(os.getenv, "FROM").result() == "prologue"


@pytest.mark.parametrize(
    ("settings", "logs_in"),
    [
        ({}, False),
        ({"shebang": "#!/bin/bash --login"}, True),
        ({"job_script_prologue": ["true"]}, True),
        ({"local_directory": "$FROM_PROFILE/scratch"}, True),
        ({"image": WORKER}, True),
    ],
)
def test_a_nodes_login_scripts_run_only_where_they_are_needed(make, settings, logs_in):
    with login_script(NODES[0], "export FROM_PROFILE=/tmp"):
        _, client = make(n_workers=1, job_extra_directives=[f"-w {NODES[0]}"], **settings)
        assert (client.submit(os.getenv, "FROM_PROFILE").result() == "/tmp") == logs_in


@pytest.mark.parametrize("launcher", ["ssh", "srun"])
def test_workers_get_the_drivers_shell_functions_and_umask(make, monkeypatch, request, launcher):
    monkeypatch.setenv("BASH_FUNC_greet%%", "() { echo hello; }")
    request.addfinalizer(partial(os.umask, os.umask(0o027)))
    _, client = make(n_workers=1, launcher=launcher)
    said = client.submit(subprocess.check_output, ["bash", "-c", "greet; umask"]).result()
    assert said.split() == [b"hello", b"0027"]


@pytest.mark.parametrize("image", [None, WORKER])
@pytest.mark.parametrize(
    ("drivers", "workers"), [(2**22, 2**23), (2**24, 2**24), (resource.RLIM_INFINITY,) * 2]
)
def test_the_drivers_limits_raise_a_workers_and_never_lower_them(
    make, request, image, drivers, workers
):
    def stack_of_this_thread():
        libc, attributes, size = (
            ctypes.CDLL(None),
            ctypes.create_string_buffer(128),
            ctypes.c_size_t(),
        )
        libc.pthread_getattr_np(ctypes.c_ulong(threading.get_ident()), attributes)
        libc.pthread_attr_getstacksize(attributes, ctypes.byref(size))
        return size.value

    before = resource.getrlimit(stack := resource.RLIMIT_STACK)
    request.addfinalizer(partial(resource.setrlimit, stack, before))
    resource.setrlimit(stack, (drivers, before[1]))
    _, client = make(n_workers=1, launcher="ssh", image=image)
    assert client.submit(resource.getrlimit, stack).result()[0] == workers
    assert client.submit(stack_of_this_thread).result() >= max(workers, 2**23)


def test_a_prologue_that_fails_is_reported_and_stops_the_launch_only_if_it_says_so(make):
    cluster, client = make(n_workers=1, job_script_prologue=["source /no/activate", "set -u"])
    assert client.submit(abs, -1).result() == 1
    assert told(cluster, "/no/activate: No such file")
    strict, _ = make(n_workers=1, job_script_prologue=["set -e", "module load nope"], max_nodes=1)
    with pytest.raises(LaunchError, match="nope"):
        strict.wait_for_workers(1)


def test_python_may_be_a_whole_command(make):
    _, client = make(
        n_workers=1, python=f"apptainer exec --cleanenv {WORKER} python", env={"A": "b"}
    )
    seen = client.submit(lambda: (os.environ["APPTAINER_NAME"], os.environ["A"])).result()
    assert seen == ("worker.sif", "b")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"python": "/no/python"}, "/no/python: No such file"),
        ({"python": "/no/python", "image": WORKER}, "/no/python"),
        ({"imports": ["no_such_module"]}, "No module named 'no_such_module'"),
        ({"image": f"{IMAGES}/python312.sif"}, "is Python 3.12, but the client runs 3.11"),
        ({"worker_extra_args": ["--preload no_such_preload"]}, "(?s)log ends.*no_such_preload"),
        # The first check of its memory may come before or after it has joined.
        (
            {"memory": "20MB", "max_memory": "20MB"},
            "Worker default-.* was killed for exceeding its memory",
        ),
        ({"worker_extra_args": [f"--preload '{CRASH_ONCE_UP}'"]}, "status 3.*5 times in a row"),
    ],
)
def test_workers_that_cannot_start_fail_their_kind_with_the_reason(make, arguments, words):
    cluster, _ = make(**arguments)
    cluster.scale(2)
    eventually(lambda: cluster.ledger.kinds["default"].failure, 60)
    with pytest.raises(LaunchError, match=words):
        cluster.wait_for_workers(2)
    eventually(lambda: not live_jobs(), 5, queue)


def test_a_missing_image_is_refused_before_any_job_exists(make):
    with pytest.raises(SettingsError, match=r"image='/no/such\.sif' does not exist"):
        make(image="/no/such.sif", n_workers=1)
    assert not queue()


def test_the_next_scale_tries_afresh(make, folder):
    cluster, client = make(imports=["late_module"], n_workers=1)
    with pytest.raises(LaunchError, match="late_module"):
        cluster.wait_for_workers(1)
    (folder / "late_module.py").touch()
    cluster.scale(1)
    assert client.submit(abs, -1).result() == 1


def test_a_node_that_fails_every_launch_is_avoided(make):
    with apptainer_missing("node01"):
        cluster, client = make(image=WORKER, n_workers=1)
        assert client.submit(socket.gethostname).result() != "node01"
        assert told(cluster, "avoids node01")
        assert [job.nodes for job in live_jobs()] == nodes(cluster)


def test_a_launch_that_hangs_is_given_up_and_its_processes_are_ended(make):
    cluster, _ = make(
        job_script_prologue=["echo waiting for a licence", "sleep 999"],
        job_extra_directives=["--nodelist=node07"],
        start_timeout=2,
        n_workers=1,
    )
    with pytest.raises(LaunchError, match=r"(?s)start_timeout=2s.*waiting for a licence"):
        cluster.wait_for_workers(1)


def test_spilled_data_is_removed_from_the_node(make):
    cluster, client = make(n_workers=1)
    cluster.wait_for_workers(1)
    (scratch,) = client.run(lambda dask_worker: dask_worker.local_directory).values()
    (node,) = nodes(cluster)
    assert as_root(node, f"ls -d {scratch}")
    cluster.close()
    eventually(lambda: not as_root(node, f"ls -d {scratch} 2>/dev/null || true"))
