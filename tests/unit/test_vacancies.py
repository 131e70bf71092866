"""What is free of each node, from what Slurm says."""

from dataclasses import replace
from pathlib import Path

import pytest

from dask_slurmpool.model.kinds import Kind
from dask_slurmpool.model.sizes import Size
from dask_slurmpool.slurm.vacancies import from_scontrol

MIB = 2**20
CPU = Kind("cpu", Size(1, 1), 1, 1, 1)


@pytest.mark.parametrize("version", ["20.11", "22.05", "24.11", "26.05"])
def test_each_versions_nodes(version):
    text = (Path(__file__).parents[1] / "recorded" / version / "nodes.txt").read_text()
    free = from_scontrol(text, CPU, {"node02", "node07"})
    assert [size[:2] for size in free] == [(13, 30000 * MIB), (0, 0)]


@pytest.mark.parametrize(("gpu_type", "gpus"), [(None, 4), ("a100", 1), ("v100", 0)])
def test_gpus_of_the_kinds_type_on_nodes_that_can_start_a_job(gpu_type, gpus):
    node = (
        "NodeName={} CPUAlloc=2 CPUTot=8 Gres=gpu:a100:2(S:0-1),gpu:t4:3(S:0) State={} "
        "GresUsed=gpu:a100:1(IDX:0),gpu:t4:0(IDX:N/A) RealMemory=900 AllocMem=100 Reason=State=x"
    )
    states = "MIXED", "MIXED+DRAIN", "IDLE+NOT_RESPONDING", "MIXED+RESERVED"
    text = "\n".join(node.format("n", state) for state in states)
    assert from_scontrol(text, replace(CPU, gpu_type=gpu_type), {"n"}) == [Size(6, 800 * MIB, gpus)]
