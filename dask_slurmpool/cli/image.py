"""`dask-slurmpool image`: build a SIF that matches this client, with no privileges.

A definition file's %post section needs root or fakeroot. So the base is unpacked into a folder
that the user owns, packages are installed there, and the folder is packed again.
"""

import os
import re
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import click
import yaml

from ..launch.apptainer import mount
from ..model.kinds import Bind
from . import recipe

_FILE = click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path)
# Where the image has its conda environment, and where it sees the user's files while it is built.
_PREFIX = "/opt/dask-env"
_INPUT, _WORK = "/.input", "/.work"
_CREATE = f"""\
tool=$(command -v micromamba || command -v mamba || command -v conda) ||
    {{ echo "The base image has no micromamba, mamba or conda." >&2; exit 1; }}
export CONDA_PKGS_DIRS={_WORK}/packages CONDA_ALWAYS_YES=true
"$tool" env create --quiet --prefix {_PREFIX} --file "$1"
"""


@click.command()
@click.argument("output", type=click.Path(dir_okay=False, resolve_path=True, path_type=Path))
@click.option("-r", "--requirements", type=_FILE, help="A pip requirements file to install too.")
@click.option("-e", "--environment", type=_FILE, help="A conda environment file to install too.")
@click.option("--base", help="The image to start from. Default: Python's, or Miniforge's with -e.")
@click.option("--force", is_flag=True, help="Replace OUTPUT if it is there.")
def image(
    output: Path, requirements: Path | None, environment: Path | None, base: str | None, force: bool
) -> None:
    """Build the SIF file OUTPUT, with this client's versions of Python and Dask."""
    if output.exists() and not force:
        raise click.ClickException(f"{output} is there already. --force replaces it.")
    if not os.access(output.parent, os.W_OK):
        raise click.ClickException(f"{output.parent} is no folder that you can write to.")
    conda = recipe.read_environment(environment) if environment else None
    requested = recipe.requested_in(conda) if conda else []
    if requirements:
        requested += requirements.read_text(errors="replace").splitlines()
    program = shutil.which("apptainer") or shutil.which("singularity")
    if not program:
        raise click.ClickException(
            "Neither apptainer nor singularity is on the PATH. Try `module load apptainer`."
        )
    with tempfile.TemporaryDirectory(dir=os.environ.get("APPTAINER_TMPDIR")) as work:
        folder = _Sandbox(program, Path(work))
        folder.unpack(base or recipe.default_base(bool(conda)))
        if conda and environment:
            folder.create_environment(yaml.safe_dump(conda), environment.parent)
        folder.check_python()
        folder.install(recipe.pins(requested), requirements)
        folder.pack(output)
    click.echo(f"Built {output}. Try it: dask-slurmpool doctor --image {shlex.quote(str(output))}")


class _Sandbox:
    """An image that is unpacked into a folder, where packages can be installed."""

    def __init__(self, program: str, work: Path) -> None:
        self._program, self._work, self._root = program, work, work / "root"

    def unpack(self, base: str) -> None:
        self._apptainer(
            f"Unpacking {base}",
            "Check the name. Where no registry can be reached, give a local image as --base.",
            *("build", "--sandbox", "--fix-perms", "--", str(self._root), base),
        )
        # Apptainer cannot make mount points in a folder that it runs as writable.
        for place in (_INPUT, _WORK):
            self._inside(place).mkdir()

    def create_environment(self, content: str, workdir: Path) -> None:
        (self._work / "environment.yml").write_text(content)
        self._run(
            "Creating the conda environment",
            f"Check the file. It must allow Python {recipe.PYTHON}, as the client has.",
            ["sh", "-c", _CREATE, "sh", f"{_WORK}/environment.yml"],
            workdir,
        )
        # Apptainer reads these in order, so this one overrides the base's.
        self._inside("/.singularity.d/env/92-dask.sh").write_text(
            f'export PATH="{_PREFIX}/bin:$PATH"\n'
        )

    def check_python(self) -> None:
        code = (
            "import sys; here = '%d.%d' % sys.version_info[:2]; "
            "sys.exit(here != sys.argv[1] and 'The image has Python %s.' % here)"
        )
        self._run(
            "Checking the image's Python",
            f"Choose a --base whose python3 is {recipe.PYTHON}, as the client's is.",
            ["python3", "-c", code, recipe.PYTHON],
        )

    def install(self, pins: list[str], requirements: Path | None) -> None:
        pip = ["python3", "-m", "pip", "install", "--quiet", "--no-cache-dir"]
        more = ["--requirement", f"{_INPUT}/{requirements.name}"] if requirements else []
        self._run(
            f"Installing {' '.join(pins)}" + (f" and {requirements.name}" if requirements else ""),
            "pip must reach a package index, and the requirements must allow the client's Dask.",
            [*pip, *pins, *more],
            requirements and requirements.parent,
        )

    def pack(self, output: Path) -> None:
        for place in (_INPUT, _WORK):
            self._inside(place).rmdir()
        # Built under another name and renamed, since running workers may have the old one open.
        with tempfile.TemporaryDirectory(dir=output.parent, prefix=".image-") as staging:
            built = Path(staging, output.name)
            advice = "Is there room? APPTAINER_TMPDIR names another folder to work in."
            self._apptainer("Packing the image", advice, "build", str(built), str(self._root))
            built.replace(output)

    def _inside(self, path: str) -> Path:
        return self._root / path.lstrip("/")

    def _run(self, step: str, advice: str, argv: list[str], workdir: Path | None = None) -> None:
        """`workdir` is the working directory, so that a file can refer to others beside it."""
        binds = Bind(str(self._work), _WORK, False), Bind(str(workdir or self._work), _INPUT, False)
        self._apptainer(
            step,
            advice,
            # A site's own mounts have no mount points here, and the user's home would leak in.
            *("exec", "--writable", "--no-mount", "home,cwd,hostfs,bind-paths", "--pwd", _INPUT),
            *(word for bind in binds for word in ("--mount", mount(bind))),
            *(str(self._root), "env", "-u", "PYTHONPATH", "-u", "PYTHONHOME", "PYTHONNOUSERSITE=1"),
            *(
                f"HOME={_WORK}",
                f"TMPDIR={_WORK}",
                "PIP_USER=0",
                "PIP_DISABLE_PIP_VERSION_CHECK=1",
                "PIP_BREAK_SYSTEM_PACKAGES=1",
                *argv,
            ),
        )

    def _apptainer(self, step: str, advice: str, *arguments: str) -> None:
        click.echo(f"{step}.")
        # The user's usual mounts are left out for the same reason as the site's.
        environment = {
            name: value
            for name, value in os.environ.items()
            if not re.fullmatch("(APPTAINER|SINGULARITY)_(BIND|BINDPATH|MOUNT)", name)
        }
        argv = [self._program, "--silent", *arguments]
        if subprocess.run(argv, stdin=subprocess.DEVNULL, env=environment, check=False).returncode:
            raise click.ClickException(f"{step} failed, for the reason above. {advice}")
