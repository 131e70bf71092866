"""A real libgomp, told to bind its threads."""

import os
import shutil
import subprocess
import sys

import pytest
from support import start_driver

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("gcc") or len(os.sched_getaffinity(0)) < 2,
    reason="needs Linux, gcc and two CPUs",
)
LIBRARY = """
#define _GNU_SOURCE
#include <sched.h>
void allowed(char *cpus) {
    #pragma omp parallel num_threads(2)
    {
        cpu_set_t mask;
        sched_getaffinity(0, sizeof mask, &mask);
        for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) if (CPU_ISSET(cpu, &mask)) cpus[cpu] = 1;
    }
}
"""
MODULE = """
import ctypes, pathlib
library = ctypes.CDLL(str(pathlib.Path(__file__).with_name("libthreads.so")))

def cpus_of_threads():
    library.allowed(cpus := ctypes.create_string_buffer(1024))
    return [cpu for cpu, allowed in enumerate(cpus.raw) if allowed]
"""


@pytest.mark.parametrize("in_driver", ["", "import threads"], ids=["agent", "driver too"])
@pytest.mark.parametrize("name", ["OMP_PROC_BIND=spread", "OMP_PLACES=threads"])
def test_each_worker_and_its_openmp_threads_have_their_own_cpus(tmp_path, name, in_driver):
    compile_ = ["gcc", "-fopenmp", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libthreads.so"]
    subprocess.run(compile_, input=LIBRARY, text=True, check=True)
    (tmp_path / "threads.py").write_text(MODULE)
    name, value = name.split("=")
    source = f"""
        import os
        from dask_slurmpool import SlurmCluster
        {in_driver}

        def look():
            import threads
            return threads.cpus_of_threads(), os.environ["{name}"]

        with SlurmCluster(
            site="local", cores=1, memory="512MiB", imports=["threads"],
            scheduler_options={{"dashboard_address": None}},
        ) as cluster, cluster.get_client() as client:
            cluster.scale(2)
            cluster.wait_for_workers(2, timeout=60)
            workers = client.scheduler_info()["workers"]
            tasks = [client.submit(look, workers=worker, pure=False) for worker in workers]
            (one, told), (other, _) = client.gather(tasks)
            print(len(set(one) & set(other)), told)
    """
    path = os.pathsep.join([str(tmp_path), *sys.path])
    with start_driver(source, env=os.environ | {name: value, "PYTHONPATH": path}) as driver:
        assert driver.first_line == f"0 {value}"
