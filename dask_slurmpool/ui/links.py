"""How a browser gets to the dashboard."""

import getpass
import os
import shlex
import socket
from typing import NamedTuple

import dask.config
from distributed.utils import format_dashboard_link

_DASKS_TEMPLATE = "{scheme}://{host}:{port}/status"
_LOOPBACK = "127.0.0.1"
_EVERYWHERE = ("0.0.0.0", "::")


class Access(NamedTuple):
    """The dashboard's link, and the ssh tunnel to it if one may be needed."""

    link: str = ""
    tunnel: str = ""  # an ssh line, to run on the user's own computer
    tunnelled_link: str = ""  # what to open once it runs


def access(bound: str, port: int, host: str, page: str, local_browser: bool) -> Access:
    """The dashboard listens on `bound`, and others know this machine as `host`.

    `local_browser` says that the browser is likely to run here too.
    """

    def link(host: str) -> str:
        return str(format_dashboard_link(f"[{host}]" if ":" in host else host, port))

    direct = link(host if bound in _EVERYWHERE else bound)
    if dask.config.get("distributed.dashboard.link") != _DASKS_TEMPLATE:
        return Access(direct)  # the site or the user has configured the link
    target = _LOOPBACK if bound in _EVERYWHERE else bound
    if (hub := os.environ.get("JUPYTERHUB_SERVICE_PREFIX")) and target == _LOOPBACK:
        return Access(f"{hub.rstrip('/')}/proxy/{port}/{page}")
    direct, tunnelled = (url.removesuffix("status") + page for url in (direct, link(_LOOPBACK)))
    if local_browser and "SSH_CONNECTION" not in os.environ:
        return Access(direct)
    return Access(direct, _tunnel(f"[{target}]" if ":" in target else target, port), tunnelled)


def _tunnel(target: str, port: int) -> str:
    try:
        user = f"{getpass.getuser()}@"
    except (KeyError, OSError):  # containers often run under a uid that has no name
        user = ""
    here = socket.gethostname()
    # A compute node is reached through the host from which its job came.
    login = os.environ.get("SLURM_SUBMIT_HOST", here)
    jump = [] if login == here else ["-J", user + login]
    return shlex.join(["ssh", "-N", "-L", f"{port}:{target}:{port}", *jump, user + here])
