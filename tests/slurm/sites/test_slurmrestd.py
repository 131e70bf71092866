import logging
import re
import socket
import time

import pytest
from docker_slurm import REST_URL, site_policy
from support import eventually, live_jobs, nodes, sh

from dask_slurmpool import JobRefusedError, SettingsError, SlurmCluster
from dask_slurmpool.model.sizes import Size
from dask_slurmpool.model.tunables import OWN_MEMORY
from dask_slurmpool.slurm import rest_client


def new_token(seconds=600):
    return sh("scontrol", "token", f"lifespan={seconds}")


def offered_versions():
    token = new_token().removeprefix("SLURM_JWT=")
    headers = "-H", f"X-SLURM-USER-TOKEN: {token}", "-H", "X-SLURM-USER-NAME: user"
    specification = sh("curl", "--silent", *headers, f"{REST_URL}/openapi/v3")
    return sorted({int(v) for v in re.findall(r"slurm\\?/v0\.0\.(\d+)\\?/ping", specification)})


def test_options_and_grants_are_right_in_every_version_that_is_offered(make, monkeypatch):
    versions = [version for version in offered_versions() if version in rest_client.VERSIONS]
    assert versions
    for version in versions:
        monkeypatch.setattr(rest_client, "VERSIONS", (99, version))
        cluster, _ = make(
            site=REST_URL,
            token=new_token,
            cores=3,
            processes=1,
            gpus=1,
            exclusive=False,
            queue="gpu",
            account="proj",
            walltime="1-02:30",
            job_extra_directives=[
                "--qos=low --comment='é, \"x\" $(id)' -w node03 -n 1 --threads-per-core=1",
                "--mail-type=END,FAIL --mail-user=user -D /tmp -e /dev/null",
            ],
        )
        assert f"/v0.0.{version}/job/submit" in cluster.job_script()
        cluster.scale(1)
        [node] = eventually(lambda cluster=cluster: cluster.ledger.nodes, what=cluster.get_logs)
        assert (node.name, node.capacity) == ("node03", Size(3, 2**30, 1))
        assert node.gpu_types == ("tesla",)
        shown = sh("squeue", "--noheader", "--states=R", "--format=%P|%a|%q|%l|%k")
        assert shown == 'gpu|proj|low|1-02:30:00|é, "x" $(id)'
        [held] = cluster.ledger.held
        assert held.walltime == 95400
        assert held.ends_at - time.monotonic() == pytest.approx(95400, abs=300)
        cluster.close()


def test_whole_nodes_come_with_all_their_memory_and_excluded_ones_do_not_come(make):
    cluster, _ = make(
        site=REST_URL,
        token=new_token,
        nodes_per_allocation=2,
        walltime="UNLIMITED",
        job_extra_directives=["--exclude=node[01-02]"],
    )
    cluster.scale(1)
    cluster.wait_for_workers(1, timeout=60)
    assert {node.name: node.capacity[:2] for node in cluster.ledger.nodes} == {
        "node03": (16, 32000 * 2**20 - OWN_MEMORY),
        "node07": (16, 24000 * 2**20 - OWN_MEMORY),
    }


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"queue": "nowhere"}, "(?i)partition"),
        ({"job_extra_directives": ["--comment=forbidden"]}, "Contact the help desk|site's filter"),
    ],
)
def test_a_refusal_comes_in_slurms_words(make, arguments, words):
    cluster, _ = make(site=REST_URL, token=new_token, **arguments)
    cluster.scale(1)
    with pytest.raises(JobRefusedError, match=words):
        cluster.wait_for_workers(1, timeout=60)


def test_a_site_that_refuses_mem_is_asked_without(make):
    with site_policy("no_mem"):
        cluster, _ = make(site=REST_URL, token=new_token, exclusive=True)
        cluster.scale(1)
        [node] = eventually(lambda: cluster.ledger.nodes, what=cluster.get_logs)
    assert node.capacity.memory == 16 * 500 * 2**20 - OWN_MEMORY


def test_a_function_is_asked_again_for_a_token_that_expires_and_none_is_shown(make, caplog):
    caplog.set_level(logging.DEBUG)
    given = []

    def token():
        given.append(rest_client.read_token(new_token(5)))
        return given[-1].secret

    cluster, _ = make(site=REST_URL, token=token)
    eventually(lambda: time.time() > given[0].expiry + 1)
    cluster.scale(1)
    cluster.wait_for_workers(1, timeout=60)
    shown = [caplog.text, cluster.job_script(), repr(cluster.ledger), *cluster.get_logs().values()]
    assert not [text for text in shown for token in given if token.secret in text]


def test_with_an_expired_token_jobs_still_end_and_no_wait_is_silent(make):
    tokens = [new_token(59)]  # so short that it is asked for before every call
    stale = new_token(1)
    cluster, client = make(site=REST_URL, token=lambda: tokens[-1], cores=16, processes=1)
    cluster.scale(1)
    cluster.wait_for_workers(1, timeout=50)
    eventually(lambda: time.time() > rest_client.read_token(stale).expiry)
    tokens.append(stale)
    cluster.scale(2)
    with pytest.raises(JobRefusedError, match=r"token expired.*SLURM_JWT"):
        cluster.wait_for_workers(2, timeout=60)
    assert client.submit(socket.gethostname).result() in nodes(cluster)
    cluster.scale(0)
    eventually(lambda: not live_jobs(), what=live_jobs)


def test_a_lent_job_is_used_and_never_cancelled(make, occupy):
    [lent] = occupy("node07")
    cluster, client = make(site=REST_URL, token=new_token, job_id=lent)
    cluster.scale(1)
    assert client.submit(lambda: socket.gethostname()).result(60) == "node07"
    cluster.close()
    assert [job.id for job in live_jobs()] == [lent]
    with pytest.raises(SettingsError, match="job_id=987654"):
        make(site=REST_URL, token=new_token, job_id=987654)


def test_a_forged_token_is_refused_when_the_cluster_is_made():
    forged = new_token()[:-6] + "abcdef"
    with pytest.raises(SettingsError, match="token") as caught:
        SlurmCluster(cores=1, memory="1GiB", site=REST_URL, token=forged)
    assert forged[-20:] not in str(caught.value)


@pytest.mark.parametrize(
    ("url", "words"),
    [("http://controller:6829", "did not answer"), (f"{REST_URL}/api", "offers no version")],
)
def test_a_wrong_url_is_refused_when_the_cluster_is_made(url, words):
    with pytest.raises(SettingsError, match=words):
        SlurmCluster(cores=1, memory="1GiB", site=url, token=new_token)


def test_a_submission_whose_answer_is_lost_is_found_by_name(make, monkeypatch):
    fetch, lost = rest_client.RestClient._fetch, []

    async def lose_first_answer(self, method, *rest):
        reply = await fetch(self, method, *rest)
        if method == "POST" and not lost:
            lost.append(reply)
            return 504, b"Gateway Timeout"
        return reply

    monkeypatch.setattr(rest_client.RestClient, "_fetch", lose_first_answer)
    cluster, _ = make(site=REST_URL, token=new_token)
    cluster.scale(1)
    cluster.wait_for_workers(1, timeout=60)
    assert [job.id for job in live_jobs()] == [str(rest_client.decode(lost[0][1])["job_id"])]
