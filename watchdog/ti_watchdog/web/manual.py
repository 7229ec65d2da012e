"""Serves the manual, with the runbooks that alerts and incidents link to.

Each page keeps its file's name, so the links between pages hold here as they do in the repository.
"""

import base64
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from flask import Blueprint, redirect
from flask.typing import ResponseReturnValue
from markupsafe import Markup
from werkzeug.exceptions import NotFound

from ti_watchdog.render.kinds import RUNBOOKS
from ti_watchdog.web.rendering import Renderer, root

if TYPE_CHECKING:
    from markdown_it.token import Token

PACKAGE = Path(__file__).parents[1]
# The wheel has a copy of docs/. An editable install reads the checkout's.
FOLDER = PACKAGE / "docs" if (PACKAGE / "docs").is_dir() else PACKAGE.parents[1] / "docs"


class Page(NamedTuple):
    title: str
    sections: list[tuple[str, str]]
    """The anchor and the heading of each."""
    body: Markup


def manual(render: Renderer) -> Blueprint:
    routes = Blueprint("manual", __name__)
    names = {path.name for path in FOLDER.glob("*.md")}

    @routes.get("/docs/<name>")
    def page(name: str) -> ResponseReturnValue:
        if name not in names:
            raise NotFound("The manual has no such page.")
        return render("manual.html", notice=None, page=_page(name))

    @routes.get("/runbooks")
    def runbooks() -> ResponseReturnValue:
        return redirect(root() + RUNBOOKS)

    return routes


@cache
def _page(name: str) -> Page:
    from markdown_it import MarkdownIt  # Most daemons never show a page of the manual.

    markdown = MarkdownIt("commonmark", {"html": False}).enable("table")
    tokens = markdown.parse((FOLDER / name).read_text("utf-8"))
    headings = list(_anchor_headings(tokens))
    _label_cells(tokens)
    for token in tokens:
        _mend_references(token.children or [])
    return Page(
        title=headings[0][2],
        sections=[(anchor, text) for tag, anchor, text in headings if tag == "h2"],
        body=Markup(markdown.renderer.render(tokens, markdown.options, {})),
    )


def _anchor_headings(tokens: "Sequence[Token]") -> Iterator[tuple[str, str, str]]:
    """Gives each the anchor that GitHub does. Yields its tag, its anchor and its text."""
    seen = Counter[str]()
    for token, content in pairwise(tokens):
        if token.type == "heading_open":
            text = _text(content)
            # "The sidecar's state" is the-sidecars-state.
            slug = re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-")
            token.attrs["id"] = anchor = f"{slug}-{seen[slug]}" if seen[slug] else slug
            seen[slug] += 1
            yield token.tag, anchor, text


def _label_cells(tokens: "Sequence[Token]") -> None:
    """On a phone a row's cells are stacked, each behind the heading of its column."""
    columns: list[str] = []
    labels = iter(columns)
    for token, content in pairwise(tokens):
        token.attrs.pop("style", None)  # A column's alignment, which the content policy forbids.
        if token.type == "table_open":
            token.attrs["class"], columns = "list", []
        elif token.type == "tr_open":
            labels = iter(columns)
        elif token.type == "th_open":
            columns.append(_text(content))
        elif token.type == "td_open" and (label := next(labels)):
            token.attrs["data-label"] = label


def _mend_references(inline: "Sequence[Token]") -> None:
    """A file outside the manual is named and not linked, and a picture is put in the page."""
    is_outside = False
    for token in inline:
        if token.type == "link_open":
            token.hidden = is_outside = str(token.attrs["href"]).startswith("../")
        elif token.type == "link_close":
            token.hidden = is_outside
        elif token.type == "image":
            picture = base64.b64encode((FOLDER / str(token.attrs["src"])).read_bytes())
            token.attrs["src"] = f"data:image/png;base64,{picture.decode()}"


def _text(inline: "Token") -> str:
    return "".join(child.content for child in inline.children or [])
