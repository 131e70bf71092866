"""A site's own subclass of SLURMCluster, and the commands of its job class."""

import dask.config
from support import eventually, live_jobs, sh

from dask_slurmpool import SLURMCluster

QUIET = {"dashboard_address": None}


def test_a_subclass_gets_its_own_section_and_commands(wrapper, folder, monkeypatch):
    submit = wrapper("submit", 'touch submitted; exec sbatch "$@"')
    cancel = wrapper("cancel", 'touch cancelled; exec scancel "$@"')
    monkeypatch.setattr(SLURMCluster.job_cls, "submit_command", f"{submit} --comment=site")

    class SiteJob(SLURMCluster.job_cls):
        config_name = "site"
        cancel_command = str(cancel)

    class SiteCluster(SLURMCluster):
        job_cls = SiteJob

    section = {"cores": 1, "memory": "1GiB", "account": "limited", "queue": "short"}
    with (
        dask.config.set({"jobqueue.site": {**section, "walltime": "00:05:00"}}),
        SiteCluster(1, None, scheduler_options=QUIET) as cluster,
    ):
        cluster.wait_for_workers(1, timeout=60)
        assert sh("squeue", "--noheader", "--format=%a %P %k") == "limited short site"
    eventually(lambda: not live_jobs(), what=live_jobs)
    assert (folder / "submitted").exists() and (folder / "cancelled").exists()
