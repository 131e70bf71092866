"""The parsers, on what each version of Slurm said when tests/recorded/record.py asked."""

import json
import math
from pathlib import Path

import pytest

from dask_slurmpool.model.jobs import TimeLimits
from dask_slurmpool.model.sizes import Size
from dask_slurmpool.slurm import gres, parsers, rest_parsers
from dask_slurmpool.slurm.site import Unavailable

RECORDED = Path(__file__).parents[1] / "recorded"
MIB = 2**20
WALLTIME = 95400
BANNER = "Welcome | to the cluster\nCLUSTER: annex\n"
versions = pytest.mark.parametrize("version", ["20.11", "22.05", "24.11", "26.05"])
replies = pytest.mark.parametrize(
    "file", sorted(str(path.relative_to(RECORDED)) for path in RECORDED.glob("*.*/rest-*.json"))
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
    assert (node.gpu_types, node.gpu_ids, set(node.addresses)) == (("tesla",), (0,), {"node02"})
    assert part.walltime == part.time_left == math.inf


def check_classes(classes, tells_sharing=True):
    shared = {c.names: (c.capacity, c.gpu_types) for name, _, c in classes if name == "shared"}
    assert shared == {
        frozenset(["node01"]): (Size(16, 32000 * MIB), ()),
        frozenset(["node02", "node03"]): (Size(16, 32000 * MIB, 2), ("tesla", "tesla")),
        frozenset(["node07"]): (Size(16, 24000 * MIB), ()),
    }
    assert {c.shareable for name, _, c in classes if name == "whole"} == {not tells_sharing}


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
    classes = rest_parsers.node_classes(reply["partitions"], reply["nodes"])
    check_classes(classes, tells_sharing="maximums" in reply["partitions"][0])


def test_where_memory_is_not_handed_out_a_job_has_its_cores_share():
    job = said("24.11", "job-part").replace("Mem=2000", "Mem=0")
    [node] = parsers.grant(job, said("24.11", "nodes")).nodes
    assert node.capacity.memory == 6000 * MIB


def test_where_memory_is_not_handed_out_a_job_has_at_least_what_it_asked_for():
    job = said("24.11", "job-part").replace("Mem=2000", "Mem=0").replace("Node=2000M", "Node=9G")
    [node] = parsers.grant(job, said("24.11", "nodes")).nodes
    assert node.capacity.memory == 9 * 2**30


@pytest.mark.parametrize(
    ("text", "types", "ids"),
    [
        ("(null)", [], []),
        ("gpu", [None], []),
        ("gpu:4(S:0-1)", [None] * 4, []),
        ("gpu(IDX:0,2)", [None] * 2, [0, 2]),
        ("gpu:2(IDX:0,2)", [None] * 2, [0, 2]),
        ("gpu(CNT:2)", [None] * 2, []),
        ("gpu:a100(CNT:2)", ["a100"] * 2, []),
        ("gpu:a100:3(IDX:0,2-3),tmp:10G", ["a100"] * 3, [0, 2, 3]),
        ("gpu:t4:1(IDX:2),gpu:a100:1(IDX:1)", ["a100", "t4"], [1, 2]),
        ("gpu:1g.5gb:2(S:0),gpu:a100:1(S:1)", ["1g.5gb", "1g.5gb", "a100"], []),
        ("gpu:a100:no_consume:4", ["a100"] * 4, []),
        ("gpu:no_consume:2", [None] * 2, []),
        ("gpu:v100:0(IDX:0-1)", ["v100"] * 2, [0, 1]),
        ("gpu:v100:0(IDX:)", [], []),
        ("gpu:2080:2", ["2080"] * 2, []),
        ("gpu:2080(IDX:1)", ["2080"], [1]),
        ("gres/gpu:a100=2", ["a100"] * 2, []),
        ("shard:a100:8,gpumem:4", [], []),
    ],
)
def test_gpus_are_read_in_each_spelling(text, types, ids):
    found = gres.gpus(text)
    assert [gpu.type for gpu in found] == types
    assert [gpu.id for gpu in found if gpu.id is not None] == ids


AWKWARD_GRANTS = {
    "one-thread": (Size(3, 1000 * MIB), ()),
    "two-types": (Size(3, 1000 * MIB, 3), ("a100", "a100", "t4")),
    "not-consumed": (Size(1, 1000 * MIB, 1), ("v100",)),
    "no-memory": (Size(2, 0), ()),
}
awkward_replies = pytest.mark.parametrize("api", [40, 41, 42])
awkward_jobs = pytest.mark.parametrize("name", AWKWARD_GRANTS)
privacy = pytest.mark.parametrize("private", [False, True], ids=["public", "private"])


def check_awkward_grant(name, grant):
    [node] = grant.nodes
    assert (node.capacity, node.gpu_types) == AWKWARD_GRANTS[name]
    assert node.memory_known == (name != "no-memory")


def by_node(classes, partition):
    found = (c for name, _, c in classes if name == partition)
    return {
        n: (c.capacity.cores, c.capacity.memory // MIB, c.memory) for c in found for n in c.names
    }


def check_awkward_classes(classes):
    assert by_node(classes, "percpu")["node01"] == (16, 16000, "capped")
    assert by_node(classes, "percpu")["node02"] == (8, 8000, "capped")
    assert by_node(classes, "pernode")["node03"] == (16, 12000, "capped")
    assert by_node(classes, "uncapped")["node02"] == (8, 32000, "scheduled")
    assert by_node(classes, "nomem") == {"node07": (16, 0, "unscheduled")}
    assert by_node(classes, "fewcpus")["node03"][0] == 12
    assert {c.gpu_types for _, _, c in classes} == {(), ("a100", "a100", "t4"), ("v100", "v100")}


@awkward_jobs
@privacy
def test_awkward_grants(name, private):
    job = said("awkward", f"{name}-private" if private else name)
    check_awkward_grant(name, parsers.grant(job, "" if private else said("awkward", "nodes")))


@awkward_replies
@awkward_jobs
@privacy
def test_awkward_grants_through_slurmrestd(api, name, private):
    reply = json.loads((RECORDED / f"awkward/rest-{api}.json").read_text())
    [job] = (job for job in reply["jobs"] if job["name"] == name)
    nodes = {} if private else {node["name"]: node for node in reply["nodes"]}
    grant = rest_parsers.grant(job, nodes, 0)
    if private and name == "not-consumed":  # nothing need tell the type
        assert grant.nodes[0].capacity.gpus == 1
    else:
        check_awkward_grant(name, grant)


def test_awkward_nodes():
    texts = [said("awkward", name) for name in ("sinfo", "partitions", "config")]
    check_awkward_classes(classes := list(parsers.sinfo(*texts)))
    assert by_node(classes, "shared")["node01"] == (16, 16 * 1900, "capped")
    assert len(by_node(classes, "wide")) == 101
    assert by_node(parsers.sinfo(*texts, threads=1), "shared") == {
        "node01": (8, 8 * 1900, "capped"),
        "node02": (8, 8 * 1900, "capped"),
        "node03": (16, 16 * 1900, "capped"),
    }


@awkward_replies
def test_awkward_nodes_through_slurmrestd(api):
    reply = json.loads((RECORDED / f"awkward/rest-{api}.json").read_text())
    check_awkward_classes(rest_parsers.node_classes(reply["partitions"], reply["nodes"]))


def test_a_node_under_the_cap_names_its_memory_too_if_a_neighbour_is_over_it():
    classes = parsers.sinfo(said("24.11", "sinfo"), "", "MaxMemPerNode = 30000")
    found = by_node(classes, "shared")
    assert (found["node01"], found["node07"]) == ((16, 30000, "capped"), (16, 24000, "capped"))


def test_without_the_partitions_records_nodes_are_taken_to_be_shared():
    assert all(c.shareable for _, _, c in parsers.sinfo(said("24.11", "sinfo"), ""))


@versions
def test_time_limits(version):
    limits = parsers.time_limits(said(version, "job-pending"), said(version, "partitions"))
    assert limits == TimeLimits(3600, {"short": 600})


@replies
def test_time_limits_through_slurmrestd(file):
    reply = json.loads((RECORDED / file).read_text())
    (job,) = (job for job in reply["jobs"] if job["name"] == "too|long")
    assert rest_parsers.time_limits(job, reply["partitions"]) == TimeLimits(3600, {"short": 600})
