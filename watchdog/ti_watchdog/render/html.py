"""The templates that the pages and the HTML report share. Their output loads nothing."""

import base64
import hashlib
import shlex
from functools import cache
from importlib.resources import files

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from ti_watchdog import __version__, words
from ti_watchdog.deadlocks import view as deadlock_view
from ti_watchdog.render import task_graph
from ti_watchdog.render.kinds import TITLES, view_of
from ti_watchdog.render.links import airflow_links
from ti_watchdog.render.terminal import printable

STYLE, SCRIPT = (
    (files(__package__) / "templates" / name).read_text("utf-8")
    for name in ("style.css", "page.js")
)


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


CONTENT_POLICY = (
    f"default-src 'none'; style-src {_hash(STYLE)}; script-src {_hash(SCRIPT)}; img-src data:; "
    "base-uri 'none'; form-action 'self'"
)


@cache
def templates(*packages: str) -> Environment:
    """The shared templates, and those of `packages`, which may extend them."""
    environment = Environment(
        loader=ChoiceLoader([PackageLoader(each) for each in (*packages, "ti_watchdog.render")]),
        autoescape=True,
        auto_reload=False,
        undefined=StrictUndefined,  # A mistyped field must not pass for an empty one.
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_visible,
    )
    environment.globals.update(
        style=Markup(STYLE),
        script=Markup(SCRIPT),
        content_policy=CONTENT_POLICY,
        version=__version__,
        words=words,
        locks=deadlock_view,
        view_of=view_of,
        TITLES=TITLES,
        task_graph=task_graph,
        airflow_links=airflow_links,
    )
    environment.filters.update(shorten=_shorten, thousands="{:,}".format, quoted=shlex.quote)
    return environment


def _visible(value: object) -> object:
    """A right-to-left override in a name must not reorder the command that it is part of."""
    if type(value) is str and not value.isprintable():
        return "\n".join(map(printable, value.split("\n")))
    return "" if value is None else value


def _shorten(text: str, length: int) -> str:
    """Cut from the middle: names in a task group differ at the end."""
    head = (length - 1) // 3
    return text if len(text) <= length else f"{text[:head]}…{text[head + 1 - length :]}"
