"""A lasting pool, and the commands that act on one, with this machine as the site."""

import os
import pty
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import dask.array as da
import pytest
from click.testing import CliRunner
from distributed import Client, fire_and_forget, wait
from distributed.core import Status
from support import cli, eventually, has_ended, start_driver

from dask_slurmpool import SettingsError, SlurmCluster, SlurmPoolError, WorkerKind
from dask_slurmpool.cli import main
from dask_slurmpool.remote import records

SAMPLES = Path(__file__).parents[1] / "samples"

# A name is text, in every path and command.
NAME = "../-é $(touch x) '%j"
LASTING = {
    "name": NAME,
    "shutdown_on_close": False,
    "site": "local",
    "cores": 1,
    "memory": "512MiB",
    "scheduler_options": {"dashboard_address": None},
}


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("SCRATCH", raising=False)
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    return tmp_path


@pytest.fixture(autouse=True)
def _no_pool_is_left(home, stops_pools):
    pass


def files(home):
    return [file for file in home.glob("**/dask-slurmpool/**/*") if file.is_file()]


def test_it_outlives_a_killed_driver_and_close_and_serves_several_at_once(home):
    with start_driver(f"""
        from dask_slurmpool import SlurmCluster
        client = SlurmCluster(n_workers=1, **{LASTING!r}).get_client()
        client.publish_dataset(answer=client.submit(abs, -42))
        print("published")
        input()
    """) as driver:
        driver.kill()
    same = LASTING | {"memory": "0.5GiB"}
    with SlurmCluster(**same) as first, first.get_client() as client:
        assert client.get_dataset("answer").result() == 42
        for _ in range(2):  # as when a cell is run again
            first.add_kind("more", WorkerKind(cores=1, memory="512MiB"))
        with SlurmCluster.from_name(NAME) as second:
            second.scale(1, kind="more")
            eventually(lambda: len(first.observed) == len(second.observed) == 2)
            with second.get_client() as its_own:
                assert its_own is not client
    with pytest.raises(SlurmPoolError, match="The cluster is closed"):
        first.scale(0)
    with pytest.raises(SlurmPoolError, match="its pool goes on"):
        first.shutdown()
    assert [kind["running"] for kind in cli("status", NAME)["kinds"].values()] == [1, 1]

    with pytest.raises(SettingsError, match=r"other settings of: env, memory\. .*from_name"):
        SlurmCluster(**LASTING | {"memory": "1GiB", "env": {"A": "secret"}})
    with pytest.raises(SettingsError, match="other settings of: shutdown_on_close"):
        SlurmCluster(**LASTING | {"shutdown_on_close": True, "server": "login"})

    pid = cli("status", NAME)["pid"]
    watching, ending = SlurmCluster.from_name(NAME), SlurmCluster.from_name(NAME)
    Client(ending).shutdown()
    eventually(lambda: watching.status == Status.closed and has_ended(pid))
    with pytest.raises(SlurmPoolError, match=r"closed\. The pool .* it was shut down"):
        watching.scale(1)
    with pytest.raises(SlurmPoolError, match="There is no pool named"):
        SlurmCluster.from_name(NAME)
    assert not files(home)


def test_callers_at_once_get_one_pool():
    program = (
        "from dask_slurmpool import SlurmCluster; print(flush=True); input()\n"
        f"print(SlurmCluster(**{LASTING!r}).job_name)"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    callers = [subprocess.Popen([sys.executable, "-c", program], **pipes) for _ in range(3)]
    for caller in callers:
        caller.stdout.readline()
    for caller in callers:
        caller.stdin.write(b"\n")
        caller.stdin.flush()
    names = {caller.communicate()[0].decode().strip() for caller in callers}
    assert names == {pool["job_name"] for pool in cli("list")}
    assert len(names) == 1


def test_a_running_task_keeps_it_and_neither_a_tasks_client_nor_a_look_does(home):
    def wait_for(file):
        __import__("distributed").get_client()
        while not os.path.exists(file):  # noqa: PTH110
            time.sleep(0.05)

    with SlurmCluster(**LASTING, no_client_timeout=2) as cluster, cluster.get_client() as client:
        cluster.scale(1)
        fire_and_forget(client.submit(wait_for, str(home / "go")))
        eventually(lambda: any(client.processing().values()))
    time.sleep(4)  # the passing of time is what is tested
    assert cli("status", NAME)["state"] == "running"
    (home / "go").touch()

    def ended():
        ran = CliRunner().invoke(main, ["status", NAME])
        return "ended at" in ran.output and ran.output

    assert "it had no client and ran no task for 2 s" in eventually(ended)
    with pytest.raises(SlurmPoolError, match="no_client_timeout"):
        SlurmCluster.from_name(NAME)


def test_the_commands_tell_a_live_pool_from_a_hung_one_and_a_dead_one(home, said):
    SlurmCluster(**LASTING).close()
    assert cli("scale", NAME, "1") == {"name": NAME, "kind": "default", "workers": 1}
    eventually(lambda: cli("status", NAME)["kinds"]["default"]["running"] == 1)
    assert "Job 1 holds localhost" in cli("logs", NAME)["server"]
    assert "default" in cli("report", NAME)["kinds"]
    eventually(lambda: "Core-hours" in CliRunner().invoke(main, ["report", NAME]).output)
    assert f"{NAME}  running  login" in CliRunner().invoke(main, ["list"]).output
    for words, error in {
        ("scale", NAME, "1", "--kind=defualt"): "Did you mean 'default'?",
        ("status", NAME[:-1]): f"Did you mean {NAME!r}?",
    }.items():
        ran = CliRunner().invoke(main, words)
        assert (ran.exit_code, error in ran.output) == (1, True)

    os.kill(pid := cli("status", NAME)["pid"], signal.SIGKILL)
    eventually(lambda: has_ended(pid))
    assert [pool["state"] for pool in cli("list")] == ["dead"]
    assert "was killed or has crashed" in CliRunner().invoke(main, ["scale", NAME, "1"]).output
    assert "Job 1 holds localhost" in cli("logs", NAME)["server"]

    SlurmCluster(**LASTING).close()
    assert "what it had not saved is lost" in " ".join(said)
    os.kill(pid := cli("status", NAME)["pid"], signal.SIGSTOP)
    assert [pool["state"] for pool in cli("list")] == ["unresponsive"]
    assert cli("stop", NAME)["reason"] == "its server had to be killed"
    eventually(lambda: has_ended(pid))
    assert not files(home)
    assert not Path("x").exists()


def test_a_saved_dataset_outlasts_a_restart_a_wrong_environment_and_a_missing_folder(home, said):
    class Fussy:
        def __reduce__(self):
            return Path.read_text, (home / "needed",)

    def stop():
        cli("stop", NAME)
        assert cli("status", NAME)["saved"] == ["fussy"]

    (home / "needed").write_text("loaded")
    with SlurmCluster(**LASTING, n_workers=1) as cluster, cluster.get_client() as client:
        wait(fussy := client.submit(Fussy))
        client.publish_dataset(fussy=fussy)
    stop()
    (home / "needed").rename(home / "away")
    with SlurmCluster.from_name(NAME) as cluster, cluster.get_client() as client:
        with pytest.raises(SlurmPoolError, match=r"cannot unpickle.*FileNotFoundError"):
            client.submit(id, client.get_dataset("fussy")).result(30)
        client.restart()
    stop()
    (folder,) = home.glob("**/slurmpool-saved-*")
    folder.rename(home / "unmounted")
    with SlurmCluster(**LASTING):
        (home / "unmounted").rename(folder)
    stop()
    (home / "away").rename(home / "needed")
    with SlurmCluster(site="local", cores=1, memory="1GiB", name=NAME):
        assert "This is not the pool" in said[-1]
    with SlurmCluster.from_name(NAME) as cluster, cluster.get_client() as client:
        assert client.get_dataset("fussy").result() == "loaded"


def test_finished_datasets_are_saved_whenever_it_ends_unasked(home, said):
    with SlurmCluster(**LASTING, no_client_timeout=1) as cluster, cluster.get_client() as client:
        cluster.add_kind("later", {"cores": 1, "memory": "512MiB"})
        cluster.scale(1)
        wait(array := da.arange(1000, chunks=100).persist())
        never = client.submit(abs, 1, workers="127.0.0.1:9")
        client.publish_dataset(array=array, scattered=client.scatter("kept"), never=never)
        pid = cli("status", NAME)["pid"]
    eventually(lambda: has_ended(pid))
    [pool] = cli("list")
    assert (pool["state"], pool["saved"]) == ("ended", ["array", "scattered"])
    assert not list(home.glob("**/slurmpool-parked-*"))

    with SlurmCluster.from_name(NAME) as cluster, cluster.get_client() as client:
        unsaved = "Not saved: never (only 0 of its 1 parts were finished); 1 task had not finished."
        assert unsaved in " ".join(said)
        assert (list(cluster.ledger.kinds), cluster.ledger.nodes) == (["default", "later"], ())
        assert client.get_dataset("array").sum().compute() == sum(range(1000))
        client.unpublish_dataset("array")
        client.publish_dataset(more=client.scatter("more"))
        os.kill(cli("status", NAME)["pid"], signal.SIGTERM)
        eventually(lambda: cluster.status == Status.closed)
        assert said[-1].endswith("SIGTERM. Saved for the next pool of that name: scattered, more.")

    # A killed server loses nothing that was saved before it.
    with SlurmCluster(**LASTING | {"memory": "1GiB"}):
        os.kill(cli("status", NAME)["pid"], signal.SIGKILL)
    with SlurmCluster(**LASTING) as cluster, cluster.get_client() as client:
        assert [client.get_dataset(name).result() for name in ("scattered", "more")] == [
            "kept",
            "more",
        ]

    assert cli("stop", NAME)["saved"] == ["scattered", "more"]  # with nobody to ask
    for answer, is_kept in (b"\n", True), (b"y\n", False):
        keyboard, terminal = pty.openpty()
        os.write(keyboard, answer)
        command = [sys.executable, "-m", "dask_slurmpool", "stop", NAME]
        ran = subprocess.run(command, stdin=terminal, capture_output=True, text=True, check=True)
        os.close(keyboard), os.close(terminal)
        assert "Delete its saved datasets (scattered, more)?" in ran.stderr
        assert bool(files(home)) == is_kept


def test_what_the_first_release_wrote_is_opened(home, said):
    """The samples stay as they are. A new version of a format gets samples of its own."""
    saved = shutil.copytree(SAMPLES / "saved-1", home / "slurmpool-saved-1")
    (folder := records.folder_of("era5")).mkdir(parents=True)
    text = (SAMPLES / "record-1.json").read_text().replace("/scratch/user", str(home))
    (folder / "record-1.json").write_text(text)
    [pool] = cli("list")
    assert (pool["name"], pool["state"], pool["saved"]) == ("era5", "ended", ["array", "values"])

    with SlurmCluster(**LASTING | {"name": "era5"}) as cluster, cluster.get_client() as client:
        assert "Not saved: slow (only 0 of its 1 parts were finished)" in " ".join(said)
        assert client.get_dataset("array").result().tolist() == [0, 1, 2]
        assert client.gather(client.get_dataset("values")) == {"a": [1, "two"], "b": 3.5}
        cluster.shutdown()
    assert not saved.exists()


@pytest.mark.parametrize(
    ("text", "words"), [('{"version": 2}', "of a later release"), ('{"vers', "is damaged")]
)
def test_a_record_that_cannot_be_read_is_named_and_left_alone(text, words, said):
    (folder := records.folder_of(NAME)).mkdir(parents=True)
    (folder / "record-1.json").write_text(text)
    with pytest.raises(SlurmPoolError, match=words):
        SlurmCluster(**LASTING)
    assert cli("list") == []
    assert words in said[-1]
    assert (folder / "record-1.json").read_text() == text
    shutil.rmtree(folder)
