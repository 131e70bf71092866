"""Parse and check the values of settings.

Each reader raises a ValueError that says what to give.
`read` adds the setting's name and the value.
"""

import math
import os
import re
import shlex
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from numbers import Real
from pathlib import Path
from typing import Any, TypeVar

from dask.utils import parse_bytes, parse_timedelta

from ..errors import SettingsError, nearest
from ..model import hostlists

T = TypeVar("T")

DAY = 86400
YEAR = 365 * DAY

_MIN_MEMORY = 10**7
_MAX_BYTES = 2**60
_NO_LIMIT = ("UNLIMITED", "INFINITE", "-1")
_SLURM_TIME = re.compile(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?")
# In a path, only plain variables are expanded.
VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)\}")


def read(name: str, value: Any, reader: Callable[[Any], T]) -> T:
    try:
        return reader(value)
    except SettingsError:
        raise
    except ValueError as error:
        shown = "" if name.endswith(("env", "token", "site")) else f"={value!r}"  # secrets
        raise SettingsError(f"{name}{shown}: {error}") from None


def anything(value: Any) -> Any:
    return value


def whole(minimum: int, maximum: int) -> Callable[[Any], int]:
    def reader(value: Any) -> int:
        try:
            number = math.nan if isinstance(value, bool) else float(value)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if not (number.is_integer() and minimum <= number <= maximum):
            raise ValueError(f"give a whole number from {minimum} to {maximum:,}.")
        return int(number)

    return reader


def flag(value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "yes", "1", "false", "no", "0"):
        raise ValueError("give True or False.")
    return word in ("true", "yes", "1")


def choice(*choices: str) -> Callable[[Any], str]:
    def reader(value: Any) -> str:
        if (word := str(value).strip().lower()) not in choices:
            raise ValueError(f"give one of {', '.join(choices)}.{nearest(word, choices)}")
        return word

    return reader


def text(value: Any) -> str:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, bool) or not isinstance(value, str | Real) or "\0" in str(value):
        raise ValueError("give text; in YAML, put it in quotes.")
    return str(value)


def word(value: Any) -> str:
    if isinstance(value, float):  # YAML reads 2024.10 as 2024.1
        raise ValueError("give text; in YAML, put it in quotes.")
    if not (stripped := text(value).strip()) or not stripped.isprintable():
        raise ValueError("give one line of text.")
    return stripped


def texts(value: Any) -> tuple[str, ...]:
    return tuple(text(item) for item in items(value) if item is not None)


def items(value: Any) -> list[Any]:
    """A list. A single value counts as a list of one."""
    if isinstance(value, Mapping):
        raise ValueError("give a list.")
    if isinstance(value, bytes | bytearray):
        raise ValueError("give text, not bytes.")
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def mapping(value: Any) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise ValueError("give a dict.")
    return dict(value)


def command(value: Any) -> tuple[str, ...]:
    """A program and its arguments."""
    words = shlex.split(value) if isinstance(value, str) else texts(value)
    if not words:
        raise ValueError("give a command.")
    return tuple(os.path.expanduser(word) for word in words)  # noqa: PTH111


def path(value: Any) -> str:
    if not (typed := text(value)).strip():
        raise ValueError("give a path.")
    try:
        expanded = Path(typed).expanduser()
    except RuntimeError:
        raise ValueError("there is no such user, so the ~ cannot be expanded.") from None
    # Not resolved: a link's target may be mounted elsewhere on the nodes.
    return os.path.abspath(expanded)  # noqa: PTH100


def variables(value: Any) -> dict[str, str]:
    result = {}
    for name, content in mapping(value).items():
        if not isinstance(name, str) or not name or "=" in name or "\0" in name:
            raise ValueError(f"{name!r} cannot be a variable's name.")
        if content is None or isinstance(content, bool | float):
            raise ValueError(f"give {name} as text; in YAML, put its value in quotes.")
        result[name] = text(content)
    return result


def hosts(expression: str) -> frozenset[str]:
    """The names in one of Slurm's host lists."""
    if expression in ("", "(null)", "n/a"):
        return frozenset()
    try:
        return frozenset(hostlists.expand(expression))
    except ValueError:
        raise ValueError("give a list of hosts such as 'node[01-03,07]'.") from None


def size(value: Any) -> int:
    """Bytes, as Dask reads them: GB is decimal and GiB is binary."""
    try:
        typed = "".join(text(value).split())
        amount = parse_bytes(typed) if re.search(r"\d", typed) else -1
    except (ValueError, OverflowError):
        amount = -1
    if not 0 <= amount <= _MAX_BYTES:
        raise ValueError("give a size such as '16GiB' or '500MB'.")
    return int(amount)


def memory(value: Any) -> int:
    if (amount := size(value)) < _MIN_MEMORY:
        raise ValueError(f"that is {amount:,} bytes. Give a unit, as in '16GiB'.")
    return amount


def slurm_memory(value: Any) -> int:
    """Bytes, as Slurm reads them: units are binary, and MiB if there is none."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([kmgt])i?b?)?", text(value).strip().lower())
    amount = float(match[1]) * 1024 ** ("kmgt".index(match[2] or "m") + 1) if match else math.inf
    if amount > _MAX_BYTES:
        raise ValueError("give a size as Slurm takes it, such as '16G'.")
    return int(amount)


def seconds(minimum: float, maximum: float = 100 * YEAR) -> Callable[[Any], float]:
    def reader(value: Any) -> float:
        try:
            duration = float(
                parse_timedelta(value if isinstance(value, timedelta) else text(value))
            )
        except (ValueError, KeyError, IndexError, TypeError, OverflowError):
            duration = math.nan
        if not minimum <= duration <= maximum or not re.search(r"\d", str(value)):
            raise ValueError(
                f"give a duration such as '90s' or '5m', of {minimum:g} s or more "
                f"and {maximum / DAY:,g} days at most."
            )
        return duration

    return reader


def walltime(value: Any, ambiguous_from: int = 3600) -> str:
    """A time limit as Slurm takes it. Slurm's own forms keep Slurm's meaning."""
    if isinstance(value, int) and value >= ambiguous_from:
        # YAML reads an unquoted 1:30:00 as 5400, and 10:00 as 600.
        raise ValueError(f"put the time in quotes, as in '1:30:00', or '{value}' for minutes.")
    if not isinstance(value, timedelta):
        value = text(value).strip()
        if value.upper() in _NO_LIMIT:
            return str(value)
        if match := _SLURM_TIME.fullmatch(value):
            if _slurm_seconds(match) > 100 * YEAR:
                raise ValueError("give a time of 100 years at most, or 'UNLIMITED'.")
            return str(value)
        if not re.fullmatch(r"[\d.]+ *[a-zA-Z]+", value):
            raise ValueError("give a time such as '30' (minutes), '2:00:00', '1-00' or '2h'.")
    hours, rest = divmod(math.ceil(seconds(1)(value) / 60), 60)
    return f"{hours}:{rest:02}:00"


def minutes(value: str) -> float:
    """A time limit, as Slurm reads it."""
    if not (match := _SLURM_TIME.fullmatch(walltime(value))):
        return math.inf
    return math.ceil(_slurm_seconds(match) / 60) or math.inf


def _slurm_seconds(match: re.Match[str]) -> int:
    days, *parts = match.groups()
    numbers = [int(part) for part in parts if part]
    units = (3600, 60, 1) if days or len(numbers) == 3 else (60, 1)
    return int(days or 0) * DAY + sum(n * unit for n, unit in zip(numbers, units, strict=False))
