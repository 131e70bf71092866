"""Read dask-jobqueue's `job_cls`. The pool makes its own jobs, so only its settings can apply."""

import dataclasses
import inspect
from typing import Any

from ..errors import SettingsError
from ..jobqueue import SLURMJob
from . import values

_COMMANDS = {"submit_command": "sbatch", "cancel_command": "scancel"}
_HONOURED = {"config_name", *_COMMANDS}
# Python gives every class its own.
_AUTOMATIC = {
    *("_abc_impl", "__doc__", "__module__", "__dict__", "__weakref__", "__slots__"),
    *("__abstractmethods__", "__annotations__", "__firstlineno__", "__static_attributes__"),
    *("__annotate_func__", "__annotations_cache__"),
}
_SHIPPED = {name: inspect.getattr_static(SLURMJob, name) for name in dir(SLURMJob)}


@dataclasses.dataclass(frozen=True)
class JobClass:
    """What a `job_cls` changes from dask-jobqueue's `SLURMJob` as it was shipped."""

    config_name: str | None = None
    commands: dict[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)

    def apply(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The checked arguments, with this class's commands."""
        commands = dict(arguments.get("commands", {}))
        for attribute, name in _COMMANDS.items():
            own = self.commands.get(name)
            if own and commands.setdefault(name, own) != own:
                raise SettingsError(
                    f"job_cls.{attribute} contradicts commands[{name!r}]. Leave one of them out."
                )
        if "sbatch" not in self.commands:
            return arguments | {"commands": commands}
        if arguments.get("submit") == "salloc":
            raise SettingsError(
                "job_cls.submit_command replaces sbatch, so submit='salloc' would never run it. "
                "Leave one of them out."
            )
        return arguments | {"commands": commands, "submit": "sbatch"}


def read(cls: Any) -> JobClass:
    if cls is None:
        return JobClass()
    if not (isinstance(cls, type) and issubclass(cls, SLURMJob)):
        raise SettingsError(
            f"job_cls cannot apply: {cls!r} is not a subclass of dask_jobqueue.slurm.SLURMJob."
        )
    job: Any = cls
    if overridden := _overridden(job):
        raise SettingsError(
            f"job_cls cannot apply: {job.__name__} overrides {', '.join(overridden)}, but the "
            "pool makes its own jobs. Only config_name, submit_command and cancel_command can "
            "differ; for the rest use job_extra_directives, job_script_prologue or `commands`."
        )
    commands = {
        name: values.read(f"job_cls.{attribute}", getattr(job, attribute), values.command)
        for attribute, name in _COMMANDS.items()
    }
    section = values.read("job_cls.config_name", job.config_name, values.word)
    return JobClass(
        None if section == "slurm" else section,
        {name: words for name, words in commands.items() if words != (name,)},
    )


def _overridden(cls: type) -> list[str]:
    """In a subclass, or by assignment to `SLURMJob` itself. A new name has nothing to call it."""
    names = _SHIPPED.keys() - _HONOURED - _AUTOMATIC
    return sorted(name for name in names if inspect.getattr_static(cls, name) != _SHIPPED[name])
