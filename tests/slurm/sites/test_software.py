"""Images, paths and variables, on their way to a worker."""

import os
import shutil
import site
import sys
from pathlib import Path

import pytest
from docker_slurm import NODES, apptainer_missing
from support import IMAGES, sh

from dask_slurmpool import LaunchError, WorkerKind

IMAGE = f"{IMAGES}/worker.sif"
AWKWARD = "a b, 'c' \"d\" $(touch run) `e` $HOME é;%j"


def humanize_version(client):
    return client.submit(lambda: __import__("humanize").__version__).result(60)


def test_the_images_package_wins_over_the_hosts(make, folder, monkeypatch):
    user_site = Path(site.getusersitepackages())
    user_site.mkdir(parents=True, exist_ok=True)
    impostors = [place / "humanize.py" for place in (folder, user_site)]
    monkeypatch.setenv("PYTHONPATH", str(folder))
    monkeypatch.syspath_prepend(folder)
    try:
        for file in impostors:
            file.write_text("__version__ = 'host'")
        cluster, client = make(image=IMAGE, job_script_prologue=[f"export PYTHONPATH={folder}"])
        cluster.scale(1)
        assert humanize_version(client) == "4.12.3"
    finally:
        impostors[1].unlink()


@pytest.mark.parametrize(
    ("directory", "words", "image"),
    [
        ("/opt/sw/scratch", "folder /opt/sw/scratch is unusable", None),
        ("$NOT_SET/x", r"\$NOT_SET, which is not set", None),
        pytest.param("/opt/sw", "folder /opt/sw.* is unusable", IMAGE, marks=pytest.mark.long),
    ],
)
def test_an_unusable_scratch_folder_is_named(make, directory, words, image):
    cluster, _ = make(local_directory=directory, image=image, cores=16, processes=1)
    cluster.scale(3)  # one bad node would only be avoided
    with pytest.raises(LaunchError, match=words):
        cluster.wait_for_workers(1, timeout=120)


@pytest.mark.parametrize(
    "way",
    [{"launcher": "ssh"}, {"launcher": "srun", "submit": "sbatch"}, {"site": "ssh://login"}],
    ids=["salloc-ssh", "sbatch-srun", "over-ssh"],
)
def test_awkward_text_arrives_unchanged(make, folder, monkeypatch, way):
    def seen():
        from distributed import get_worker

        worker = get_worker()
        return os.environ["TEXT"], str(Path.cwd()), worker.local_directory, worker.name

    (place := folder / AWKWARD).mkdir()
    (place / "data").write_text("found")
    (image := place / "image.sif").symlink_to(IMAGE)
    monkeypatch.chdir(place)
    scratch = folder / "scratch, 'é' \"x\" $(touch run)"
    kinds = {
        AWKWARD: WorkerKind(cores=1, memory="1GiB"),
        "boxed": WorkerKind(cores=1, memory="1GiB", image=image.name, binds=[(place, "/mnt/a, é")]),
    }
    cluster, client = make(
        kinds=kinds,
        env={"TEXT": AWKWARD + "\n\\"},
        job_name="é 'run' $(touch run)",
        local_directory=scratch,
        log_directory="logs",
        **way,
    )
    for kind in kinds:
        cluster.scale(1, kind=kind)
    cluster.wait_for_workers(2, timeout=90)
    for kind in kinds:
        text, directory, local, name = client.submit(seen, resources={kind: 1}, pure=False).result()
        assert (text, directory) == (AWKWARD + "\n\\", str(place))
        assert Path(local).is_relative_to(scratch)
        assert name.startswith(kind)
    read = client.submit(Path("/mnt/a, é/data").read_text, resources={"boxed": 1})
    assert read.result() == "found"
    assert sh("squeue", "--noheader", "--format=%j").startswith("é 'run' $(touch run)-")
    assert not [*folder.rglob("run"), *Path.home().glob("run")]


def test_apptainer_comes_from_a_module_and_the_error_says_so(make):
    with apptainer_missing(*NODES):
        cluster, _ = make(image=IMAGE)
        cluster.scale(1)
        with pytest.raises(LaunchError, match="module load apptainer"):
            cluster.wait_for_workers(1, timeout=120)
        cluster, client = make(image=IMAGE, job_script_prologue=["module load apptainer"])
        cluster.scale(1)
        assert humanize_version(client) == "4.12.3"


@pytest.fixture
def cache():
    folder = Path.home() / ".cache/dask-slurmpool/images"
    shutil.rmtree(folder, ignore_errors=True)
    yield folder
    shutil.rmtree(folder, ignore_errors=True)


def test_an_image_that_cannot_be_pulled_costs_no_job(make, folder, cache):
    (folder / "image.tar").write_text("no archive")
    before = sh("squeue", "--states=all", "--format=%A")
    cluster, _ = make(image=f"oci-archive:{folder}/image.tar")
    cluster.scale(1)
    with pytest.raises(LaunchError, match=r"(?s)could not be pulled.*FATAL"):
        cluster.wait_for_workers(1, timeout=60)
    assert set(sh("squeue", "--states=all", "--format=%A").split()) <= set(before.split())
    assert not list(cache.glob("*.sif"))


@pytest.mark.long
@pytest.mark.timeout(900)
@pytest.mark.parametrize("puller", ["login", "node"])
def test_a_remote_image_is_pulled_once_for_all_nodes_and_clusters(make, wrapper, cache, puller):
    spy = wrapper(
        "apptainer",
        f'[ "$HOSTNAME" = login ] && [ {puller} = node ] && exit 127\n'
        'echo "$1 $HOSTNAME" >>calls; cd - >/dev/null; exec apptainer "$@"',
    )
    arguments = {"image": f"oci-archive:{IMAGES}/worker-oci.tar", "commands": {"apptainer": spy}}
    for number in (2, 1):
        cluster, client = make(cores=16, processes=1, **arguments)
        cluster.scale(number)
        cluster.wait_for_workers(number, timeout=800)
        assert set(client.run(lambda: sys.prefix).values()) == {"/opt/python"}
        cluster.close()
    calls = [line.split() for line in (spy.parent / "calls").read_text().splitlines()]
    assert [verb for verb, _ in calls] == ["build", "exec", "exec", "exec"]
    assert calls[0][1].startswith(puller)
    assert len(list(cache.glob("*.sif"))) == 1
