"""From directives to what is booked for a group, and to the job that its tasks see."""

from fractions import Fraction

import pytest

from dask_slurmpool import SettingsError
from dask_slurmpool.launch.output_files import OutputFiles, expand
from dask_slurmpool.model.sizes import Size
from dask_slurmpool.settings.cluster import Settings
from dask_slurmpool.settings.sbatch_options import OPTIONS

GIB = 2**30


def kind(*lines, **arguments):
    if "kinds" not in arguments:
        arguments = {"cores": 2, "processes": 2, "memory": 4 * GIB, **arguments}
    given = {"site": "ssh://login", "job_extra_directives": lines, **arguments}
    return Settings.read(given).first_kinds()[0]


@pytest.mark.parametrize(
    ("line", "group", "ntasks"),
    [
        ("-c 6", Size(6, 4 * GIB), 1),
        ("-c 1", Size(1, 4 * GIB), 1),
        ("--ntasks=3", Size(6, 4 * GIB), 3),
        ("-n 3 -c 1 --mem-per-cpu=2G", Size(3, 6 * GIB), 3),
        ("-n 8 --overcommit", Size(2, 4 * GIB), 8),
        ("--ntasks-per-node=3", Size(2, 4 * GIB), 1),  # a maximum, beside dask-jobqueue's -n 1
        ("--mincpus=5 --mem=1G", Size(5, GIB), 1),
        ("--gres=gpu:1", Size(2, 4 * GIB, 1), 1),
        ("--gres=gpu:0", Size(2, 4 * GIB), 1),
        ("-G 3 --cpus-per-gpu=4 --mem-per-gpu=2G", Size(12, 6 * GIB, 3), 1),
        ("-n 2 --gpus-per-task=2 --gres=gpu:a100:4", Size(4, 4 * GIB, 4), 2),
        ("--tres-per-task=cpu=3,gres/gpu:a100=1", Size(3, 4 * GIB, 1), 1),
    ],
)
def test_directives_that_size_the_job_are_booked_and_not_sent(line, group, ntasks):
    made = kind(line)
    assert (made.size.times(2), made.job.ntasks) == (group, ntasks)
    assert dict(made.source).keys() == {"time"}
    assert all(type(amount) is int for amount in made.size if amount == int(amount))


@pytest.mark.parametrize(
    ("skip", "line", "cpus", "ntasks"),
    [("-n ", "--ntasks-per-node=3", 6, 3), ("--cpus-per-task", "-n 4", 4, 4)],
)
def test_dask_jobqueues_own_lines_can_be_skipped_to_make_way(skip, line, cpus, ntasks):
    made = kind(line, job_directives_skip=[skip])
    assert (made.size.cores * 2, made.job.ntasks) == (cpus, ntasks)


@pytest.mark.parametrize(
    ("line", "size"),
    [("-n 3", Size(6, GIB)), ("-n 3 -c 4 --mem=2G", Size(12, 2 * GIB)), ("-c 2", Size(6, GIB))],
)
def test_a_kinds_ranks_divide_its_cores_and_directives_never_shrink_it(line, size):
    assert kind(line, kinds={"a": {"cores": 6, "memory": GIB}}).size == size


@pytest.mark.parametrize(("gpus", "cores"), [(0, 1), (0.5, 2), (1, 4)])
def test_a_kinds_gpus_override_the_clusters_directives(gpus, cores):
    made = kind(
        "-G a100:2 --cpus-per-gpu=4", kinds={"a": {"cores": 1, "memory": GIB, "gpus": gpus}}
    )
    assert made.size == Size(cores, GIB, Fraction(gpus))
    assert made.gpu_type == ("a100" if gpus else None)


def test_part_of_a_gpu_can_have_a_type():
    own = {"cores": 1, "memory": GIB, "gpus": 0.5, "job_extra_directives": "--gres=gpu:a100:1"}
    made = kind(kinds={"a": own})
    assert (made.size.gpus, made.gpu_type) == (Fraction(1, 2), "a100")


def test_only_a_plain_exclusive_is_the_pools_to_ask_for():
    plain, by_user = kind("--exclusive"), kind("--exclusive=user")
    assert (plain.exclusive, "exclusive" in dict(plain.source)) == (True, False)
    assert (by_user.exclusive, dict(by_user.source)["exclusive"]) == (None, "user")


def test_all_of_a_nodes_memory_is_asked_for_and_the_groups_is_booked():
    made = kind("--mem=0")
    assert (made.size.memory, dict(made.source)["mem"]) == (2 * GIB, "0")


VALUES = {
    "distribution": "block:block",
    "export": "NONE",
    "gres": "tmp:1",
    "open-mode": "append",
    "propagate": "NONE",
    "tres-per-task": "cpu=3",
}


@pytest.mark.parametrize("name", [name for name, o in OPTIONS.items() if o.use != "always"])
def test_no_option_is_accepted_and_then_dropped(name):
    def outcome(*lines):
        given = {"cores": 1, "memory": GIB, "gpus": 1 if "-per-gpu" in name else None}
        settings = Settings.read({"site": "ssh://login", "job_extra_directives": lines, **given})
        [made] = settings.first_kinds()
        return vars(made), settings.slurm_cluster, settings.nodes_per_allocation

    has_value = OPTIONS[name].argument == "required" or name in VALUES
    line = f"--{name}={VALUES.get(name, 3)}" if has_value else f"--{name}"
    beside = ["-n 2"] if name == "overcommit" else []
    if OPTIONS[name].use == "refused":
        with pytest.raises(SettingsError, match=f"--{name} cannot apply"):
            outcome(line)
    else:
        assert outcome(line, *beside) != outcome(*beside)


@pytest.mark.parametrize(
    ("line", "export_all", "exported", "login"),
    [
        ("--export=ALL", True, {}, False),
        ("--export=none", False, {}, True),
        ("--export=NIL", False, {}, False),
        ("--get-user-env", True, {}, True),
        ("--export=HERE,ABSENT,A=b=c", False, {"HERE": "1", "A": "b=c"}, True),
        ("""--export="ALL,A='1,2'" """, True, {"A": "1,2"}, False),
    ],
)
def test_export_is_read_as_sbatch_reads_it(monkeypatch, line, export_all, exported, login):
    monkeypatch.setenv("HERE", "1")
    start = kind(line).software.start
    assert (start.export_all, dict(start.exported), start.login) == (export_all, exported, login)


def test_kinds_of_two_sizes_share_an_agent_unless_a_prologue_may_read_their_size():
    def share(**arguments):
        kinds = {"a": {"cores": 1, "memory": GIB}, "b": {"cores": 2, "memory": GIB}}
        a, b = Settings.read({"site": "ssh://login", "kinds": kinds, **arguments}).first_kinds()
        return a.software == b.software

    assert share()
    assert not share(job_script_prologue="export N=$SLURM_CPUS_PER_TASK")


@pytest.mark.parametrize(
    ("line", "logs", "files"),
    [
        ("-o a", False, {"error": "a"}),
        ("-o a -e b", False, {"output": "a", "error": "b"}),
        ("-e b", False, {"output": "slurm-7.out", "error": "b"}),
        ("-o a", True, {"output": "a"}),
        ("-e b", True, {"output": "{}/dask-worker-7.out", "error": "b"}),
        ("", True, {}),
    ],
)
def test_each_stream_goes_where_it_would_under_dask_jobqueue(tmp_path, line, logs, files):
    made = kind(line, log_directory=tmp_path if logs else None)
    found = {file["stream"]: file["name"] for file in OutputFiles().of(made, "7", "n1", "/")}
    assert found == {stream: [name.format(tmp_path)] for stream, name in files.items()}


def test_a_file_is_emptied_once_however_many_workers_write_to_it():
    files, made = OutputFiles(), kind("-o %j")
    emptied = [files.of(made, job, "n1", "/")[0]["truncate"] for job in "778"]
    assert emptied == [True, False, True]
    assert not files.of(kind("-o %j --open-mode=append"), "9", "n1", "/")[0]["truncate"]


def test_a_backslash_turns_a_pattern_off():
    assert expand(r"a\-%j", "7", "name", "n1") == "a-%j"
