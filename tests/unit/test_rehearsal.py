"""The rehearsal hides its own failures, so its steps are tested apart from it."""

import asyncio

import psutil
import pytest

from dask_slurmpool.network import keys
from dask_slurmpool.node import rehearsal
from dask_slurmpool.node.keys import unpack


@pytest.mark.parametrize("tls", [True, False])
def test_the_talk_works_and_leaves_no_thread_or_socket_to_be_forked(tls):
    security = unpack(keys.pack(keys.make(), "worker") if tls else None)

    def held():
        process = psutil.Process()
        return {thread.id for thread in process.threads()} | set(process.net_connections("tcp"))

    before = held()
    asyncio.run(rehearsal.talk(security))
    assert held() <= before


def test_the_routes_are_built_without_a_worker():
    assert any(
        rule.matcher.regex.match("/health") for rule in rehearsal.routes().wildcard_router.rules
    )
