"""The view as HTML. Templates escape every value."""

import functools
from collections.abc import Sequence
from typing import Any

import jinja2

from .links import Access
from .view import View

# Distinguishable with the common kinds of colour blindness, on both white and black.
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


def colour(index: int) -> str:
    """The colour of the kind with this index among the cluster's kinds."""
    return _COLOURS[index % len(_COLOURS)]


def head(title: str, access: Access) -> str:
    return fill("head.html", title=title, access=access)


def render(view: View) -> str:
    return fill("pool.html", view=view, colours={k.name: colour(k.place) for k in view.kinds})


def page(view: View, pages: Sequence[str], report: str = "") -> str:
    """A whole document, with a menu of `pages`, that keeps itself up to date."""
    return fill("page.html", pool=render(view) + report, pages=pages)
