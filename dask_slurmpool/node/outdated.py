"""Whether the source of a module that the agent imported has changed since."""

import contextlib
import os
import site
import sys
import sysconfig
from collections.abc import Collection
from types import ModuleType


class LoadedFiles:
    """The files of the user's own modules, and of the packages that `imports` names."""

    def __init__(self, imports: Collection[str]) -> None:
        packages = {name.partition(".")[0] for name in imports}
        installed = (sysconfig.get_path("stdlib"), *site.getsitepackages())
        self._versions: dict[str, tuple[int, int] | None] = {}
        for name, module in sys.modules.copy().items():
            if issubclass(type(module), ModuleType):
                names = object.__getattribute__(module, "__dict__")  # so that a lazy one stays lazy
                file = names.get("__file__")
                if file and (name.partition(".")[0] in packages or not file.startswith(installed)):
                    self._versions[file] = _version(file)

    def have_changed(self) -> bool:
        return any(_version(file) != version for file, version in self._versions.items())


def _version(file: str) -> tuple[int, int] | None:
    # Opening it makes NFS ask its server, where a bare stat may be answered from a cache.
    with contextlib.suppress(OSError), open(file, "rb") as opened:  # noqa: PTH123
        status = os.fstat(opened.fileno())
        return status.st_mtime_ns, status.st_size
    return None
