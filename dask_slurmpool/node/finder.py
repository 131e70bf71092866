"""Find the agent's imports with few calls to the file system, and make those side by side.

Python takes six calls or so for a module, one after another, and a busy shared file system takes a
millisecond for each. Here an installed folder is listed once, which leaves two: the source's date,
and the compiled code. Python still compares them, so nothing that is out of date can run.
"""

import contextlib
import functools
import os
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from importlib import machinery
from importlib.util import cache_from_source, spec_from_file_location
from types import ModuleType
from typing import Any

_LOADERS = (
    (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
    (machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES),
    (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
)
_SUFFIXES = [suffix for _, suffixes in _LOADERS for suffix in suffixes]
_STANDARD = os.path.dirname(os.__file__)  # noqa: PTH120
_THREADS = 16
# Threads cost more than they save, unless most listings take longer than this.
_SLOW_SECONDS = 0.0005

helpers: set[int] = set()  # the ids of its threads, which end before anything is forked


def is_installed(path: str) -> bool:
    """Whether it belongs to Python or to a package manager, and not to the user."""
    return path.startswith(_STANDARD) or "/site-packages" in path or "/dist-packages" in path


class _Folders:
    """What the finders share: the listings, and the threads that read ahead."""

    def __init__(self, expected: Iterable[str]) -> None:
        self.names = functools.cache(self._list)
        self.expected = defaultdict(list)  # by package
        for name in expected:
            self.expected[name.rpartition(".")[0]].append(name)
        self.pool = ThreadPoolExecutor(
            _THREADS, initializer=lambda: helpers.add(threading.get_native_id())
        )
        self.slowness = 0  # slow listings, less quick ones
        self.has_found_users_code = False
        self._process = os.getpid()

    @property
    def has_threads(self) -> bool:
        """Not in a child that an import has forked."""
        return os.getpid() == self._process

    def _list(self, folder: str) -> frozenset[str]:
        began = time.monotonic()
        try:
            return frozenset(os.listdir(folder))  # noqa: PTH208
        except OSError:
            return frozenset()
        finally:
            self.slowness += 1 if time.monotonic() - began > _SLOW_SECONDS else -1


class _Finder(machinery.FileFinder):
    """Python's finder for one folder, less its checks for changes."""

    def __init__(self, folder: str, folders: _Folders) -> None:
        super().__init__(folder.rstrip("/") or folder, *_LOADERS)
        self._folders = folders
        self._ahead: dict[str, Future[machinery.ModuleSpec | None]] = {}
        self._has_read_ahead = False

    def invalidate_caches(self) -> None:
        super().invalidate_caches()
        self._folders.names.cache_clear()
        self._ahead.clear()

    def find_spec(self, name: str, target: ModuleType | None = None) -> machinery.ModuleSpec | None:
        folders = self._folders
        if not is_installed(self.path):
            # The user's code may write a module, as with f2py, and then import it.
            is_worth_a_look = folders.has_found_users_code or self._may_have(name)
            spec = super().find_spec(name, target) if is_worth_a_look else None
            folders.has_found_users_code |= spec is not None
            return spec
        if folders.slowness > 0 and not self._has_read_ahead and folders.has_threads:
            self._has_read_ahead = True
            for other in (name, *folders.expected[name.rpartition(".")[0]]):
                if other not in sys.modules and other not in self._ahead and self._may_have(other):
                    self._ahead[other] = folders.pool.submit(self._read, other)
        future = self._ahead.pop(name, None)
        spec = future.result() if future and folders.has_threads else self._locate(name)
        if spec is None and self._may_have(name):
            return super().find_spec(name, target)  # such as a part of a namespace package
        return spec

    def _may_have(self, name: str) -> bool:
        stem = name.rpartition(".")[2]
        return stem in self._folders.names(self.path) or bool(self._file(self.path, stem))

    def _locate(self, name: str) -> machinery.ModuleSpec | None:
        folder, stem = self.path, name.rpartition(".")[2]
        if stem in self._folders.names(folder):
            folder, stem = f"{folder}/{stem}", "__init__"
        file = self._file(folder, stem)
        return spec_from_file_location(name, file) if file else None

    def _file(self, folder: str, stem: str) -> str | None:
        names = self._folders.names(folder)
        return next((f"{folder}/{stem}{end}" for end in _SUFFIXES if stem + end in names), None)

    def _read(self, name: str) -> machinery.ModuleSpec | None:
        spec = self._locate(name)
        if spec and isinstance(loader := spec.loader, machinery.SourceFileLoader):
            with contextlib.suppress(OSError):  # the import will meet it again
                _call_early(loader, "path_stats", loader.path)
                _call_early(loader, "get_data", cache_from_source(loader.path))
        return spec


def _call_early(loader: object, name: str, path: str) -> None:
    """Call the loader's method now, and have its next call with that path return the result."""
    method: Callable[[str], Any] = getattr(loader, name)
    result = method(path)

    def once(asked: str) -> Any:
        delattr(loader, name)
        return result if asked == path else method(asked)

    setattr(loader, name, once)


@contextlib.contextmanager
def few_calls(expected: Iterable[str]) -> Iterator[None]:
    """For the imports in this block. The `expected` modules are only read ahead, and never run."""
    folders = _Folders(expected)

    def hook(folder: str) -> _Finder:
        # Beside ours and Python's two, another hook may want to change how modules are loaded.
        if len(sys.path_hooks) > 3 or not folders.names(folder):
            raise ImportError("left to the other hooks", path=folder)
        return _Finder(folder, folders)

    def forget(kind: type) -> None:
        for folder, finder in list(sys.path_importer_cache.items()):
            if type(finder) is kind:
                del sys.path_importer_cache[folder]

    sys.path_hooks.insert(0, hook)
    forget(machinery.FileFinder)
    try:
        yield
    finally:
        sys.path_hooks[:] = [other for other in sys.path_hooks if other is not hook]
        forget(_Finder)
        folders.pool.shutdown(cancel_futures=True)
