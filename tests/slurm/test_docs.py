"""Every Python block of the manual runs by itself, and so does each file of examples/."""

import re
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import nbclient
import nbformat
import pytest
from support import IMAGES

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```$", re.M | re.S)


def examples():
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))):
        for number, block in enumerate(BLOCK.finditer(page.read_text()), 1):
            yield pytest.param(textwrap.dedent(block[2]), id=f"{page.name}-{number}")
    for script in sorted(ROOT.glob("examples/*.py")):
        yield pytest.param(script.read_text(), id=script.name)


@pytest.fixture
def folder():
    """A working directory that nodes see too, with the images that the manual names."""
    with tempfile.TemporaryDirectory(dir=Path.home()) as made:
        for name, image in {"analysis": "worker", "etl": "worker", "torch": "other"}.items():
            Path(made, f"{name}.sif").symlink_to(f"{IMAGES}/{image}.sif")
        yield Path(made)


@pytest.mark.parametrize("source", list(examples()))
def test_each_example_runs(source, folder):
    (folder / "example.py").write_text(source)
    subprocess.run([sys.executable, "example.py"], cwd=folder, check=True, timeout=150)


def test_the_example_notebook_runs_and_shows_the_pool(folder):
    notebook = nbformat.read(ROOT / "examples/pool.ipynb", as_version=4)
    nbclient.execute(notebook, cwd=str(folder), timeout=120)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    shown = [output.data for output in outputs if "data" in output]
    texts = [data["text/plain"] for data in shown]
    assert any("application/vnd.jupyter.widget-view+json" in data for data in shown)
    assert any(text.startswith("4 of 4 simulate workers running, 0 starting") for text in texts)
    assert "'pi is about 3.14'" in texts
    assert any("4 simulate" in output.get("text", "") for output in outputs)
