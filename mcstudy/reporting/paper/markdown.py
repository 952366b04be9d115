"""Render a paper's table as a Markdown pipe table."""

import re

from tabulate import tabulate

from mcstudy.reporting.paper.table import MISSING_TEXT, PaperTable

CAPTION_PREFIX = "Table: "  # Pandoc makes such a paragraph the caption
# An underscore between letters or digits is not markup, so names such as empirical_se stay legible.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$^@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)")


def _escape_text(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", text)


def render_markdown(table: PaperTable) -> str:
    """Render `table` with its caption and notes. The first column has each section's heading, on its first row."""
    rows = [
        ["" if index else _escape_text(section.heading), *(_escape_text(text) or MISSING_TEXT for text in row)]
        for section in table.sections
        for index, row in enumerate(section.rows)
    ]
    headers = ["measure", *map(_escape_text, table.headers)]
    alignment = ["left"] * (1 + len(table.parameters)) + ["right"] * len(table.methods)
    body = tabulate(rows, headers, "pipe", colalign=alignment, disable_numparse=True)
    return f"{CAPTION_PREFIX}{_escape_text(table.caption)}\n\n{body}\n\n{_escape_text(' '.join(table.notes))}\n"
