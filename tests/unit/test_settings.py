"""Arguments and Dask's configuration."""

import contextlib
import dataclasses
import inspect
import math
import re
from datetime import timedelta
from fractions import Fraction
from pathlib import Path

import dask
import numpy as np
import pytest
from dask_jobqueue import JobQueueCluster
from dask_jobqueue.core import Job
from dask_jobqueue.slurm import SLURMJob
from distributed import Scheduler

from dask_slurmpool import SettingsError, SlurmCluster, WorkerKind
from dask_slurmpool.model import tunables
from dask_slurmpool.model.sizes import Size
from dask_slurmpool.server.scheduler import scheduler_arguments
from dask_slurmpool.settings.arguments import Arguments
from dask_slurmpool.settings.cluster import Settings

SMALL = {"cores": 1, "memory": "1GiB"}
REST = "http://controller:6820"
YAML = """\
# Café
jobqueue:
  slurm:
    account: proj
    queue: old
    resource-spec: null
  slurmpool:
    queue: shared
    walltime: '1:30:00'
    max-nodes: 4
    kinds:
      big-one: {cores: 2, memory: 8 GiB, job-extra-directives: [--qos=low], env: {MY_VAR: é}}
"""


def read(config_name=None, **arguments):
    return Settings.read({"site": "ssh://login", **arguments}, config_name)


@pytest.fixture
def configure(tmp_path):
    """Loads a settings file as Dask does at start-up."""

    def configure(text, encoding="utf-8"):
        (tmp_path / "jobqueue.yaml").write_bytes(text.encode(encoding))
        dask.config.refresh(paths=[tmp_path])

    yield configure
    dask.config.refresh()


def test_every_argument_of_dask_jobqueue_is_known():
    signatures = map(inspect.signature, (JobQueueCluster, SLURMJob, Job))
    names = {
        name
        for signature in signatures
        for name, parameter in signature.parameters.items()
        if parameter.kind is not parameter.VAR_KEYWORD
    }
    assert len(names) > 20
    names -= {"scheduler", *inspect.signature(SlurmCluster).parameters}
    assert read(**dict.fromkeys(names)).walltime == "00:30:00"


def test_every_setting_is_in_the_reference():
    reference = (Path(__file__).parents[2] / "docs/settings.md").read_text()
    names = [field.name for field in dataclasses.fields(Arguments)]
    assert [name for name in names if f"`{name}`" not in reference] == []
    for limit in (tunables.MOST_WORKERS, tunables.MOST_NODES, tunables.MOST_KINDS):
        assert f"| {limit:,} |" in reference


@pytest.mark.parametrize(
    ("arguments", "group", "size", "threads"),
    [
        ({"cores": 8, "processes": 4, "memory": "16GB"}, 4, Size(2, 4 * 10**9), 2),
        ({"cores": 24, "memory": "24GB"}, 6, Size(4, 4 * 10**9), 4),
        ({"cores": 5, "processes": 2, "memory": 10**9 + 1}, 2, Size(2, 5 * 10**8), 2),
        ({**SMALL, "job_cpu": 4, "job_mem": "2G"}, 1, Size(4, 2**31), 1),
        ({**SMALL, "worker_extra_args": ["--nthreads 3"]}, 1, Size(1, 2**30), 3),
        ({**SMALL, "worker_extra_args": ["--memory-limit=2GiB"]}, 1, Size(1, 2**30), 1),
        ({**SMALL, "processes": 4}, 4, Size(Fraction(1, 4), 2**28), 1),
        ({**SMALL, "cores": 2, "processes": 2, "job_cpu": 3}, 2, Size(Fraction(3, 2), 2**29), 1),
    ],
)
def test_cores_memory_and_processes_describe_a_group(arguments, group, size, threads):
    [kind] = read(**arguments).first_kinds()
    assert (kind.name, kind.group, kind.size, kind.threads) == ("default", group, size, threads)


def test_a_memory_limit_is_passed_on_and_the_groups_memory_is_booked():
    extra = ["--memory-limit=18GB"]
    [kind] = read(cores=4, processes=4, memory="20GB", worker_extra_args=extra).first_kinds()
    assert (kind.size.memory * kind.group, kind.memory_limit) == (20 * 10**9, 18 * 10**9)


@pytest.mark.parametrize(
    ("gpus", "on_one"), [(0.5, 2), ("0.25", 4), (1 / 3, 3), ("1/3", 3), (np.float32(0.1), 10)]
)
def test_parts_of_a_gpu_add_up_exactly(gpus, on_one):
    [kind] = read(kinds={"a": WorkerKind(**SMALL, gpus=gpus)}).first_kinds()
    assert (kind.size.gpus * on_one, kind.software.uses_gpus) == (1, True)


def test_a_preload_is_for_workers_and_is_not_imported_on_the_driver():
    options = read(
        worker_extra_args=["--preload only_in_the_image --its-own 1"]
    ).worker_args.options
    assert options == {"preload": ("only_in_the_image",), "preload_argv": ("--its-own", "1")}


def test_a_kind_inherits_what_it_leaves_out():
    kinds = {"a": SMALL, "b": {**SMALL, "queue": "gpu", "env": {"B": "2"}, "gpus": 1}}
    a, b = read(kinds=kinds, queue="cpu", env={"A": "1"}, imports="numpy").first_kinds()
    assert [dict(kind.source)["partition"] for kind in (a, b)] == ["cpu", "gpu"]
    assert (a.software.env, b.software.env) == ((("A", "1"),), (("A", "1"), ("B", "2")))
    assert a.software.imports == b.software.imports == ("numpy",)


@pytest.mark.parametrize(
    ("old", "new", "value", "expected"),
    [
        ("project", "account", "p", "p"),
        ("extra", "worker_extra_args", ["--lifetime 1h"], ("--lifetime", "1h")),
        ("env_extra", "job_script_prologue", ["true"], ("true",)),
        ("job_extra", "job_extra_directives", ["-C x"], {"constraint": "x"}),
        ("header_skip", "job_directives_skip", ["--mem"], ("--mem",)),
    ],
)
def test_old_names_work_with_a_warning(old, new, value, expected):
    with pytest.warns(FutureWarning, match=f"{old} has been renamed to {new}"):
        assert getattr(read(**{old: value}), new) == expected


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"wall_time": "5"}, "Did you mean 'walltime'"),
        ({"partition": "a"}, "Did you mean 'queue'"),
        ({"launcher": "shh"}, "Did you mean 'ssh'"),
        ({"commands": {"sbach": "x"}}, "Did you mean 'sbatch'"),
        ({"kinds": {"a": {**SMALL, "gpu": 1}}}, "Kind 'a' has no field 'gpu'. Did you mean 'gpus'"),
        ({"kinds": {"a": {"cores": 1}}}, "Kind 'a': memory"),
        ({"kinds": {"default": SMALL}}, "Name no kind 'default'"),
        ({"memory": None}, "cores and memory"),
        ({"gpus": 1.5}, "or a part of one device"),
        ({"gpus": 0.001}, "or a part of one device"),
        ({"gpus": "1/0"}, "or a part of one device"),
        ({"dashboard_address": ":1"}, "scheduler_options"),
        ({"job_cls": object}, "job_cls cannot apply"),
        ({"shebang": "#!/bin/tcsh"}, "bash or zsh"),
        ({"shebang": "#!/usr/bin/env"}, "bash or zsh"),
        ({"worker_extra_args": ["--nworkers 2"]}, "--nworkers cannot apply"),
        ({"worker_extra_args": ["--lifetme 1h"]}, "--lifetime"),
        ({"worker_extra_args": ["--resources GPU"]}, "GPU=1"),
        ({"binds": ["/a"]}, "no `image`"),
        ({"site": "login"}, "ssh://user@login"),
        ({"site": "ssh://login:port"}, "site"),
        ({"submit": "salloc"}, "remote site"),
        ({"token": "a"}, "only where `site` is the URL"),
        ({"site": "local", "job_id": 1}, "job_id cannot apply"),
        ({"site": "local", "image": "/no/such.sif"}, "does not exist"),
        ({"site": None, "commands": {"squeue": "/no/squeue"}}, "not on this host.*site='local'"),
        ({"site": REST, "launcher": "srun"}, "slurmrestd lacks"),
        ({"site": REST, "commands": {"sbatch": "x"}}, "only apptainer"),
        ({"site": REST, "job_extra_directives": ["-M annex"]}, "--clusters cannot be sent"),
        ({"site": REST, "job_extra_directives": ["--hint=x"]}, "--hint cannot be sent"),
        ({"site": REST, "job_extra_directives": ["--mem=lots"]}, "--mem='lots'"),
        ({"n_workers": tunables.MOST_WORKERS + 1}, "200,000"),
        ({"max_nodes": tunables.MOST_NODES + 1}, "20,000"),
        ({"security": True, "protocol": "tcp"}, "contradicts"),
    ],
)
def test_a_mistake_is_named_before_anything_starts(arguments, words):
    with pytest.raises(SettingsError, match=words):
        settings = read(**SMALL | arguments)
        settings.first_kinds()
        scheduler_arguments(settings)


def test_more_kinds_than_the_limit_are_refused_at_once():
    kinds = dict.fromkeys(map(str, range(tunables.MOST_KINDS + 1)), SMALL)
    with pytest.raises(SettingsError, match="100 kinds at most"):
        SlurmCluster(site="local", kinds=kinds)


@pytest.mark.parametrize(
    "arguments",
    [{"site": "ssh://me:secret@login"}, {"env": {"A": "secret", "B": None}}, {"token": ["secret"]}],
)
def test_errors_show_no_secrets(arguments):
    with pytest.raises(SettingsError) as caught:
        read(**arguments)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (YAML, "utf-8"),
        (YAML, "utf-8-sig"),
        (YAML.replace("\n", "\r\n"), "utf-8"),
        (f"---\n{YAML}...".replace("max-nodes: 4", "max_nodes: '4' "), "utf-8"),
    ],
)
def test_a_settings_file_gives_the_same_cluster_however_it_was_saved(configure, text, encoding):
    configure(text, encoding)
    settings = read()
    [kind] = settings.first_kinds()
    assert (settings.max_nodes, kind.name, kind.size) == (4, "big-one", Size(2, 2**33))
    assert kind.software.env == (("MY_VAR", "é"),)
    assert dict(kind.source) == {
        "account": "proj",
        "partition": "shared",
        "time": "1:30:00",
        "qos": "low",
    }


@pytest.mark.parametrize(
    ("right", "wrong", "words"),
    [
        ("'1:30:00'", "1:30:00", "jobqueue.slurmpool.walltime=5400: put the time in quotes"),
        ("'1:30:00'", "10:00", "put the time in quotes"),
        ("max-nodes", "max-node", "Did you mean 'max_nodes'"),
        ("queue: shared", "queue: no", "put it in quotes"),
        ("account: proj", "account: 2024.10", "put it in quotes"),
        ("  slurmpool:", "  slurm-pool:", "Did you mean 'jobqueue.slurmpool'"),
        ("  slurmpool:", "  slurmpol:", "Did you mean 'jobqueue.slurmpool'"),
        ("  slurmpool:", "slurmpool:", "indent `slurmpool:` under `jobqueue:`"),
        ("      big-one", "    big-one", "Unknown setting under jobqueue.slurmpool: 'big_one'"),
    ],
)
def test_a_slip_in_a_settings_file_is_named(configure, right, wrong, words):
    configure(YAML.replace(right, wrong))
    with pytest.raises(SettingsError, match=re.escape(words)):
        read().first_kinds()


def test_an_argument_wins_over_config_name_and_that_over_our_section(configure):
    configure(YAML + "  mine:\n    queue: mine\n    walltime: '5'\n")
    settings = read("mine", walltime="7")
    assert (settings.walltime, settings.queue, settings.max_nodes) == ("7", "mine", 4)
    assert settings.account is None
    with pytest.raises(SettingsError, match="Did you mean 'mine'"):
        read("mines")


def test_a_sites_usual_group_is_no_kind_of_a_cluster_that_has_kinds(configure):
    configure("jobqueue: {slurm: {cores: 36, memory: 100GB, name: ours}}")
    assert [kind.name for kind in read(kinds={"a": SMALL}).first_kinds()] == ["a"]
    assert read().pool_name.startswith("ours-")


def test_settings_come_from_variables_too(configure, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("DASK_JOBQUEUE__SLURMPOOL__IDLE_TIMEOUT", "5m")
        patch.setenv("DASK_JOBQUEUE__SLURMPOOL__EXCLUSIVE", "false")
        configure("")
    assert (read().idle_timeout, read().exclusive) == (300, False)


class Strict(Scheduler):
    def __init__(self, colour=None, protocol=None, security=None):
        pass


class Open(Scheduler):
    def __init__(self, **options):
        pass


class Inherits(Scheduler):
    pass


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"lease_timeout": 1e18}, "lease_timeout.*14 days at most"),
        ({"lease_timeout": "15d"}, "14 days at most"),
        ({"idle_timeout": "1e18s"}, "365 days at most"),
        ({"start_timeout": timedelta.max}, "365 days at most"),
        ({"death_timeout": 10**400}, "365 days at most"),
        ({"renew_margin": 1e18}, "365 days at most"),
        ({"drain_margin": 1e18}, "365 days at most"),
        ({"walltime": "9" * 20}, "100 years at most"),
        ({"walltime": "9" * 20 + "h"}, "days at most"),
        ({"memory": 1e30}, "give a size"),
        ({"job_mem": "9" * 400}, "give a size"),
        ({"silence_logs": "eror"}, "Did you mean 'error'"),
        ({"protocol": "nosuch"}, "a protocol that Dask has"),
        ({"scheduler_cls": "no.such.Class"}, "cannot be imported"),
        ({"scheduler_cls": 5}, "subclass of distributed.Scheduler"),
        ({"scheduler_options": {"nosuch": 1}}, "no option 'nosuch'"),
        ({"scheduler_options": {1: 1}}, "no option 1"),
        ({"scheduler_options": {"handlers": {}}}, "no option 'handlers'"),
        ({"scheduler_options": {"dashboard-address": ":0"}}, "Did you mean 'dashboard_address'"),
        ({"scheduler_options": {"port": 70000}}, "'port'.*65,535"),
        ({"scheduler_options": {"worker_ttl": "soon"}}, "'worker_ttl'.*duration"),
        ({"scheduler_options": {"security": "yes"}}, "distributed.Security"),
        ({"scheduler_options": {"color": 1}, "scheduler_cls": Strict}, "Did you mean 'colour'"),
        ({"scheduler_options": {"nosuch": 1}, "scheduler_cls": Inherits}, "no option 'nosuch'"),
    ],
)
def test_an_absurd_value_is_refused_when_it_is_read(arguments, words):
    with pytest.raises(SettingsError, match=words):
        read(**SMALL | arguments)


@pytest.mark.parametrize(
    "arguments",
    [
        {"lease_timeout": "14d"},
        {"silence_logs": False},
        {"silence_logs": "WARNING"},
        {"protocol": "tcp://"},
        {"scheduler_options": {"port": "8786", "dashboard_address": 8787, "worker_ttl": None}},
        {"scheduler_options": {"local_directory": "/tmp", "idle_timeout": "1h"}},
        {"scheduler_options": {"colour": 1}, "scheduler_cls": Strict},
        {"scheduler_options": {"anything": 1}, "scheduler_cls": Open},
    ],
)
def test_its_reasonable_neighbours_are_taken(arguments):
    read(**SMALL | arguments)


ODD = (True, -1, 1e18, math.nan, 10**400, "x", "'", b"x", [[]], [1], {1: 2}, object(), np.ones(2))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", [f.name for f in dataclasses.fields(Arguments)] + ["job_extra"])
def test_no_value_of_any_setting_raises_another_error(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # log_directory is made
    for value in ODD:
        with contextlib.suppress(SettingsError):
            read(**SMALL | {name: value}).first_kinds()
