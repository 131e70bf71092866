"""`dask-slurmpool`, which Dask also offers as `dask slurmpool`."""

from typing import Any

import click

from ..errors import SlurmPoolError
from ..ui.text import printable_lines
from .demo import demo
from .doctor import doctor
from .image import image
from .pools import COMMANDS


class _Commands(click.Group):
    """Shows the package's errors as messages, with no traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except SlurmPoolError as error:
            raise click.ClickException(printable_lines(str(error))) from None


@click.group("slurmpool", cls=_Commands, commands=[demo, doctor, image, *COMMANDS])
def main() -> None:
    """Set up Dask on a pool of Slurm nodes, and manage pools that outlive their drivers."""
