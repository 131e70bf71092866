import pytest
from docker_slurm import others_hold, private_data
from slurm.test_doctor import doctor


def test_it_passes_with_default_settings_while_others_use_every_node():
    with others_hold("-w node01 -c8", "-w node02 -c4", "-w node03 -c8"):
        report = doctor("--wait=30s")
    assert (report.status, report.faults, report.settings) == (0, [], None)
    assert "scratch" not in report.text


def test_it_tries_each_kind_in_its_own_queue_and_notices_shared_scratch_space(folder):
    kinds = "{plain: {cores: 2, memory: 4GB}, old: {cores: 8, memory: 9GB, queue: nomem}}"
    report = doctor(f"--set=kinds={kinds}", f"--set=local_directory={folder}")
    assert (report.status, report.faults) == (0, [])
    assert report.verdicts.count(("ok", "kind")) == 2
    assert "ran a task on node07" in report.text
    assert f"Workers spill to {folder}, on a shared file system" in report.text


@pytest.mark.long
@pytest.mark.parametrize("option", ["--queue=nomem", "--queue=whole", "--set=exclusive=true"])
def test_it_passes_where_memory_is_capped_or_not_scheduled(option):
    report = doctor(option)
    assert (report.status, report.faults) == (0, [])


@pytest.mark.long
@pytest.mark.parametrize("what", ["nodes", "partitions"])
def test_it_passes_where_data_is_private(what):
    with private_data(what):
        report = doctor()
    assert (report.status, report.faults) == (0, [])
