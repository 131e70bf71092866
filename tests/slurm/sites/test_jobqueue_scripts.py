"""The ways in which dask-jobqueue's manual uses its SLURMCluster, and each of its arguments."""

import os
import sys
from pathlib import Path

import dask
import pytest
import yaml
from distributed import Client, get_worker
from support import IMAGES, eventually, live_jobs, running, sh, told

from dask_slurmpool import SLURMCluster

pytestmark = pytest.mark.filterwarnings("ignore:Port 8787 is already in use")


def job_shows(fields):
    return sh("squeue", "--noheader", "--states=R", f"--format={fields}")


def shapes(client):
    workers = client.run(lambda dask_worker: (dask_worker.state.nthreads, limit(dask_worker)))
    return sorted(workers.values())


def limit(worker):
    return worker.memory_manager.memory_limit


def test_a_job_is_a_group_of_processes_on_the_named_account_and_queue():
    with pytest.warns(FutureWarning, match="project has been renamed"):
        cluster = SLURMCluster(
            cores=8, processes=4, memory="16GB", project="proj", walltime="01:00:00", queue="whole"
        )
    with cluster, Client(cluster) as client:
        cluster.scale(jobs=1)
        client.wait_for_workers(4, timeout=90)
        assert shapes(client) == [(2, 4 * 10**9)] * 4
        assert job_shows("%a|%P|%l") == "proj|whole|1:00:00"
        for arguments, workers in [({"cores": 9}, 8), ({"memory": "16 GB"}, 4), ({"n": 3}, 3)]:
            cluster.scale(**arguments)
            eventually(lambda workers=workers: len(running(cluster)) == workers, 60)
        assert len(live_jobs()) == 1


def test_a_prologue_sets_variables_and_a_quoted_qos_loses_its_quotes():
    with (
        SLURMCluster(
            cores=2,
            processes=1,
            memory="2GB",
            job_script_prologue=['export LANGUAGE="en_US.utf8"', "cd /tmp"],
            job_extra_directives=['--qos="low"'],
            n_workers=1,
        ) as cluster,
        Client(cluster) as client,
    ):
        seen = client.submit(lambda: (os.environ["LANGUAGE"], str(Path.cwd()))).result(60)
        assert seen == ("en_US.utf8", "/tmp")
        assert job_shows("%q") == "low"


def test_resources_from_worker_extra_args_route_delayed_steps():
    extra = ["--resources ssdGB=200,GPU=2"]
    with SLURMCluster(memory="8g", processes=1, cores=2, worker_extra_args=extra) as cluster:
        cluster.scale(2)
        with Client(cluster) as client:
            first = [dask.delayed(abs)(-i) for i in range(4)]
            second = [dask.delayed(str)(value) for value in first]
            futures = client.compute(second, resources={"GPU": 1, "ssdGB": 100})
            assert client.gather(futures) == ["0", "1", "2", "3"]
            offered = client.submit(lambda: get_worker().state.total_resources).result()
            assert offered == {"GPU": 2, "ssdGB": 200, "default": 2}


def test_an_adaptive_cluster_with_worker_lifetimes_and_skipped_directives():
    with SLURMCluster(
        walltime="01:00:00",
        cores=4,
        memory="4gb",
        job_directives_skip=["--mem", "another-string"],
        worker_extra_args=["--lifetime", "55m", "--lifetime-stagger", "4m"],
    ) as cluster:
        cluster.adapt(minimum_jobs=0, maximum_cores=4, maximum_memory="1 TB")
        with Client(cluster) as client:
            assert client.submit(lambda: get_worker().lifetime).result(60) == pytest.approx(
                55 * 60, abs=4 * 60
            )
        assert "--mem" not in cluster.job_header
        assert told(cluster, "could not ask for memory, and has only 1 core, 500.00 MiB")


def test_a_sites_jobqueue_yaml_is_all_that_is_needed():
    text = """
    jobqueue:
      slurm:
        name: dask-worker
        cores: 4
        memory: '3 GB'
        processes: 1
        interface: ib0
        death-timeout: 60
        local-directory: /tmp/$USER/$SLURM_JOB_ID
        queue: gpu
        account: proj
        walltime: '00:30:00'
        job-mem: 4GB
        job-extra-directives: {-w node03}
    """
    with dask.config.set(dask.config.merge(dask.config.config, yaml.safe_load(text))):
        cluster = SLURMCluster()
    with cluster, Client(cluster) as client:
        cluster.scale(1)
        scratch = client.submit(lambda: get_worker().local_directory).result(60)
        assert scratch.startswith(f"/tmp/user/{live_jobs()[0].id}/")
        assert shapes(client) == [(4, 3 * 10**9)]
        assert cluster.ledger.nodes[0].booked[:2] == (4, 4 * 2**30)
        assert job_shows("%P|%N|%l") == "gpu|node03|30:00"


def test_job_cpu_job_mem_and_gres_are_what_part_of_a_node_is_asked_for(make):
    cluster, client = make(
        cores=2,
        processes=2,
        memory="2GiB",
        job_cpu=6,
        job_mem="3G",
        job_extra_directives=["--gres=gpu:tesla:2"],
        exclusive=False,
    )
    cluster.scale(jobs=1)
    cluster.wait_for_workers(2, timeout=60)
    assert job_shows("%C|%m") == "6|3328M"
    assert [worker.size for worker in cluster.ledger.workers] == [(3, 1536 * 2**20, 1)] * 2
    assert shapes(client) == [(1, 2**30)] * 2
    assert sorted(client.run(os.getenv, "CUDA_VISIBLE_DEVICES").values()) == ["0", "1"]


def test_python_may_be_a_command_that_enters_a_container(make, folder):
    cluster, client = make(
        python=f"apptainer exec {IMAGES}/worker.sif python",
        security=False,
        nanny=False,
        log_directory=folder / "logs",
        shebang="#!/usr/bin/env bash",
    )
    cluster.scale(1)
    prefix, nanny = client.submit(lambda: (sys.prefix, get_worker().nanny)).result(60)
    assert (prefix, nanny) == ("/opt/python", None)
    assert cluster.scheduler_address.startswith("tcp://")
    eventually(lambda: any("Start worker" in f.read_text() for f in folder.glob("logs/**/*.*")))


def test_worker_command_is_run_as_given(make, folder, monkeypatch):
    (folder / "own_worker.py").write_text(
        "import os, runpy, sys\n"
        "os.environ['OWN'] = sys.argv.pop(sys.argv.index('--own') + 1)\n"
        "sys.argv.remove('--own')\n"
        "runpy.run_module('distributed.cli.dask_worker', run_name='__main__', alter_sys=True)\n"
    )
    monkeypatch.chdir(folder)
    cluster, client = make(worker_command="own_worker", worker_extra_args=["--own 'a b'"])
    cluster.scale(1)
    cluster.wait_for_workers(1, timeout=90)
    assert client.submit(os.getenv, "OWN").result() == "a b"
