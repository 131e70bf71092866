import subprocess
import sys


def run(*words):
    command = [sys.executable, "-m", "dask_slurmpool", *words]
    return subprocess.check_output(command, text=True)


def test_the_demo_counts_the_primes_and_prints_the_ledger():
    output = run("demo", "--site", "local")
    assert "There are 5,761,455 primes below 100,000,000." in output
    assert "localhost  job 1" in output


def test_doctor_tries_this_machine_too():
    output = run("doctor", "--site", "local")
    assert "ok     worker" in output
    assert output.endswith("jobqueue:\n  slurmpool:\n    site: local\n")
