"""Render a paper's table as LaTeX, for the packages booktabs and longtable."""

import functools
import re
import textwrap
from collections.abc import Iterator, Sequence

from pylatexenc.latexencode import unicode_to_latex

from mcstudy.reporting.paper.table import MISSING_TEXT, PaperTable

FIRST_LINE = r"% A table from mcstudy. The preamble needs \usepackage[T1]{fontenc} and \usepackage{booktabs,longtable}."
_MAX_FLOAT_ROWS = 36  # more would not fit on one page
_MAX_HEADER_LENGTH = 16
# The characters that fit the 12 cm of the narrowest standard class, at each font size.
_LINE_WIDTHS = {r"\small": 74, r"\footnotesize": 82, r"\scriptsize": 92}
# What pdfLaTeX can set with no further package: most Latin and Greek letters, and common symbols.
_SUPPORTED_CHARACTER = re.compile(r"[ -£§©°-³µ·¹¿-ĥĨ-ķĹ-ľŁ-ňŌ-ťŨ-žΑ-ΡΣ-Ωα-ω–—‘’“”†…−∞≈≠≤≥]")
_REPLACEMENTS = {"|": r"\textbar{}", '"': r"{\ttfamily\char34}", "`": r"\textasciigrave{}", "−": "$-$"}


@functools.cache
def _escape_character(character: str) -> str:
    if not _SUPPORTED_CHARACTER.fullmatch(character):
        # XeLaTeX and LuaLaTeX set the character. pdfLaTeX would stop at it, so it gets the code point.
        return rf"\ifdefined\Umathchar{{}}{character}\else{{[U+{ord(character):04X}]}}\fi{{}}"
    if character in "[*":  # at the start of a row, they would be arguments of the preceding command
        return f"{{{character}}}"
    return _REPLACEMENTS.get(character) or unicode_to_latex(character, replacement_latex_protection="braces-all")


def _escape_text(text: str) -> str:
    escaped = "".join(map(_escape_character, text))
    return re.sub(r"([-,'])(?=\1)", r"\1{}", escaped)  # pairs would form ligatures


def _escape_value(text: str) -> str:
    return _escape_text(re.sub(r"^-(?=\d)", "−", text) or MISSING_TEXT)


def _format_header(text: str) -> str:
    lines = [_escape_text(line) for line in textwrap.wrap(text, _MAX_HEADER_LENGTH)]
    if len(lines) <= 1:
        return "".join(lines)
    return r"\begin{tabular}[b]{@{}r@{}}" + r"\\".join(lines) + r"\end{tabular}"


def _format_row(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"


def _iterate_body(table: PaperTable, line_width: int) -> Iterator[str]:
    for index, section in enumerate(table.sections):
        if index:
            yield r"\addlinespace"
        for line in textwrap.wrap(section.heading, line_width):
            # The star forbids a page break between a heading and its first row.
            yield rf"\multicolumn{{{len(table.headers)}}}{{l}}{{\emph{{{_escape_text(line)}}}}} \\*"
        yield from (_format_row(list(map(_escape_value, row))) for row in section.rows)


def _iterate_lines(table: PaperTable) -> Iterator[str]:
    width = sum(table.measure_columns(_MAX_HEADER_LENGTH))
    font_size = next((size for size, limit in _LINE_WIDTHS.items() if width <= limit), r"\scriptsize")
    alignment = "l" * len(table.parameters) + "r" * len(table.methods)
    caption = rf"\caption{{{_escape_text(table.caption)}}}"
    head = [r"\toprule", _format_row(list(map(_format_header, table.headers))), r"\midrule"]
    body = _iterate_body(table, _LINE_WIDTHS[font_size])
    notes = rf"\noindent\parbox{{\linewidth}}{{\footnotesize {_escape_text(' '.join(table.notes))}}}"
    style = font_size + r"\setlength{\tabcolsep}{4pt}"
    if table.row_count <= _MAX_FLOAT_ROWS:
        yield from (r"\begin{table}[htbp]", r"\centering", caption, r"\smallskip", style)
        yield from (rf"\begin{{tabular}}{{{alignment}}}", *head, *body, r"\bottomrule", r"\end{tabular}\par\smallskip")
        yield from (notes, r"\end{table}")
    else:
        yield from (r"\begingroup" + style, rf"\begin{{longtable}}{{{alignment}}}", caption + r" \\")
        yield from (*head, r"\endfirsthead", *head, r"\endhead", r"\bottomrule", r"\endfoot")
        yield from (*body, r"\end{longtable}", notes + r"\par\endgroup")


def render_latex(table: PaperTable) -> str:
    """Render `table` for `input`. It continues over pages if it is long, and in further tables if it is wide."""
    parts = table.split_methods(max(_LINE_WIDTHS.values()), _MAX_HEADER_LENGTH)
    return FIRST_LINE + "\n" + "\n\n".join("\n".join(_iterate_lines(part)) for part in parts) + "\n"
