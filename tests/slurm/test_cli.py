import subprocess
import tempfile
import zipfile
from pathlib import Path

import pytest
from support import IMAGES, sh


def test_the_demo_runs_in_an_image_that_lacks_this_package():
    output = sh("dask-slurmpool", "demo", "--image", f"{IMAGES}/worker.sif")
    assert "There are 5,761,455 primes below 100,000,000." in output
    assert "4 sieve, 1 tally" in output


def test_a_base_with_another_python_is_refused_and_nothing_is_left(tmp_path):
    command = ["dask-slurmpool", "image", "new.sif", "--base", f"{IMAGES}/python312.sif"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 1
    assert "The image has Python 3.12." in done.stderr
    assert "Choose a --base whose python3 is 3.11" in done.stderr
    assert list(tmp_path.iterdir()) == []


@pytest.mark.long
@pytest.mark.timeout(900)
def test_an_ordinary_user_builds_an_image_in_which_workers_find_the_requirements(make, shared):
    """No index can be reached from here, so the base has Dask and the requirement is a file."""
    folder = shared / "a, 'b'"
    folder.mkdir()
    with zipfile.ZipFile(folder / "mine-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("mine.py", "")
        wheel.writestr("mine-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: mine\nVersion: 1")
        wheel.writestr("mine-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr("mine-1.dist-info/RECORD", "")
    (folder / "needs.txt").write_text("./mine-1-py3-none-any.whl\n")
    image, base = folder / "new.sif", f"{IMAGES}/worker.sif"
    sh("dask-slurmpool", "image", image, "--base", base, "-r", folder / "needs.txt")

    _, client = make(image=image, n_workers=1)
    found = client.submit(lambda: __import__("mine").__file__).result()
    assert found == "/opt/python/lib/python3.11/site-packages/mine.py"


@pytest.fixture
def shared():
    with tempfile.TemporaryDirectory(dir=Path.home()) as folder:
        yield Path(folder)
