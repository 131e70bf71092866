import pytest
from support import sh


@pytest.fixture
def jwt(monkeypatch):
    """A token in SLURM_JWT."""
    token = sh("scontrol", "token").removeprefix("SLURM_JWT=")
    monkeypatch.setenv("SLURM_JWT", token)
    return token
