import functools

import pytest


@pytest.fixture
def make(make):
    """These tests are about what happens on the nodes. `sites/test_sharing.py` is about parts."""
    return functools.partial(make, exclusive=True)
