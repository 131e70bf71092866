"""The view as HTML. Templates escape every value."""

import functools
from typing import Any

import jinja2

from .view import View

# Told apart with the common kinds of colour blindness, and on white as on black.
_COLOURS = ("#3b8ede", "#f0913a", "#2fb39a", "#c870b4", "#d9bd2e", "#8a7be0", "#e0625e", "#7f9c48")


@functools.cache
def _templates() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.PackageLoader("dask_slurmpool.ui"),
        autoescape=True,
        auto_reload=False,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )


def fill(template: str, **values: Any) -> str:
    return _templates().get_template(template).render(**values)


def render(view: View, title: str = "Pool", link: str = "", tunnel: str = "") -> str:
    colours = {kind.name: _COLOURS[at % len(_COLOURS)] for at, kind in enumerate(view.kinds)}
    return fill("pool.html", view=view, colours=colours, title=title, link=link, tunnel=tunnel)
