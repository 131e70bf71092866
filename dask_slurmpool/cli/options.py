"""The options that become `SlurmCluster`'s arguments."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import click
import yaml

_NAMED = {
    "site": "'local' or 'ssh://user@login' or the URL of slurmrestd. Default: this host's Slurm.",
    "queue": "The Slurm partition.",
    "account": "The Slurm account.",
    "image": "An Apptainer image for the workers.",
}


def cluster_options(command: Callable[..., None]) -> Callable[..., None]:
    """The command gets them as one dict, `arguments`."""

    @functools.wraps(command)
    def gather(others: dict[str, Any], **given: Any) -> None:
        named = {name: value for name in _NAMED if (value := given.pop(name)) is not None}
        command(arguments=others | named, **given)

    decorated: Callable[..., None] = click.option(
        "--set",
        "others",
        multiple=True,
        metavar="NAME=VALUE",
        callback=lambda _context, _option, pairs: _read(pairs),
        help="Any other argument of SlurmCluster. Write lists and mappings as in YAML.",
    )(gather)
    for name, text in reversed(_NAMED.items()):
        decorated = click.option(f"--{name}", help=text)(decorated)
    return decorated


def _read(pairs: Sequence[str]) -> dict[str, Any]:
    arguments = {}
    for pair in pairs:
        name, equals, text = pair.partition("=")
        if not (name and equals):
            raise click.BadParameter(f"write {pair!r} as NAME=VALUE, such as launcher=srun.")
        # Other text is left as it is: YAML would read the walltime 1:30:00 as 5400.
        is_yaml = text.startswith(("[", "{")) or text.lower() in ("true", "false")
        is_number = text.isdecimal() and name not in ("walltime", "account", "queue")
        try:
            value = yaml.safe_load(text) if is_yaml else int(text) if is_number else text
        except yaml.YAMLError as error:
            raise click.BadParameter(f"the value of {name} is not YAML: {error}") from None
        arguments[name.replace("-", "_")] = value
    return arguments
