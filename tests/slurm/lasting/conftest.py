import pytest


@pytest.fixture(autouse=True)
def _no_pool_is_left(_nothing_leaks, stops_pools):
    pass
