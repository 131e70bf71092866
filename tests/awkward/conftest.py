"""These tests run as an ordinary user on the login node of the awkward site."""

from pathlib import Path

import pytest
from docker_slurm import MODULE_PYTHON
from slurm.conftest import _nothing_leaks, folder  # noqa: F401
from slurm.sites.conftest import jwt  # noqa: F401


@pytest.fixture(autouse=True, scope="session")
def _awkward_site():
    assert Path(MODULE_PYTHON).exists(), "start it with SLURM_SITE=awkward containers/slurm up"
