"""Record what this Slurm says of a few jobs, for the parsers' tests.

containers/slurm run python tests/recorded/record.py
cp -r build/out/recorded/* tests/recorded/

At the awkward site it records other jobs, in a folder named `awkward`.
"""

import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from docker_slurm import MODULE_PYTHON, REST_URL, private_data
from support import eventually, queue, sh

from dask_slurmpool.slurm import parsers, rest_client
from dask_slurmpool.slurm.site import Unavailable

JOBS = {
    "gone": "--hold",
    "whole": "--nodelist=node03,node07 --nodes=2 --exclusive --mem=0 --time=1-02:30",
    "part": "--nodelist=node02 --cpus-per-task=3 --mem=2000 --gres=gpu:1 --time=UNLIMITED",
    "too|long": "--partition=short --time=60",
}
AWKWARD_JOBS = {
    "one-thread": "--nodelist=node01 --cpus-per-task=3 --mem=1000 --hint=nomultithread",
    "two-types": "--nodelist=node02 --cpus-per-task=3 --mem=1000 --gres=gpu:3",
    "not-consumed": "--nodelist=node03 --mem=1000 --gres=gpu:1",
    "no-memory": "--partition=nomem --cpus-per-task=2",
}


def submit(name):
    options = "--parsable", f"--job-name={name}", "--output=/dev/null", "--wrap=sleep 300"
    return sh("sbatch", *options, *(JOBS | AWKWARD_JOBS)[name].split())


def record_commands(folder, **commands):
    commands |= {
        "sinfo": ["sinfo", "--noheader", "--all", "--exact", f"--format={parsers.SINFO_FORMAT}"],
        "partitions": ["scontrol", "--oneliner", "show", "partition"],
        "nodes": ["scontrol", "--oneliner", "show", "node", "node[01-03,07]"],
    }
    for name, argv in commands.items():
        (folder / f"{name}.txt").write_text(sh(*argv) + "\n")


def show_job(job_id):
    return ["scontrol", "--details", "show", "job", job_id]


async def record_rest(folder, ids):
    client = rest_client.RestClient(REST_URL, lambda: sh("scontrol", "token"))
    await client.open()
    for client.version in rest_client.VERSIONS:
        try:
            replies = {name: await client.call("GET", name) for name in ("nodes", "partitions")}
        except Unavailable:
            continue
        found = {name: reply[name] for name, reply in replies.items()}
        found["nodes"] = found["nodes"][:6]  # the awkward site has a hundred more
        found["jobs"] = [(await client.call("GET", f"job/{i}"))["jobs"][0] for i in ids.values()]
        text = json.dumps(found, separators=(",", ":"))
        (folder / f"rest-{client.version}.json").write_text(text + "\n")
    client.close()


def record_plain():
    version = ".".join(sh("sinfo", "--version").split()[-1].split(".")[:2])
    (folder := Path("/out/recorded", version)).mkdir(parents=True, exist_ok=True)
    ids = {name: submit(name) for name in JOBS}
    sh("scancel", ids["gone"])
    eventually(lambda: [job.state for job in queue()].count("RUNNING") == 2, what=queue)
    eventually(lambda: "PartitionTimeLimit" in sh("squeue", "--format=%r"), 90)
    squeue = ["squeue", "--noheader", "--states=all", f"--jobs={','.join(ids.values())}"]
    jobs = {"job-whole": ids["whole"], "job-part": ids["part"], "job-pending": ids["too|long"]}
    shown = {name: show_job(job_id) for name, job_id in jobs.items()}
    record_commands(folder, squeue=[*squeue, f"--format={parsers.SQUEUE_FORMAT}"], **shown)
    asyncio.run(record_rest(folder, ids))


def record_awkward():
    (folder := Path("/out/recorded/awkward")).mkdir(parents=True, exist_ok=True)
    ids = {name: submit(name) for name in AWKWARD_JOBS}
    eventually(lambda: all(job.state == "RUNNING" for job in queue()), what=queue)
    record_commands(
        folder,
        config=["sh", "-c", "scontrol show config | grep Mem"],
        **{name: show_job(job_id) for name, job_id in ids.items()},
    )
    asyncio.run(record_rest(folder, ids))
    with private_data("nodes"):
        for name, job_id in ids.items():
            text = subprocess.run(show_job(job_id), capture_output=True, text=True).stdout
            (folder / f"{name}-private.txt").write_text(text.strip() + "\n")


def main():
    try:
        record_awkward() if Path(MODULE_PYTHON).exists() else record_plain()
    finally:
        sh("scancel", f"--user={os.getuid()}")


if __name__ == "__main__":
    main()
