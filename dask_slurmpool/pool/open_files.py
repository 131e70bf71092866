"""The driver's limit on open files. At it, Dask's scheduler spins and nothing can be started."""

import contextlib
import math
import resource

_FILES = resource.RLIMIT_NOFILE


class OpenFiles:
    @property
    def most(self) -> float:
        return _limits()[1]

    def allow(self, files: int) -> None:
        """Raise the soft limit, if need be, so that as many again are left for the user."""
        soft, hard = _limits()
        if soft < (enough := int(min(2 * files, hard))):
            with contextlib.suppress(ValueError):  # macOS has a limit that it does not tell here
                resource.setrlimit(_FILES, (enough, resource.getrlimit(_FILES)[1]))


def _limits() -> tuple[float, ...]:
    limits = resource.getrlimit(_FILES)
    return tuple(math.inf if limit == resource.RLIM_INFINITY else limit for limit in limits)
