"""Whether what the agent imported has changed since."""

import contextlib
import os
import sys
import time
from collections.abc import Collection

from .finder import is_installed
from .preload import module_files


class LoadedFiles:
    """The files of the user's own modules and of preloaded libraries, and the installed folders."""

    def __init__(self, imports: Collection[str], libraries: Collection[str]) -> None:
        named, guessed = _packages(imports), _packages(libraries)
        files = {file: name.partition(".")[0] for name, file in module_files()}
        watched = [file for file, its in files.items() if its in named or not is_installed(file)]
        # Installing or upgrading anything changes its folder.
        watched += filter(is_installed, sys.path)
        self._versions = {file: _version(file) for file in watched}
        # These are too many to look at now, so their dates are compared with the clock.
        self._libraries = [file for file, its in files.items() if its in guessed]
        self._loaded_at = time.time_ns()

    def have_changed(self) -> bool:
        return any(_version(file) != version for file, version in self._versions.items()) or any(
            _version(file)[0] > self._loaded_at for file in self._libraries
        )


def _packages(modules: Collection[str]) -> set[str]:
    return {name.partition(".")[0] for name in modules}


def _version(path: str) -> tuple[int, int]:
    # Opening it makes NFS ask its server, where a bare stat may be answered from a cache.
    with contextlib.suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            status = os.fstat(descriptor)
        finally:
            os.close(descriptor)
        return status.st_mtime_ns, status.st_size
    return 0, -1
