"""From `job_extra_directives` and the other arguments to a job's options."""

import pytest

from dask_slurmpool import SettingsError
from dask_slurmpool.model.ledger import Request
from dask_slurmpool.settings import directives
from dask_slurmpool.settings.cluster import Settings
from dask_slurmpool.slurm.options import job_options


def options(exclude=(), **arguments):
    given = {"cores": 4, "processes": 2, "memory": "4GiB", "site": "ssh://login", **arguments}
    settings = Settings.read(given)
    kind = settings.first_kinds()[0]
    size = kind.size.times(kind.group)
    whole = settings.exclusive is not False
    request = Request(kind, settings.nodes_per_allocation, size, frozenset(exclude), whole)
    chosen = job_options(request, settings)
    assert chosen.pop("job-name") == settings.pool_name
    return chosen


@pytest.mark.parametrize(
    ("lines", "parsed"),
    [
        (['--qos="low"'], {"qos": "low"}),
        ("--qos low", {"qos": "low"}),
        (["--qos", "low"], {"qos": "low"}),
        (["-qlow -C 'a&b'"], {"qos": "low", "constraint": "a&b"}),
        (["#SBATCH --time 0-00:01:00  # short"], {"time": "0-00:01:00"}),
        (["--comment='$(id) #1, é'"], {"comment": "$(id) #1, é"}),
        (["--nice -5", "--contiguous"], {"nice": "-5", "contiguous": None}),
        (["--qos=low\n#SBATCH --mem=2G"], {"qos": "low", "mem": "2G"}),
        (["-S 2 -Z 3 --site-own 4"], {"core-spec": "2", "Z": "3", "site-own": "4"}),
        (["--part=a --cpus-per-t 2"], {"partition": "a", "cpus-per-task": "2"}),
        (["--tasks-per-node=2 --cluster=b"], {"ntasks-per-node": "2", "clusters": "b"}),
        (["-OHc6"], {"overcommit": None, "hold": None, "cpus-per-task": "6"}),
        (["-p a", "--partition=b"], {"partition": "b"}),
        (["--input=/dev/null --gpu-bind=none"], {}),
        ({"-C fast": None}, {"constraint": "fast"}),
    ],
)
def test_lines_are_split_as_sbatch_splits_them(lines, parsed):
    assert directives.parse(lines) == parsed


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("qos=low", "not an option"),
        ("\N{EN DASH}qos=low", "not an option"),
        ("--array=1-4", "--array cannot apply"),
        ("--wrap=hostname", "--wrap cannot apply"),
        ("-N 2-4", "--nodes.*whole number"),
        ("--clusters=a,b", "one Slurm cluster"),
        ("--arr=1-4", "--array cannot apply"),
        ("-vW", "--wait cannot apply"),
        ("--signal=B:USR1@30", "--signal cannot apply.*drain_margin"),
        ("-i data", "--input cannot apply"),
        ("--gpu-bind=closest", "--gpu-bind cannot apply"),
        ("--mem-bind=local", "--mem-bind cannot apply"),
        ("-m block:cyclic", "--distribution=block:cyclic cannot apply"),
        ("--propagate=MEMLOCK", "--propagate.*ulimit"),
        ("--open-mode=write", "--open-mode.*append"),
        ("--export=ALL,a-b=1", "--export: 'a-b'"),
        ("--tres-per-task=license/x:1", "--tres-per-task"),
        ("--qos", "--qos needs a value"),
        ("--hold=1", "--hold takes no value"),
        ("-c many", "--cpus-per-task.*whole number"),
        ("--mem=1G --mem-per-cpu=1G", "only one of --mem and --mem-per-cpu"),
        ("--mem-per-gpu=1G", "--mem-per-gpu cannot apply to workers without GPUs"),
        ("-n 4 --ntasks-per-node=2", "--ntasks-per-node=2 cannot apply"),
        ("-N 2 -n 4", "--ntasks cannot apply with --nodes"),
        ("--gres=gpu:a:2,gpu:b:2", "of one type"),
    ],
)
def test_what_cannot_apply_is_refused_by_name(line, words):
    with pytest.raises(SettingsError, match=words):
        options(job_extra_directives=[line])


def test_a_whole_node_is_asked_for_with_all_its_memory():
    assert options(queue="q", account="a", walltime="2h") == {
        "nodes": "1",
        "exclusive": None,
        "mem": "0",
        "cpus-per-task": "2",
        "partition": "q",
        "account": "a",
        "time": "2:00:00",
    }


def test_part_of_a_node_is_one_group_and_our_own_memory_rounded_up():
    chosen = options(exclusive=False, memory="500MB")
    assert (chosen["cpus-per-task"], chosen["mem"], "exclusive" in chosen) == ("4", "733M", False)


def test_the_users_options_win_over_ours():
    chosen = options(walltime="5", job_extra_directives=["-t 9", "-N2"])
    assert (chosen["time"], chosen["nodes"]) == ("9", "2")
    assert "no-kill" in chosen


@pytest.mark.parametrize(
    ("skip", "line", "exclusive", "asked"),
    [
        ("--mem", "--mem-per-cpu=1G", True, {"mem-per-cpu": "1024M", "mem": None}),
        ("--mem", "--mem-per-cpu=1G", False, {"mem-per-cpu": "1088M", "mem": None}),
        ("--mem", "--mem=1G", False, {"mem": "1280M"}),
        ("--cpus-per-task", "-n 8", False, {"cpus-per-task": "8", "ntasks": None}),
    ],
)
def test_a_directive_still_counts_when_the_line_that_it_replaces_is_skipped(
    skip, line, exclusive, asked
):
    chosen = options(job_directives_skip=[skip], job_extra_directives=[line], exclusive=exclusive)
    assert {name: chosen.get(name) for name in asked} == asked


@pytest.mark.parametrize(("skip", "gone"), [("--mem", "mem"), ("-t ", "time"), ("-A", "account")])
def test_job_directives_skip_matches_as_in_dask_jobqueue(skip, gone):
    assert options(account="a").keys() - options(account="a", job_directives_skip=[skip]) == {gone}


@pytest.mark.parametrize(
    ("line", "gres"),
    [
        ("--gres=gpu:2", "gpu:1"),
        ("--gres gpu:a100:4,tmp:10G", "gpu:a100:2,tmp:10G"),
        ("--gpus-per-node=a100:2", "gpu:a100:1"),
        ("-G 2", "gpu:1"),
    ],
)
def test_gpu_directives_are_split_among_the_group(line, gres):
    assert options(job_extra_directives=[line])["gres"] == gres


def test_gpus_said_twice_must_agree():
    assert options(gpus=1, job_extra_directives=["--gres=gpu:v100:2"])["gres"] == "gpu:v100:1"
    with pytest.raises(SettingsError, match="gpus=2, but job_extra_directives come to 1"):
        options(gpus=2, job_extra_directives=["--gres=gpu:2"])


def test_nodes_that_we_avoid_are_added_to_the_users():
    chosen = options(exclude=["n01", "n02"], job_extra_directives=["-x n09"])
    assert chosen["exclude"] == "n[01-02],n09"
