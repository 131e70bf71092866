"""The parsers, on what each version of Slurm said when tests/recorded/record.py asked."""

import json
import math
from pathlib import Path

import pytest

from dask_slurmpool.model.jobs import TimeLimits
from dask_slurmpool.model.sizes import Size
from dask_slurmpool.slurm import parsers, rest_parsers
from dask_slurmpool.slurm.site import Unavailable

RECORDED = Path(__file__).parents[1] / "recorded"
MIB = 2**20
WALLTIME = 95400
BANNER = "Welcome | to the cluster\nCLUSTER: annex\n"
versions = pytest.mark.parametrize("version", ["20.11", "22.05", "24.11", "26.05"])
replies = pytest.mark.parametrize(
    "file", sorted(str(path.relative_to(RECORDED)) for path in RECORDED.glob("*/rest-*.json"))
)


def said(version, name):
    return BANNER + (RECORDED / version / f"{name}.txt").read_text()


def check_statuses(statuses):
    assert {name: status.state for name, status in statuses.items()} == {
        "gone": "CANCELLED",
        "whole": "RUNNING",
        "part": "RUNNING",
        "too|long": "PENDING",
    }
    assert statuses["whole"].nodes == {"node03", "node07"}
    assert statuses["whole"].time_left == pytest.approx(WALLTIME, abs=120)
    assert statuses["part"].time_left == math.inf
    assert (statuses["too|long"].reason, statuses["too|long"].nodes) == (
        "PartitionTimeLimit",
        set(),
    )


def check_grants(whole, part):
    assert [(node.name, node.capacity[:2], node.whole) for node in whole.nodes] == [
        ("node03", (16, 32000 * MIB), True),
        ("node07", (16, 24000 * MIB), True),
    ]
    assert whole.nodes[1].capacity.gpus == 0
    assert whole.walltime == WALLTIME
    assert whole.time_left == pytest.approx(WALLTIME, abs=120)
    [node] = part.nodes
    assert (node.name, node.capacity, node.whole) == ("node02", Size(3, 2000 * MIB, 1), False)
    assert (node.gpu_type, node.gpu_ids, set(node.addresses)) == ("tesla", (0,), {"node02"})
    assert part.walltime == part.time_left == math.inf


def check_classes(classes):
    shared = {c.names: (c.capacity, c.gpu_type) for name, _, c in classes if name == "shared"}
    assert shared == {
        frozenset(["node01"]): (Size(16, 32000 * MIB), None),
        frozenset(["node02", "node03"]): (Size(16, 32000 * MIB, 2), "tesla"),
        frozenset(["node07"]): (Size(16, 24000 * MIB), None),
    }
    assert not any(c.shareable for name, _, c in classes if name == "whole")


@versions
def test_squeue(version):
    check_statuses({name: status for _, name, status in parsers.squeue(said(version, "squeue"))})


@versions
def test_sinfo(version):
    classes = list(parsers.sinfo(said(version, "sinfo"), said(version, "partitions")))
    check_classes(classes)
    assert {(name, c.shareable) for name, default, c in classes if default} == {("shared", True)}


@versions
def test_scontrol(version):
    nodes = said(version, "nodes")
    check_grants(*(parsers.grant(said(version, job), nodes) for job in ("job-whole", "job-part")))
    with pytest.raises(Unavailable, match="PENDING"):
        parsers.grant(said(version, "job-pending"), nodes)


@replies
def test_slurmrestd(file):
    reply = json.loads((RECORDED / file).read_text())
    jobs = {job["name"]: job for job in reply["jobs"]}
    nodes = {node["name"]: node for node in reply["nodes"]}
    start = jobs["whole"]["start_time"]
    now = start["number"] if isinstance(start, dict) else start
    check_statuses({name: rest_parsers.status(job, now) for name, job in jobs.items()})
    check_grants(*(rest_parsers.grant(jobs[name], nodes, now) for name in ("whole", "part")))
    check_classes(rest_parsers.node_classes(reply["partitions"], reply["nodes"]))


def test_where_memory_is_not_handed_out_a_job_has_its_cores_share():
    job = said("24.11", "job-part").replace("Mem=2000", "Mem=0")
    [node] = parsers.grant(job, said("24.11", "nodes")).nodes
    assert node.capacity.memory == 6000 * MIB


@pytest.mark.parametrize(
    ("expression", "names"),
    [
        ("n[008-010,15]", ["n008", "n009", "n010", "n15"]),
        ("z1,a[1-2]", ["z1", "a1", "a2"]),
        ("r[0-1]b[1,3]", ["r0b1", "r0b3", "r1b1", "r1b3"]),
    ],
)
def test_host_lists_keep_their_padding_and_their_order(expression, names):
    assert parsers.hosts(expression) == set(names)
    assert sorted(ordered := parsers.ordered_hosts(expression)) == sorted(names)
    assert ordered[0][0] == names[0][0]


@pytest.mark.parametrize(
    ("gres", "found"),
    [
        ("(null)", (0, None, ())),
        ("gpu:4(S:0-1)", (4, None, ())),
        ("gpu(IDX:0,2)", (2, None, (0, 2))),
        ("gpu:a100:3(IDX:0,2-3),tmp:10G", (3, "a100", (0, 2, 3))),
        ("gpu:1g.5gb:7(S:0),gpu:a100:1(S:1)", (8, None, ())),
        ("gpu:2080:2", (2, "2080", ())),
        ("shard:a100:8,gpumem:4", (0, None, ())),
    ],
)
def test_gpus_are_counted_in_each_spelling(gres, found):
    assert parsers.gpus(gres) == found


@versions
def test_time_limits(version):
    limits = parsers.time_limits(said(version, "job-pending"), said(version, "partitions"))
    assert limits == TimeLimits(3600, {"short": 600})


@replies
def test_time_limits_through_slurmrestd(file):
    reply = json.loads((RECORDED / file).read_text())
    (job,) = (job for job in reply["jobs"] if job["name"] == "too|long")
    assert rest_parsers.time_limits(job, reply["partitions"]) == TimeLimits(3600, {"short": 600})
