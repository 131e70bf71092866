"""Read and write Slurm's host lists, such as `node[01-03,07],login`."""

import itertools
import math
import re
from collections.abc import Iterable

_MOST_HOSTS = 1_000_000
_ENTRY = re.compile(r"(?:[^\s,\[\]]|\[[^\[\]]*\])+")
_BRACKETS = re.compile(r"\[(.*?)\]", re.DOTALL)
_RANGE = re.compile(r"([0-9]+)(?:-([0-9]+))?")


def expand(text: str) -> list[str]:
    """The names in the order written. Raises ValueError if the text is no host list."""
    if re.search(r"[\[\]]", _ENTRY.sub("", text)):
        raise ValueError(f"The brackets in {text!r} do not match.")
    names: list[str] = []
    for entry in _ENTRY.findall(text):
        # Text and the contents of brackets alternate.
        pieces = [
            _numbers(piece) if index % 2 else [piece]
            for index, piece in enumerate(_BRACKETS.split(entry))
        ]
        _check_size(len(names) + math.prod(map(len, pieces)))
        names += map("".join, itertools.product(*pieces))
    return names


def fold(names: Iterable[str]) -> str:
    """A short list of these names, each once and sorted.

    Only a name's last number is folded: before 23.11, Slurm cannot read text after a bracket.
    """
    numbers: dict[str, list[str]] = {}
    for name in set(names):
        prefix = name.rstrip("0123456789")
        numbers.setdefault(prefix, []).append(name[len(prefix) :])
    entries = []
    for prefix, found in sorted(numbers.items()):
        if "" in found:
            entries.append(prefix)
            found.remove("")
        if found:
            entries.append(f"{prefix}[{_ranges(found)}]" if found[1:] else prefix + found[0])
    return ",".join(entries)


def _numbers(ranges: str) -> list[str]:
    numbers: list[str] = []
    for part in ranges.split(","):
        match = _RANGE.fullmatch(part.strip())
        if not match or (first := int(match[1])) > (last := int(match[2] or match[1])):
            raise ValueError(f"{part!r} is not a number or a range of numbers.")
        _check_size(len(numbers) + last - first + 1)
        # The first number sets the padding, so 01-100 has 01, 99 and 100.
        numbers += (str(number).zfill(len(match[1])) for number in range(first, last + 1))
    return numbers


def _ranges(numbers: list[str]) -> str:
    runs: list[list[str]] = []
    for digits in sorted(numbers, key=lambda digits: (len(digits), digits)):
        if runs and digits == str(int(runs[-1][-1]) + 1).zfill(len(runs[-1][0])):
            runs[-1].append(digits)
        else:
            runs.append([digits])
    return ",".join(f"{run[0]}-{run[-1]}" if run[1:] else run[0] for run in runs)


def _check_size(hosts: int) -> None:
    if hosts > _MOST_HOSTS:
        raise ValueError(f"A host list can have {_MOST_HOSTS:,} names at most.")
