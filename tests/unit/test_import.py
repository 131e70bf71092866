import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    "how",
    ["import dask_slurmpool", "ThreadPoolExecutor().submit(__import__, 'dask_slurmpool').result()"],
)
def test_importing_leaves_ctrl_c_alone_and_works_in_any_thread(how):
    program = (
        f"import signal; from concurrent.futures import ThreadPoolExecutor; {how}\n"
        "print(signal.getsignal(signal.SIGINT) is before)"
    )
    first = "import signal; before = signal.getsignal(signal.SIGINT)\n"
    assert subprocess.check_output([sys.executable, "-c", first + program]) == b"True\n"
