"""Which job a server asks for."""

import math

from dask_slurmpool.slurm.server_job import Partition, choices

WHOLE = Partition("whole", True, False, False, math.inf)
GPU = Partition("gpu", False, True, True, math.inf)
DEBUG = Partition("debug", False, True, False, 30)
SHARED = Partition("shared", False, True, False, 600)
WORKERS = {"account": "proj", "time": "2:00:00", "qos": "high", "gres": "gpu:1"}


def tried(partitions, workers=WORKERS, **own):
    return list(choices(partitions, workers, own))


def test_it_shares_a_node_without_gpus_for_as_long_as_it_may():
    options = tried([WHOLE, GPU, DEBUG, SHARED])
    assert options[0] == {
        "partition": "shared",
        "time": "600",
        "nodes": "1",
        "mem": "4G",
        "account": "proj",
    }
    assert [*dict.fromkeys(one["partition"] for one in options)] == [
        "shared",
        "debug",
        "gpu",
        "whole",
    ]


def test_in_the_workers_partition_it_has_their_qos_and_at_least_their_walltime():
    first = tried([WHOLE], WORKERS | {"time": "3-00"})[0]
    assert (first["partition"], first["qos"], first["time"]) == ("whole", "high", "4320")


def test_where_partitions_are_private_it_asks_for_a_day_and_then_for_the_workers_walltime():
    options = tried([])
    assert [*dict.fromkeys(one["time"] for one in options)] == ["1440", "2:00:00"]
    assert not any("partition" in one for one in options)


def test_the_users_directives_decide():
    own = {"partition": "whole", "time": "7-00", "mem-per-cpu": "9G"}
    assert tried([WHOLE, SHARED], **own) == [own | {"nodes": "1", "account": "proj", "qos": "high"}]
