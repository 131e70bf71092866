"""dask-jobqueue's classes, arguments and attributes, as its users' programs reach them."""

import inspect

import dask.config
import pytest

from dask_slurmpool import SettingsError, SLURMCluster, SlurmCluster
from dask_slurmpool.jobqueue import JobQueueBase, SLURMJob
from dask_slurmpool.settings.arguments import collect_arguments

THEIRS = JobQueueBase.__base__
LOCAL = {"site": "local", "cores": 1, "memory": "1GiB"}
QUIET = {"scheduler_options": {"dashboard_address": None}}


def job(**changes):
    return type("SiteJob", (SLURMJob,), changes)


def test_positional_arguments_are_in_dask_jobqueues_order():
    ours, theirs = (list(inspect.signature(c).parameters)[:-1] for c in (SLURMCluster, THEIRS))
    assert ours == theirs
    first = 0, None, None, False, "/scratch", "error", "mine", False, None, None
    with SLURMCluster(*first, QUIET["scheduler_options"], **LOCAL) as cluster:
        assert (cluster.name, cluster.shared_temp_directory) == ("mine", "/scratch")
        assert cluster.scheduler_address.startswith("tcp://")
    with pytest.raises(SettingsError, match="host cannot apply"):
        SLURMCluster(*first[:-1], "login", **LOCAL)


def test_each_name_is_the_name_of_its_class_and_isinstance_takes_either():
    class Site(SLURMCluster):
        pass

    for cls, name in ((SLURMCluster, "SLURMCluster"), (SlurmCluster, "SlurmCluster")):
        with cls(**LOCAL, **QUIET) as cluster:
            assert type(cluster).__name__ == name
            assert all(isinstance(cluster, one) for one in (SLURMCluster, SlurmCluster, THEIRS))
            assert not isinstance(cluster, Site)
    assert issubclass(SlurmCluster, SLURMCluster) and issubclass(Site, SlurmCluster)
    assert not issubclass(THEIRS, SLURMCluster)


@pytest.mark.parametrize(
    ("attributes", "arguments", "section"),
    [
        ({"config_name": "a"}, {}, "a"),
        ({"job_cls": job(config_name="b")}, {}, "b"),
        ({"config_name": "a", "job_cls": job(config_name="b")}, {}, "b"),
        ({"config_name": "a"}, {"job_cls": job(config_name="b")}, "b"),
        ({"job_cls": job(config_name="b")}, {"config_name": "a"}, "a"),
    ],
)
def test_a_subclass_reads_its_own_section(attributes, arguments, section):
    site = type("Site", (SLURMCluster,), attributes)
    with (
        dask.config.set({f"jobqueue.{name}.name": f"job-{name}" for name in "ab"}),
        site(**LOCAL, **QUIET, **arguments) as cluster,
    ):
        assert cluster.job_name.startswith(f"job-{section}-")


def test_a_job_class_gives_its_commands_and_its_submit_command_is_not_passed_by():
    cls = job(submit_command="wrap 'a b'", cancel_command="scancel -Q", helper=lambda self: 1)
    found = collect_arguments({"job_cls": cls, "commands": {"squeue": "q"}})
    assert found.submit == "sbatch"
    assert found.commands == {
        "squeue": ("q",),
        "sbatch": ("wrap", "a b"),
        "scancel": ("scancel", "-Q"),
    }
    plain = collect_arguments({"job_cls": SLURMJob})
    assert (plain.submit, plain.commands) == ("auto", {})


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"job_cls": job(__init__=lambda self: None)}, "SiteJob overrides __init__"),
        ({"job_cls": job(job_script=lambda self: "")}, "overrides job_script"),
        ({"job_cls": type("Child", (job(_script_template=""),), {})}, "overrides _script_template"),
        ({"job_cls": job(job_id_regexp="x")}, "overrides job_id_regexp"),
        ({"job_cls": SLURMJob.__base__}, "not a subclass"),
        ({"job_cls": job(submit_command="")}, "job_cls.submit_command"),
        ({"job_cls": job(config_name="absent")}, "no jobqueue.absent"),
        ({"job_cls": job(submit_command="x"), "submit": "salloc"}, "would never run it"),
        ({"job_cls": job(cancel_command="x"), "commands": {"scancel": "y"}}, "contradicts"),
    ],
)
def test_a_job_class_that_cannot_be_honoured_is_refused_by_name(arguments, words):
    with pytest.raises(SettingsError, match=words):
        SLURMCluster(**LOCAL, **arguments)


def test_a_method_that_is_assigned_to_the_job_class_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(SLURMCluster.job_cls, "_submit_job", lambda self, script: None)
    with pytest.raises(SettingsError, match="SLURMJob overrides _submit_job"):
        SLURMCluster(**LOCAL)


@pytest.mark.parametrize("name", ["new_worker_spec", "_new_worker_name"])
def test_an_override_that_would_never_be_called_is_refused_by_name(name):
    with pytest.raises(SettingsError, match=f"Site.{name} cannot apply"):
        type("Site", (SLURMCluster,), {name: lambda *_: None})(**LOCAL)


def test_every_public_attribute_is_there_or_is_refused_by_name(make):
    cluster, _ = make(site="local")
    with THEIRS(cores=1, memory="1GiB", **QUIET) as theirs:
        public = {name for name in dir(theirs) if not name.startswith("_")}
    assert {name for name in public if not hasattr(cluster, name)} == {"new_spec"}
    for name, use in {
        "new_spec": lambda: cluster.new_spec["options"],
        "new_worker_spec": cluster.new_worker_spec,
        "_dummy_job": lambda: cluster._dummy_job,
        "_job_kwargs": lambda: setattr(cluster, "_job_kwargs", {}),
        "scale_down": lambda: cluster.scale_down([]),
    }.items():
        with pytest.raises(SettingsError, match=f"{name} cannot apply"):
            use()
