"""The book's Sphinx extension: generated passages, and the data of the two views."""

import json
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from docutils import nodes
from sphinx.application import Sphinx
from sphinx.util.docutils import SphinxDirective

from book.views import view_data


class Generated(SphinxDirective):
    """`{generated} name` stands for the Markdown that `book.passages.name()` gives."""

    required_arguments = 1

    def run(self) -> list[nodes.Node]:
        text = resolve_name(f"book.passages:{self.arguments[0]}")()
        return self.parse_text_to_nodes(text, allow_section_headings=True)


def write_view_data(app: Sphinx, error: Exception | None) -> None:
    if error is None and app.builder.format == "html":
        script = (
            f"const VIEW_DATA = {json.dumps(view_data(), separators=(',', ':'))};\n"
        )
        Path(app.outdir, "_static", "view-data.js").write_text(script, encoding="utf-8")


def add_view_data(app: Sphinx, page: str, template: str, context: Any, _: Any) -> None:
    if 'class="view ' in context.get("body", ""):
        app.add_js_file("view-data.js")


def setup(app: Sphinx) -> dict[str, bool]:
    app.add_directive("generated", Generated)
    app.connect("html-page-context", add_view_data)
    app.connect("build-finished", write_view_data)
    return {"parallel_read_safe": True}
