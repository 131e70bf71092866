"""Turn a bare interpreter into the agent, from two lines of JSON on standard input.

The first holds variables. Some are read only at start-up, so the process re-executes itself.
The second holds the agent's source and its configuration.
This runs on any Python from 3.6, so that it can report a version mismatch.
"""

import json
import os
import sys
import types

PACKAGE = "dask_slurmpool_node"
UNUSABLE = 78


def apply_variables() -> None:
    # Unbuffered, to leave the second line for the next process.
    first = json.loads(os.fdopen(0, "rb", buffering=0, closefd=False).readline())
    here = "{}.{}".format(*sys.version_info)
    if here != first["python"]:
        print(
            f"{sys.executable} is Python {here}, but the client runs {first['python']}. "
            "Functions cannot travel between them: use a `python` or an `image` that matches.",
            file=sys.stderr,
        )
        sys.exit(UNUSABLE)
    environment = {**first["defaults"], **os.environ, **first["env"]}
    if environment != os.environ:
        os.execve(sys.executable, [*sys.orig_argv, "agent"], environment)


def load() -> None:
    second = json.loads(sys.stdin.buffer.readline())
    sys.modules[PACKAGE] = types.ModuleType(PACKAGE)
    sys.modules[PACKAGE].__path__ = []
    for name, source in second["modules"].items():
        module = sys.modules[f"{PACKAGE}.{name}"] = types.ModuleType(f"{PACKAGE}.{name}")
        module.__package__ = PACKAGE
        exec(compile(source, f"{PACKAGE}/{name}.py", "exec"), vars(module))
        if name == "warm":
            # Dask reads some settings as it is imported, which the next modules do.
            module.configure(second["config"])
    module.main(second["config"])


if __name__ == "__main__":
    if sys.argv[-1] != "agent":
        apply_variables()
    load()
