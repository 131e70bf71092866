"""The files that --output and --error name, from sbatch's file name patterns."""

import re

from ..model.kinds import Kind
from ..node.protocol import OutputFile

_NO_ARRAY = "4294967294"
_WIDEST = 10
_USER = "\0"  # only the node knows the user's name


class OutputFiles:
    """Names the files of a pool's workers. Many workers share one, so each is emptied only once."""

    def __init__(self) -> None:
        self._opened: set[tuple[str, ...]] = set()

    def of(self, kind: Kind, job_id: str, node: str, directory: str) -> list[OutputFile]:
        """For one worker. Where both streams go to one file, only the error's is given."""
        job, chdir = kind.job, kind.software.start.chdir or ""
        patterns = {"output": job.output, "error": job.error}
        files = []
        for stream, pattern in patterns.items():
            if not pattern or (stream == "output" and job.output == job.error):
                continue
            name = expand(pattern, job_id, job.name, node)
            key = directory, chdir, name
            files.append(
                OutputFile(
                    stream=stream,
                    option="output" if pattern == job.output else "error",
                    directory=directory,
                    chdir=chdir,
                    name=name.split(_USER),
                    truncate=not job.append and key not in self._opened,
                )
            )
            self._opened.add(key)
        return files


def expand(pattern: str, job_id: str, job_name: str, node: str) -> str:
    """As Slurm does for a batch script."""
    if "\\" in pattern:
        return pattern.replace("\\", "")
    numbers = {
        **dict.fromkeys("AJj", job_id),
        "a": _NO_ARRAY,
        "b": _NO_ARRAY[-1],
        "n": "0",
        "t": "0",
    }
    texts = {"%": "%", "N": node, "s": "batch", "u": _USER, "x": job_name}

    def value(match: re.Match[str]) -> str:
        width, letter = min(int(match[1] or 0), _WIDEST), match[2]
        return numbers[letter].zfill(width) if letter in numbers else texts.get(letter, match[0])

    return re.sub(r"%(\d*)(.)", value, pattern)
