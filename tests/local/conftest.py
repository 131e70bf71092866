import pytest

from dask_slurmpool.model.tunables import OWN_MEMORY
from dask_slurmpool.slurm import local


@pytest.fixture
def machine(monkeypatch):
    """Sets how many cores, and how many MiB for workers, the local site says that it has."""

    def machine(cores, mebibytes):
        monkeypatch.setattr(local, "CPU_COUNT", cores)
        monkeypatch.setattr(local, "MEMORY_LIMIT", mebibytes * 2**20 + OWN_MEMORY)

    return machine
