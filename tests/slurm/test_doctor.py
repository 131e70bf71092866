import re
import signal
import socket
import subprocess
from typing import NamedTuple

import pytest
import yaml
from docker_slurm import NODES, apptainer_missing, site_policy, ssh_refused
from support import IMAGES, live_jobs, sh

CHECKS = ["submission", "route", "ssh", "srun", "apptainer", "image", "worker"]


class Report(NamedTuple):
    status: int
    verdicts: list[tuple[str, str]]
    text: str
    settings: dict | None

    @property
    def faults(self):
        return [check for verdict, check in self.verdicts if verdict == "FAULT"]


def doctor(*words):
    done = subprocess.run(["dask-slurmpool", "doctor", *words], capture_output=True, text=True)
    assert done.stderr == ""
    checks, _, advice = done.stdout.partition("\n\n")
    verdicts = [tuple(line.split()[:2]) for line in checks.splitlines() if line[0] != " "]
    settings = yaml.safe_load(advice.partition("\n\n")[2])
    return Report(done.returncode, verdicts, checks, settings and settings["jobqueue"]["slurmpool"])


def next_job_id():
    job = sh("sbatch", "--parsable", "--hold", "--wrap=true")
    sh("scancel", job)
    return int(job) + 1


def test_a_sound_site_passes_every_check_in_one_job_and_through_one_lease_port():
    with socket.create_server(("", 0)) as free:
        port = free.getsockname()[1]
    first, image = next_job_id(), f"{IMAGES}/worker.sif"
    report = doctor("--image", image, "--queue=whole", f"--set=lease_port={port}")
    assert [v for v in report.verdicts if v[0] != "wait"] == [("ok", check) for check in CHECKS]
    assert report.status == 0
    assert report.settings == {"image": image, "queue": "whole", "lease-port": port}
    assert next_job_id() == first + 2


def test_where_ssh_is_refused_it_says_so_and_advises_srun():
    with ssh_refused(*NODES):
        report = doctor()
    assert (report.status, report.faults, report.settings) == (0, ["ssh"], {"launcher": "srun"})
    assert "Permission denied" in report.text


def test_where_apptainer_is_missing_it_says_so_and_finds_the_module():
    with apptainer_missing(*NODES):
        report = doctor("--image", f"{IMAGES}/worker.sif")
    assert (report.status, report.faults) == (0, ["apptainer"])
    assert "Neither apptainer nor singularity is on the PATH" in report.text
    assert report.settings["job-script-prologue"] == ["module load apptainer"]


def test_where_whole_nodes_are_refused_it_advises_part_of_one_if_they_were_asked_for():
    with site_policy("no_exclusive"):
        assert doctor()[::3] == (0, None)
        report = doctor("--set=exclusive=true")
    assert (report.status, report.faults) == (0, ["submission"])
    assert report.settings == {"exclusive": False}


@pytest.mark.parametrize(
    ("option", "check", "words"),
    [
        (f"--image={IMAGES}/python312.sif", "image", "is Python 3.12, but the client runs 3.11"),
        ("--image=/absent.sif", "settings", "does not exist"),
        ("--queue=absent", "submission", "nvalid partition"),
        ("--set=commands={apptainer: /absent}", "apptainer", "/absent: No such file"),
    ],
)
def test_a_fault_with_no_cure_is_named_and_no_settings_are_printed(option, check, words):
    report = doctor("--image", f"{IMAGES}/worker.sif", option)
    assert (report.status, report.faults, report.settings) == (1, [check], None)
    assert words in report.text


def test_every_kind_is_checked():
    small = "cores: 1, memory: 1GB"
    kinds = {
        "good": f"{small}, image: {IMAGES}/worker.sif",
        "gpu": f"{small}, gpus: 1, queue: gpu",
        "missing": f"{small}, image: /absent.sif",
        "huge": "cores: 64, memory: 1GB",
        "newer": f"{small}, image: {IMAGES}/python312.sif",
        "lost": f"{small}, queue: absent",
    }
    listed = ", ".join(f"{name}: {{{fields}}}" for name, fields in kinds.items())
    report = doctor(f"--set=kinds={{{listed}}}", "--set=cores=2", "--set=memory=900GB")
    found = re.findall(r"^(ok|FAULT) +kind +(\w+): (.*\n?(?: .*\n?)*)", report.text, re.M)
    assert {name for verdict, name, _ in found if verdict == "ok"} == {"good", "gpu"}
    faults = {name: text for verdict, name, text in found if verdict == "FAULT"}
    expected = {
        "default": "which no node has",
        "missing": "does not exist",
        "huge": "which no node has",
        "newer": "is Python 3.12",
        "lost": "nvalid partition",
    }
    assert {name: words for name, words in expected.items() if words in faults[name]} == expected
    assert (report.status, report.settings) == (1, None)


def test_a_job_that_cannot_reach_the_driver_is_a_fault_of_the_route():
    # On a node, this address leads to the node itself.
    report = doctor("--set=scheduler_options={contact_address: 'tls://127.0.0.1:8786'}")
    assert (report.status, report.faults) == (1, ["route"])
    assert "never reached the driver" in report.text


def test_it_gives_up_on_a_busy_queue_with_slurms_reason(occupy):
    occupy("node01")
    report = doctor("--wait=8s", "--set=job_extra_directives=[--nodelist=node01]")
    assert (report.status, report.faults) == (1, ["submission"])
    assert "No node came within 8 s (Resources)" in report.text


def test_an_interrupt_takes_its_job_out_of_the_queue(occupy):
    own = occupy("node01")
    command = ["dask-slurmpool", "doctor", "--set=job_extra_directives=[--nodelist=node01]"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline().split()[:2] == ["wait", "submission"]
        assert len(live_jobs()) == 2
        process.send_signal(signal.SIGINT)
    assert process.returncode == 1
    assert [job.id for job in live_jobs()] == own
