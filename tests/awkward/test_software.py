"""Pythons that do not simply start. Every ssh login here goes through tcsh."""

import os
import subprocess
import sys
import textwrap

import pytest
from docker_slurm import MODULE_LIBRARIES, MODULE_PYTHON, REST_URL, as_root
from support import IMAGES


def run_driver(**arguments):
    """What a task finds as its Python and its login shell, from a driver after `module load`."""
    source = f"""
        import os, pwd, sys
        from dask_slurmpool import SlurmCluster

        options = {{"dashboard_address": None}}
        with SlurmCluster(cores=1, memory="1GiB", scheduler_options=options, **{arguments}) as pool:
            with pool.get_client() as client:
                pool.scale(1)
                pool.wait_for_workers(1, timeout=60)
                task = client.submit(lambda: (sys.executable, pwd.getpwuid(os.getuid()).pw_shell))
                print(*task.result())
    """
    done = subprocess.run(
        [MODULE_PYTHON, "-c", textwrap.dedent(source)],
        env=os.environ | {"LD_LIBRARY_PATH": MODULE_LIBRARIES, "PATH": "/usr/local/bin:/usr/bin"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@pytest.mark.parametrize(
    "arguments",
    [
        {"launcher": "ssh"},
        {"launcher": "srun", "submit": "sbatch"},
        pytest.param({"site": REST_URL}, marks=pytest.mark.long),
        pytest.param({"site": "ssh://login"}, marks=pytest.mark.long),
    ],
    ids=str,
)
def test_a_python_that_needs_ld_library_path(jwt, arguments):
    assert subprocess.run([MODULE_PYTHON, "-V"], capture_output=True).returncode == 127
    assert run_driver(**arguments) == [MODULE_PYTHON, "/bin/tcsh"]


def test_an_image_on_a_node_that_cannot_run_the_drivers_python():
    # Bytes 18 and 19 of an ELF file name its architecture. Nothing emulates this one.
    foreign = rf"printf '\376\376' | dd of={MODULE_PYTHON} bs=1 seek=18 conv=notrunc"
    system = f"ln -s {sys.executable} /usr/bin/python3"
    as_root("node03", f"cp {MODULE_PYTHON} /root/python")
    try:
        as_root("node03", f"{foreign} && {system}")
        found = run_driver(image=f"{IMAGES}/worker.sif", job_extra_directives=["-w node03"])
    finally:
        as_root("node03", f"mv /root/python {MODULE_PYTHON}; rm /usr/bin/python3")
    assert found[0] == "/opt/python/bin/python3"
