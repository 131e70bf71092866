"""From the `site` and `launcher` settings to the objects that reach Slurm and its nodes."""

from ..launch.launchers import Launcher, LocalLauncher, SrunLauncher, SshLauncher
from ..settings.cluster import Settings
from ..shell.base import Shell
from ..shell.local import LocalShell
from ..shell.ssh import SshShell
from ..shell.ssh_config import address
from ..slurm.client import SlurmClient
from ..slurm.commands import CommandSite
from ..slurm.local import LocalSite
from ..slurm.rest import RestSite
from ..slurm.rest_client import RestClient
from ..slurm.site import Site
from .leases import LeaseServer


def site_backends(settings: Settings, leases: LeaseServer) -> tuple[Site, list[Launcher], Shell]:
    """The site, its launchers in the order to try them, and a shell on its login host."""
    if settings.site == "local":
        return LocalSite(), [LocalLauncher()], LocalShell()
    host, options = address(settings.site or "")
    if settings.site and settings.over_rest:
        options.pop("port", None)
        site = RestSite(RestClient(settings.site, settings.token), settings)
        return site, [SshLauncher(None, **options)], LocalShell()
    login = SshShell([host], **options) if host else None
    slurm = SlurmClient(login or LocalShell(), settings)
    launchers: list[Launcher] = [SshLauncher(login), SrunLauncher(slurm)]
    if not settings.exclusive:
        launchers.reverse()  # where jobs share a node, an ssh login lands in the newest
    chosen = [launcher for launcher in launchers if settings.launcher in ("auto", launcher.name)]
    return CommandSite(slurm, settings, leases), chosen, slurm.shell
