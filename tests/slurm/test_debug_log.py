"""The debug log follows each call, reply and decision, and can go into a bug report."""

import logging
import re

import pytest
from docker_slurm import REST_URL
from support import eventually, live_jobs, sh


@pytest.fixture
def log(tmp_path):
    logger, handler = logging.getLogger("dask_slurmpool"), logging.FileHandler(tmp_path / "log")
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    yield tmp_path / "log"
    logger.setLevel(logging.NOTSET)
    logger.removeHandler(handler)
    handler.close()


@pytest.mark.parametrize(
    ("settings", "calls"),
    [
        ({"launcher": "srun"}, ["Starting: salloc", "Granted job allocation", "Starting: srun"]),
        (
            {"job_extra_directives": ["--export=ALL,DIRECTIVE=hunter2"], "submit": "sbatch"},
            [": sbatch --parsable", ": scontrol --details show job", "CPU_IDs=", ": scancel"],
        ),
        ({"site": REST_URL}, ["Request: POST job/submit", "Reply to POST job/submit: 200"]),
    ],
    ids=["salloc", "sbatch", "slurmrestd"],
)
def test_it_has_the_whole_story_and_no_secret(make, log, monkeypatch, settings, calls):
    token = sh("scontrol", "token").removeprefix("SLURM_JWT=")
    monkeypatch.setenv("SLURM_JWT", token)
    monkeypatch.setenv("INHERITED", "hunter2")
    cluster, client = make(n_workers=1, env={"GIVEN": "hunter2"}, **settings)
    assert client.submit(abs, -1).result() == 1
    cluster.scale(0)
    eventually(lambda: not live_jobs())
    cluster.close()
    story = "Action: SubmitJob", ": Running(", "Action: StartWorkers", "Event: WorkerJoined"
    for words in (*calls, *story, "Action: Release"):
        assert words in log.read_text()
    for secret in ("hunter2", token[-20:], cluster.security.tls_worker_key.splitlines()[2]):
        assert secret not in log.read_text()
    assert not re.search("lease-[0-9a-f]{8}", log.read_text())
