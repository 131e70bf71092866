"""Check `scheduler_cls` and `scheduler_options`, which Dask would refuse with a RuntimeError."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from distributed.comm.registry import get_backend
from distributed.utils import import_term

from ..errors import SettingsError, nearest
from . import values

# Arguments of the scheduler's base class that the scheduler gives itself.
_RESERVED = {"handlers", "stream_handlers", "connection_limit", "deserialize", "connection_args"}


def scheduler_class(value: Any) -> Any:
    try:
        found = import_term(value) if isinstance(value, str) else value
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise ValueError(f"it cannot be imported: {error}") from None
    if not callable(found):
        raise ValueError("give a subclass of distributed.Scheduler, or its dotted name.")
    return value


def protocol(value: Any) -> str:
    name = values.word(value)
    try:
        get_backend(name.removesuffix("://"))
    except (ValueError, ImportError):
        raise ValueError("give a protocol that Dask has, such as 'tls' or 'tcp'.") from None
    return name


def check(options: Mapping[Any, Any], cls: Any) -> None:
    known = _parameters(import_term(cls) if isinstance(cls, str) else cls)
    for name, value in options.items():
        if not isinstance(name, str) or (known is not None and name not in known):
            raise SettingsError(
                f"scheduler_options: the scheduler has no option {name!r}."
                + nearest(name, known or ())
            )
        if name in _CHECKS and value is not None:
            values.read(f"scheduler_options[{name!r}]", value, _CHECKS[name])


def _parameters(cls: Any) -> set[str] | None:
    """The names that it takes. None if the user's own code takes `**kwargs`, and so may any."""
    names: set[str] = set()
    constructors = [cls]
    if isinstance(cls, type):
        constructors = [vars(base)["__init__"] for base in cls.__mro__ if "__init__" in vars(base)]
    for constructor in constructors:
        try:
            parameters = inspect.signature(constructor).parameters.values()
        except ValueError:
            return None
        named = {p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
        is_dasks = (getattr(constructor, "__module__", None) or "").startswith("distributed.")
        names |= named - _RESERVED if is_dasks else named
        if not any(p.kind is p.VAR_KEYWORD for p in parameters):
            break
        if not is_dasks:
            return None
    return names - {"self"}


def _each(reader: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """A scheduler can listen on several addresses, so these options may be lists."""
    return lambda value: [reader(item) for item in values.items(value) if item is not None]


def _or_off(reader: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda value: value is False or (isinstance(value, str) and not value) or reader(value)


def _security(value: Any) -> None:
    if not (isinstance(value, bool) or hasattr(value, "get_connection_args")):
        raise ValueError("give True, False or a distributed.Security.")


def _string(value: Any) -> None:
    if not isinstance(value, str):
        raise ValueError("give text.")


_CHECKS: dict[str, Callable[[Any], Any]] = {
    "allowed_failures": values.whole(0, 10**9),
    "contact_address": _string,
    "dashboard_address": _or_off(_each(values.text)),
    "host": _each(_string),
    "http_prefix": _string,
    "idle_timeout": _or_off(values.seconds(0)),
    "interface": _string,
    "port": _each(values.whole(0, 65535)),
    "protocol": _or_off(protocol),
    "scheduler_file": values.text,
    "security": _security,
    "worker_ttl": _or_off(values.seconds(0)),
}
