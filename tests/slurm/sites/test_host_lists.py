"""Host lists mean the same to us as to Slurm."""

import pytest
from support import sh

from dask_slurmpool.model.hostlists import expand, fold


@pytest.mark.parametrize(
    "text",
    ["x[01-100]", "n[8-11,007,098-101],login", "z1,a[2,1]", "r[0-1]b[1,3]"],
)
def test_slurm_expands_a_list_to_the_same_names_and_reads_ours(text):
    names = sh("scontrol", "show", "hostnames", text).split()
    assert expand(text) == names
    assert expand(sh("scontrol", "show", "hostlist", ",".join(names))) == names
    assert sorted(sh("scontrol", "show", "hostnames", fold(names)).split()) == sorted(names)
