import importlib.metadata

import click
import pytest
from click.testing import CliRunner

from dask_slurmpool.cli import main, recipe
from dask_slurmpool.cli.options import cluster_options


def test_set_reads_values_as_they_are_meant():
    got = []
    command = click.command("try")(cluster_options(lambda arguments: got.append(arguments)))
    pairs = "walltime=1:30:00", "max-nodes=2", "exclusive=false", "binds=[/a, /b]", "job_name=a=b"
    CliRunner().invoke(command, ["--account=007", *(f"--set={pair}" for pair in pairs)])
    assert got == [
        {
            "account": "007",
            "walltime": "1:30:00",
            "max_nodes": 2,
            "exclusive": False,
            "binds": ["/a", "/b"],
            "job_name": "a=b",
        }
    ]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("demo --site mars", "give 'local', 'ssh://user@login'"),
        ("demo --set launcher", "write 'launcher' as NAME=VALUE"),
        ("demo --set binds=[", "the value of binds is not YAML"),
        ("demo --set partition=a", "Did you mean 'queue'?"),
        ("doctor --site local --wait soon", "--wait"),
        ("image there.sif", "--force replaces it"),
        ("image nowhere/new.sif", "no folder that you can write to"),
        ("image new.sif -r absent.txt", "does not exist"),
        ("image new.sif -e there.sif", "no list of `dependencies`"),
        ("image new.sif", "module load apptainer"),
    ],
)
def test_bad_input_gets_a_message_and_no_traceback(line, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    (tmp_path / "there.sif").write_text("text")
    result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
    assert result.exit_code != 0
    assert words in result.output


def test_an_image_gets_the_clients_versions_unless_the_user_names_another():
    pins = recipe.pins(["Toolz<0.12", "tornado  # >= anything", "dask==1"])
    for name in ("dask", "distributed", "tornado"):
        assert f"{name}=={importlib.metadata.version(name)}" in pins
    assert not [pin for pin in pins if pin.startswith("toolz")]


def test_a_conda_environment_gets_the_clients_python(tmp_path):
    file = tmp_path / "environment.yml"
    file.write_text("name: mine\ndependencies: [gdal, 'conda-forge::numpy=1', {pip: [toolz==1]}]")
    environment = recipe.read_environment(file)
    assert environment["dependencies"][:3] == [f"python={recipe.PYTHON}", "pip", "gdal"]
    pinned = {pin.partition("=")[0] for pin in recipe.pins(recipe.requested_in(environment))}
    assert pinned & {"numpy", "toolz", "tornado"} == {"tornado"}
