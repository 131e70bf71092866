"""Shell that finds Apptainer, fetches an image, and runs a command in it."""

import csv
import hashlib
import io
import shlex
from pathlib import Path

from ..model.kinds import Bind, Software
from ..settings.cluster import Settings
from ..settings.kinds import is_remote

MISSING = 96
NO_IMAGE = 95
_NOT_FOUND = 127  # the shell's
# As in node/hardware.py: beside NVIDIA cards that the job can use, /dev/kfd is an integrated GPU.
_GPU_OPTION = """\
gpu_option=--nv
[ -e /dev/kfd ] && gpu_option=--rocm
"""
_UNLESS_NVIDIA = """\
for device in /dev/nvidia[0-9]*; do [ -r "$device" ] && gpu_option=--nv; done
"""


def find(settings: Settings) -> str:
    """Shell that defines the array `apptainer`, or exits."""
    if "apptainer" in settings.commands:
        return f"apptainer=({shlex.join(settings.command('apptainer'))})"
    message = (
        "Neither apptainer nor singularity is on the PATH. Load it in `job_script_prologue`, "
        "as in ['module load apptainer'], or give its path in `commands`."
    )
    return (
        'apptainer=("$(command -v apptainer || command -v singularity)") ||\n'
        f"    {{ echo {shlex.quote(message)} >&2; exit {MISSING}; }}"
    )


def fetch(image: str) -> str:
    """Shell that sets `image` to a file that can be run, or exits."""
    if not is_remote(image):
        return (
            f"image={shlex.quote(image)}\n"
            f'[ -r "$image" ] || {{ echo "The image $image is not there." >&2; exit {NO_IMAGE}; }}'
        )
    # The lock and the rename let any number of processes ask at once, and one pull.
    return f"""\
image=~/.cache/dask-slurmpool/images/{_digest(image)}.sif
[ -e "$image" ] || (
    mkdir -p "${{image%/*}}" && exec 9>"$image.lock" && flock 9
    [ -e "$image" ] && exit
    part=$image.$(uname -n).$$.part  # some file systems have no locks
    trap 'rm -f "$part"' EXIT
    "${{apptainer[@]}}" build --force "$part" {shlex.quote(image)} && mv "$part" "$image"
) </dev/null >&2 || exit $(($? == {_NOT_FOUND} ? {MISSING} : {NO_IMAGE}))"""


def prefix(software: Software, amd_granted: bool = False) -> str:
    """Shell that, with a command after it, replaces the shell with that command in the image."""
    mounts = shlex.join(word for bind in software.binds for word in ("--mount", mount(bind)))
    choose, gpus = "", ""
    if software.uses_gpus:
        choose, gpus = _GPU_OPTION + ("" if amd_granted else _UNLESS_NVIDIA), '"$gpu_option" '
    return f"""\
{choose}unset PYTHONPATH PYTHONHOME
export PYTHONNOUSERSITE=1 APPTAINER_NO_EVAL=1 SINGULARITY_NO_EVAL=1
scratch=${{DASK_SLURMPOOL_SCRATCH//'"'/'""'}}
exec "${{apptainer[@]}}" exec {gpus}{mounts} \\
    ${{scratch:+--mount "type=bind,\\"src=$scratch\\",\\"dst=$scratch\\""}} "$image\""""


def mount(bind: Bind) -> str:
    """--mount takes CSV, so unlike --bind it can carry commas and colons."""
    fields = ["type=bind", f"src={bind.source}", f"dst={bind.target}", *["ro"] * bind.read_only]
    line = io.StringIO()
    csv.writer(line).writerow(fields)
    return line.getvalue().removesuffix("\r\n")


def _digest(image: str) -> str:
    """An archive that is written again is a new image; a tag that moves is not noticed."""
    archive = Path(image.partition(":")[2])
    stamp = archive.stat().st_mtime_ns if "://" not in image and archive.exists() else ""
    return hashlib.sha256(f"{image}{stamp}".encode()).hexdigest()[:24]
