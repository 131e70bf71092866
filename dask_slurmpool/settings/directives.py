"""Slurm options, from lines written for `#SBATCH`."""

import re
import shlex
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from . import values
from .sbatch_options import BY_LETTER, HARMLESS, OPTIONS, by_name

_OPTION = re.compile("--?[a-zA-Z]")


def parse(value: Any) -> dict[str, str | None]:
    """Options by their long names. An unknown short one keeps its letter."""
    words = deque(
        word
        for line in "\n".join(lines(value)).split("\n")
        for word in shlex.split(line.strip().removeprefix("#SBATCH"), comments=True)
    )
    options: dict[str, str | None] = {}
    while words:
        *flags, (name, argument) = _split(words.popleft())
        known = OPTIONS.get(name)
        takes = known.argument if known else "optional"
        if argument is None and takes != "none" and words and not _OPTION.match(words[0]):
            argument = words.popleft()
        if argument is None and takes == "required":
            raise ValueError(f"--{name} needs a value.")
        if argument is not None and takes == "none":
            raise ValueError(f"--{name} takes no value.")
        options |= {**dict(flags), name: argument}
    for name, argument in list(options.items()):
        if name in HARMLESS and argument == HARMLESS[name]:
            del options[name]
        elif name in OPTIONS and (why := OPTIONS[name].why):
            raise ValueError(f"--{name} cannot apply to the pool's jobs: {why}. Remove it.")
    return options


def _split(word: str) -> Iterator[tuple[str, str | None]]:
    """The options in one word, which may be `--name=value`, `-c6` or `-Ok`."""
    if not _OPTION.match(word):
        raise ValueError(f"{word!r} is not an option. Write them as in '--qos=low'.")
    if word.startswith("--"):
        spelt, equals, argument = word[2:].partition("=")
        known = by_name(spelt)
        yield known.name if known else spelt, argument if equals else None
        return
    known, rest = BY_LETTER.get(word[1]), word[2:]
    if known and known.argument == "none" and rest[:1].isalpha():
        yield known.name, None
        yield from _split(f"-{rest}")
    else:
        yield known.name if known else word[1], rest or None


def lines(value: Any) -> tuple[str, ...]:
    if isinstance(value, Mapping) and all(content is None for content in value.values()):
        value = list(value)  # `{-C fast}` in YAML, as dask-jobqueue's manual has it
    return values.texts(value)


def spell(name: str, value: str | None) -> list[str]:
    if len(name) == 1:
        return [f"-{name}", *([] if value is None else [value])]
    return [f"--{name}" if value is None else f"--{name}={value}"]


def is_skipped(name: str, value: str | None, skip: Iterable[str]) -> bool:
    """Whether `job_directives_skip` matches an option, in its long or its short spelling."""
    lines = spell(name, value)
    if name in OPTIONS and (letter := OPTIONS[name].letter):
        lines.append(f"-{letter} {value}")
    return any(part in f"#SBATCH {line}" for line in lines for part in skip)
