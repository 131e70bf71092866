"""The park folder: where it is, what fits, what damage costs, and when its files go."""

import os
import resource
import shutil
import time
from pathlib import Path

import dask
import pytest
from distributed import wait
from distributed.client import FutureCancelledError
from support import empty, eventually, parked_files, start_driver, told

from dask_slurmpool import SettingsError, SlurmCluster
from dask_slurmpool.node import parking
from dask_slurmpool.planning import parking as rules

MIB = 2**20


def test_files_go_with_their_keys_and_the_folder_with_the_pool(pool, park):
    cluster, client = pool()
    values = client.scatter([os.urandom(MIB) for _ in range(8)])
    kept, expected = values[3], values[3].result()
    empty(cluster)
    del values

    def size():
        return sum(path.stat().st_size for path in parked_files(park) if path.suffix != ".part")

    eventually(
        lambda: (
            cluster.ledger.parked.results == 1 and len(parked_files(park)) == 1 and size() < 2 * MIB
        )
    )
    assert kept.result() == expected
    del kept
    eventually(lambda: not parked_files(park))
    cluster.scale(1)
    cluster.wait_for_workers(1)
    last = client.scatter("parked")
    empty(cluster)
    assert last.result() == "parked"
    cluster.close()
    assert not list(park.iterdir())


def test_a_folder_that_a_purge_has_removed_is_made_again(pool, park):
    cluster, client = pool()
    eventually(lambda: cluster.ledger.parked.folder)
    shutil.rmtree(park)
    scattered = client.scatter("kept")
    empty(cluster)
    assert scattered.result() == "kept"


@pytest.mark.parametrize("wanted_by", ["client", "task"])
@pytest.mark.parametrize("damage", ["changed", "cut short", "missing", "swapped"])
def test_a_damaged_file_loses_only_its_own_keys_and_they_are_named(
    pool, park, counted, damage, wanted_by
):
    cluster, client = pool()
    result = client.submit(counted, "hit", "A" * 999, key="hit")
    scattered = client.scatter({"gone": "B" * 999})["gone"]
    wait(result)
    empty(cluster)
    hit = parked_files(park)
    cluster.scale(1)
    wait(spared := client.submit(counted, "spared", "C" * 999))
    empty(cluster)
    (other,) = set(parked_files(park)) - set(hit)
    for path in hit:
        data = path.read_bytes()
        match damage:
            case "changed":
                path.write_bytes(data.replace(b"AA", b"Aa", 1).replace(b"BB", b"Bb", 1))
            case "cut short":
                path.write_bytes(data[:-100])
            case "swapped":
                path.write_bytes(other.read_bytes())
            case "missing":
                path.unlink()
    cluster.scale(1)

    def value(future):
        return (future if wanted_by == "client" else client.submit(str, future)).result(30)

    assert (value(result), value(spared)) == ("A" * 999, "C" * 999)
    with pytest.raises(FutureCancelledError):
        value(scattered)
    assert counted.runs() == ["hit", "hit", "spared"]
    eventually(lambda: told(cluster, "recomputes 'hit'") and told(cluster, "can recompute 'gone'"))


def test_when_not_all_fits_scattered_data_goes_first_and_then_the_costliest(
    pool, counted, tmp_path, monkeypatch
):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("SCRATCH", raising=False)
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setattr(rules, "HOME_LIMIT", 3.5 * MIB)
    cluster, client = pool(2, park_directory=None)
    seconds = {"cheap": 0, "dear": 1, "cheaper": 0, "middling": 0.4}
    results = {
        name: client.submit(lambda n, s: counted(n, bytes(MIB), s), name, s, key=name)
        for name, s in seconds.items()
    }
    scattered = client.scatter(bytes(MIB))
    wait(list(results.values()))
    empty(cluster)
    assert scattered.result() == bytes(MIB)
    assert {name for name, its in results.items() if its.status == "finished"} == {
        "dear",
        "middling",
    }
    assert Path(cluster.ledger.parked.folder).parent == tmp_path / ".cache/dask-slurmpool"
    assert told(cluster, "'cheap'")
    assert told(cluster, "there is no room")


def test_a_quota_loses_only_what_does_not_fit(pool):
    cluster, client = pool()
    client.run(resource.setrlimit, resource.RLIMIT_FSIZE, (3 * MIB, 3 * MIB))
    values = client.scatter({"large": bytes(4 * MIB), **{f"k{i}": bytes(MIB) for i in range(6)}})
    empty(cluster)
    assert values.pop("large").cancelled()
    assert client.gather(values) == dict.fromkeys(values, bytes(MIB))
    assert told(cluster, "Could not save 'large': [Errno 27] File too large")


def test_a_killed_drivers_folder_goes_but_not_that_of_one_that_may_live(pool, park):
    source = f"""
        import time
        from dask_slurmpool import SlurmCluster
        cluster = SlurmCluster(site="local", cores=1, memory="1GiB", n_workers=1,
            park_directory={str(park)!r}, scheduler_options={{"dashboard_address": None}})
        kept = cluster.get_client().scatter("data")
        cluster.scale(0)
        while not cluster.ledger.parked.results or cluster.ledger.allocations:
            time.sleep(0.05)
        print(cluster.ledger.parked.folder)
        input()
        print(kept.result())
    """
    killed, alive = start_driver(source), start_driver(source)
    killed.kill()
    killed.communicate()
    elsewhere, long_ago = (park / f"{parking.PREFIX}abc-{killed.pid}-{n}" for n in (1, 2))
    for path in (elsewhere, long_ago, park / "the user's own"):
        path.mkdir()
        os.utime(path, (0, time.time() - 86400 * (20 if path == elsewhere else 40)))
    pool(0)
    left = {Path(alive.first_line), elsewhere, park / "the user's own"}
    eventually(lambda: set(park.iterdir()) == left, what=lambda: list(park.iterdir()))
    assert alive.communicate("\n")[0].strip() == "data"
    assert not Path(alive.first_line).exists()


def test_with_parking_off_nothing_is_written(pool, counted, tmp_path, monkeypatch):
    monkeypatch.setenv("SCRATCH", str(tmp_path / "scratch"))
    cluster, client = pool(park_directory="False")
    wait(result := client.submit(counted, "a"))
    empty(cluster)
    cluster.scale(1)
    assert (result.result(), counted.runs()) == ("a", ["a", "a"])
    assert not (tmp_path / "scratch").exists()


def test_a_folder_that_cannot_be_made_is_named_and_the_default_is_used(pool, tmp_path, monkeypatch):
    monkeypatch.setenv("SCRATCH", str(tmp_path))
    cluster, client = pool(park_directory="/proc/nowhere")
    eventually(lambda: told(cluster, "/proc/nowhere cannot be used"))
    scattered = client.scatter("kept")
    empty(cluster)
    assert (scattered.result(), Path(cluster.ledger.parked.folder).parent) == ("kept", tmp_path)


def test_park_directory_as_people_type_it(pool, tmp_path, monkeypatch):
    monkeypatch.setenv("WORK", str(tmp_path))
    with dask.config.set({"jobqueue.slurmpool.park-directory": "$WORK/new folder/"}):
        cluster, _ = pool(park_directory=None)
    assert Path(eventually(lambda: cluster.ledger.parked.folder)).parent == tmp_path / "new folder"
    for value, words in (__file__, "is a file"), ("$NO_SUCH/x", r"\$NO_SUCH is not set"):
        with pytest.raises(SettingsError, match=words):
            SlurmCluster(site="local", cores=1, memory="1GiB", park_directory=value)
