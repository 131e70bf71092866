import asyncio

from dask_slurmpool.launch.logs import Logs


async def test_a_log_directory_that_vanishes_ends_the_files_and_nothing_else(tmp_path):
    logs = Logs(str(tmp_path / "gone"), "pool")
    logs.add("worker", "first\n")
    await asyncio.sleep(0)  # the first write is under way when more comes
    logs.add("worker", "second\n")
    await logs.close()
    assert logs.tail("worker") == "first\nsecond"
