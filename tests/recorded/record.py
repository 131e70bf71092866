"""Record what this Slurm says of a few jobs, for the parsers' tests.

containers/slurm run python tests/recorded/record.py
cp -r build/out/recorded/* tests/recorded/
"""

import asyncio
import json
import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from docker_slurm import REST_URL
from support import eventually, queue, sh

from dask_slurmpool.slurm import parsers, rest_client
from dask_slurmpool.slurm.site import Unavailable

JOBS = {
    "gone": "--hold",
    "whole": "--nodelist=node03,node07 --nodes=2 --exclusive --mem=0 --time=1-02:30",
    "part": "--nodelist=node02 --cpus-per-task=3 --mem=2000 --gres=gpu:1 --time=UNLIMITED",
    "too|long": "--partition=short --time=60",
}


def submit(name):
    options = "--parsable", f"--job-name={name}", "--output=/dev/null", "--wrap=sleep 300"
    return sh("sbatch", *options, *JOBS[name].split())


def record_commands(folder, ids):
    commands = {
        "squeue": ["squeue", "--noheader", "--states=all", f"--jobs={','.join(ids.values())}"],
        "sinfo": ["sinfo", "--noheader", "--all", "--exact", f"--format={parsers.SINFO_FORMAT}"],
        "partitions": ["scontrol", "--oneliner", "show", "partition"],
        "nodes": ["scontrol", "--oneliner", "show", "node"],
        "job-whole": ["scontrol", "--details", "show", "job", ids["whole"]],
        "job-part": ["scontrol", "--details", "show", "job", ids["part"]],
        "job-pending": ["scontrol", "--details", "show", "job", ids["too|long"]],
    }
    commands["squeue"].append(f"--format={parsers.SQUEUE_FORMAT}")
    for name, argv in commands.items():
        (folder / f"{name}.txt").write_text(sh(*argv) + "\n")


async def record_rest(folder, ids):
    client = rest_client.RestClient(REST_URL, lambda: sh("scontrol", "token"))
    await client.open()
    for client.version in rest_client.VERSIONS:
        try:
            replies = {name: await client.call("GET", name) for name in ("nodes", "partitions")}
        except Unavailable:
            continue
        found = {name: reply[name] for name, reply in replies.items()}
        found["jobs"] = [(await client.call("GET", f"job/{i}"))["jobs"][0] for i in ids.values()]
        text = json.dumps(found, separators=(",", ":"))
        (folder / f"rest-{client.version}.json").write_text(text + "\n")
    client.close()


def main():
    version = ".".join(sh("sinfo", "--version").split()[-1].split(".")[:2])
    (folder := Path("/out/recorded", version)).mkdir(parents=True, exist_ok=True)
    ids = {name: submit(name) for name in JOBS}
    try:
        sh("scancel", ids["gone"])
        eventually(lambda: [job.state for job in queue()].count("RUNNING") == 2, what=queue)
        eventually(lambda: "PartitionTimeLimit" in sh("squeue", "--format=%r"), 90)
        record_commands(folder, ids)
        asyncio.run(record_rest(folder, ids))
    finally:
        sh("scancel", f"--user={os.getuid()}")


if __name__ == "__main__":
    main()
